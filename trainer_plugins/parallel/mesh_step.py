"""The step for a model of distributed tensors: gradients are averaged, and then the stock update runs."""

from collections.abc import Sequence

import numpy as np
import paddle

from trainer_plugins.compat import gradients, meshes, optimizers
from trainer_plugins.compat.optimizers import Group, Optimizer
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.parallel.options import Parallel


def mesh_step(optimizer: Optimizer, groups: Sequence[Group], parallel: Parallel) -> None:
    ranks, flag = parallel.ranks, optimizers.take_overflow(optimizer)
    if flag is not None:
        optimizers.report_overflow(optimizer, bool(ranks.total(np.array([bool(flag)]))[0]))
    for number, group in enumerate(groups):
        found = [None if param.stop_gradient else gradients.of(param) for param in group.params]
        # Whether a gradient is Partial is agreed too, since a rank that lacks it has to take part in the same way.
        facts = [[g is not None, g is not None and _placement(g, parallel) == "partial"] for g in found]
        agreed = ranks.total(np.array(facts).ravel()).reshape(-1, 2) > 0
        pairs = [
            (param, _reduced(param, gradient, partial, parallel))
            for param, gradient, (anywhere, partial) in zip(group.params, found, agreed, strict=True)
            if anywhere
        ]
        optimizers.stock_apply(optimizer, group, number, pairs)


def _placement(gradient: Tensor, parallel: Parallel) -> str:
    return meshes.placement_on(gradient, parallel.axis) if gradient.is_dist() else "replicate"


def _reduced(param: Tensor, gradient: Tensor | None, partial: bool, parallel: Parallel) -> Tensor:
    if gradient is None:
        gradient = paddle.zeros_like(param)
    if _placement(gradient, parallel) == "partial":  # its sum is its value, so it is not divided
        return meshes.replicated_on(gradient, parallel.axis)
    if _placement(gradient, parallel) == "replicate":
        values = meshes.local(gradient := gradient.contiguous())
        parallel.ranks.all_reduce(values if partial else gradients.scaled(values, 1 / parallel.ranks.count))
    return gradient
