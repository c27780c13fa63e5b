"""Paddle's kinds of gradient clipping, as data."""

from typing import NamedTuple, TypeAlias

import paddle

from trainer_plugins.compat import names
from trainer_plugins.compat.paddle.tensors import number

GradientClip: TypeAlias = paddle.nn.clip.ClipGradBase
NONE, GLOBAL_NORM, NORM, VALUE, CUSTOM = range(5)


class Clip(NamedTuple):
    kind: int
    high: float = 0.0  # the largest norm or value
    low: float = 0.0


def describe(clip: GradientClip | None) -> Clip:
    """A subclass or a wrapper may compute anything, so it is CUSTOM and has to be called."""
    if clip is None:
        return Clip(NONE)
    if "_dygraph_clip" in vars(clip):
        return Clip(CUSTOM)
    if type(clip) is paddle.nn.ClipGradByGlobalNorm:
        return Clip(GLOBAL_NORM, number(clip.clip_norm))
    if type(clip) is paddle.nn.ClipGradByNorm:
        return Clip(NORM, number(clip.clip_norm))
    if type(clip) is paddle.nn.ClipGradByValue:
        return Clip(VALUE, number(clip.max), number(clip.min))
    return Clip(CUSTOM)


def is_in_place_norm_clip(caller: object) -> bool:
    """Whether `caller` is the code of `clip_grad_norm_`."""
    return getattr(caller, "co_name", None) == names.IN_PLACE_CLIP
