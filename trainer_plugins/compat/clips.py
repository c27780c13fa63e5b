"""Paddle's kinds of gradient clipping, as data."""

from typing import Any, NamedTuple

import paddle


class Clip(NamedTuple):
    kind: str  # "none", "global" (one norm for the group), "norm" (one for each tensor), "value" or "custom"
    high: float = 0.0  # the largest norm or value
    low: float = 0.0


def describe(clip: Any) -> Clip:
    """A subclass or a wrapper may compute anything, so it is "custom" and has to be called."""
    if clip is None:
        return Clip("none")
    if "_dygraph_clip" in vars(clip):
        return Clip("custom")
    if type(clip) is paddle.nn.ClipGradByGlobalNorm:
        return Clip("global", float(clip.clip_norm))
    if type(clip) is paddle.nn.ClipGradByNorm:
        return Clip("norm", float(clip.clip_norm))
    if type(clip) is paddle.nn.ClipGradByValue:
        return Clip("value", float(clip.max), float(clip.min))
    return Clip("custom")
