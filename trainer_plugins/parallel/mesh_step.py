"""Plain data parallelism for a model of distributed tensors: gradients are averaged, and the stock update runs."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np
import paddle

from trainer_plugins.compat.paddle import grads, meshes, optimizers, tensors
from trainer_plugins.compat.paddle.collectives import Ranks
from trainer_plugins.compat.paddle.optimizers import Group, Optimizer
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.parallel.data_parallel import Parallel
from trainer_plugins.planning.layout import Layout


def mesh_step(
    optimizer: Optimizer, groups: Sequence[Group], parallel: Parallel, bucket_bytes: int, chosen: Collection[int] | None
) -> list[Tensor]:
    """Updates the parameters whose `id` is `chosen`, or else all. Returns those that had a gradient on any rank."""
    ranks, axis, flag = parallel.ranks, parallel.axis, optimizers.take_overflow(optimizer)
    if flag is not None:
        optimizers.report_overflow(optimizer, bool(ranks.total(np.array([bool(flag)]))[0]))
    updated = []
    for number, group in enumerate(groups):
        found = [None if param.stop_gradient else grads.of(param) for param in group.params]
        # Whether a gradient is Partial is agreed too, since a rank that lacks it has to take part in the same way.
        facts = [[g is not None, g is not None and meshes.placement_on(g, axis) == "partial"] for g in found]
        agreed = ranks.total(np.array(facts).ravel()).reshape(-1, 2) > 0
        pairs, terms = [], []
        for param, gradient, (anywhere, partial) in zip(group.params, found, agreed, strict=True):
            if anywhere and (chosen is None or id(param) in chosen):
                pairs.append((param, _term(param, gradient, partial, parallel)))
                # A mesh that this rank is not in leaves it no values.
                if meshes.placement_on(pairs[-1][1], axis) != "shard" and tensors.has_memory(pairs[-1][1]):
                    terms.append(tensors.local(pairs[-1][1]))
        _sum_in_buckets(terms, ranks, bucket_bytes)
        optimizers.stock_apply(optimizer, group, number, pairs)
        updated += [param for param, _ in pairs]
    return updated


def _term(param: Tensor, gradient: Tensor | None, partial: bool, parallel: Parallel) -> Tensor:
    """This rank's term of the sum over the ranks, with the placements of that sum."""
    gradient = paddle.zeros_like(param) if gradient is None else gradient
    placement = meshes.placement_on(gradient, parallel.axis)
    if placement == "shard" or not tensors.has_memory(gradient):
        return gradient
    tensors.make_contiguous([gradient])
    if placement == "partial":  # a copy, so that the parameter's own gradient keeps its meaning
        values = tensors.local(gradient) * meshes.partial_weight(gradient, parallel.axis)
        return meshes.replicated_on(gradient, values, parallel.axis)
    if not partial:
        grads.scaled(tensors.local(gradient), 1 / parallel.ranks.count)
    return gradient


def _sum_in_buckets(terms: list[Tensor], ranks: Ranks, bucket_bytes: int) -> None:
    alike = defaultdict(list)
    for term in terms:
        if tensors.count(term):
            alike[tensors.dtype_name(term.dtype)].append(tensors.flat(term))
    for flats in alike.values():
        layout = Layout([len(flat) for flat in flats], bucket_bytes // flats[0].element_size(), split=False)
        for block in layout.blocks:
            parts = [flats[index] for index in block.params]
            if len(parts) == 1:
                ranks.all_reduce(parts[0])
                continue
            joined, start = paddle.concat(parts), 0
            ranks.all_reduce(joined)
            for part in parts:
                tensors.copy(part, tensors.view(joined, start, len(part)), bucket_bytes, blocking=False)
                start += len(part)
