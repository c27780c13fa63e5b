"""Finds out how the device's own operators compute, by running them on one number."""

from functools import cache
from typing import NamedTuple

import paddle


class AdamForm(NamedTuple):
    corrects_epsilon: bool = True  # whether epsilon is added after the second moment's bias correction. Ascend's is not
    heeds_ratio: bool = True  # whether `lr_ratio` has any effect


@cache
def adam_form(device: str, *, decoupled: bool) -> AdamForm:
    """Of AdamW if `decoupled`, and otherwise of Adam. `device` is the current one."""
    if device == "cpu":
        return AdamForm()
    # With a gradient, a rate and an epsilon of 1, the first step is 1/2 if epsilon is corrected, and 1/11 if not.
    if not decoupled:
        return AdamForm(_first_step(paddle.optimizer.Adam) > 0.3)
    full, half = (_first_step(paddle.optimizer.AdamW, lr_ratio=lambda _, r=ratio: r) for ratio in (1.0, 0.5))
    return AdamForm(full > 0.3, full != half)


def _first_step(kind: type, **options: object) -> float:
    with paddle.utils.unique_name.guard():
        weight = paddle.base.framework.EagerParamBase.from_tensor(paddle.ones([1], "float32"))
        weight._copy_gradient_from(paddle.ones([1], "float32"))
        kind(1.0, beta2=0.99, epsilon=1.0, parameters=[weight], **options).step()
        return 1 - weight.item()
