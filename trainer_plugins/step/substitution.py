"""An optimizer's own `step` may hand the update other gradients than its parameters have, or only some."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import paddle

from trainer_plugins.compat.paddle import grads, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.step.step import Step


@contextmanager
def gradients_from(step: Step, pairs: Sequence[tuple[Tensor, Tensor | None]]) -> Iterator[set[int]]:
    """Inside, the parameters have the gradients that `pairs` lists. Gives the `id` of those that are to be updated."""
    listed = [(param, gradient) for param, gradient in pairs if gradient is not None and not param.stop_gradient]
    replaced: list[tuple[Tensor, Tensor | None]] = []
    with paddle.no_grad():
        for param, gradient in listed:
            if not step.blueprint.on_mesh and id(param) not in step.blueprint.member_ids and tensors.count(param):
                raise RuntimeError(f"The optimizer was asked to update {param.name}, which it does not list. Add it.")
            own = grads.as_users_get_it(param)
            if own is None or not tensors.are_one(own, gradient):
                replaced.append((param, None if own is None else own.clone()))
                _assign(param, gradient)
    yield {id(param) for param, _ in listed}
    with paddle.no_grad():
        for param, own in replaced:
            _assign(param, own)


def _assign(param: Tensor, gradient: Tensor | None) -> None:
    own = grads.as_users_get_it(param)
    if gradient is None:
        grads.unbind(param)
    elif own is None or not (own.is_dense() and gradient.is_dense()):
        grads.bind(param, gradient.clone() if gradient.is_dense() else gradient)
    else:
        paddle.assign(gradient.astype(own.dtype), own)
