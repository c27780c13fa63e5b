"""Gathers an evaluation's logits on the host. The stock loop keeps those of all batches on the device."""

from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import paddle

from trainer_plugins.compat.paddle import callers, devices, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.compat.trainers import losses
from trainer_plugins.compat.trainers.trainer_types import AnyTrainer
from trainer_plugins.converters import lazy_logits
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.training import trainer_code


def made_real(prediction: Any, trainer: AnyTrainer, frame: FrameType) -> Any:
    """What `prediction_step` has returned to `frame`. The user's code and other ranks get logits on the device."""
    is_only_kept = (
        callers.in_trainer(callers.outside(frame))
        and trainer.preprocess_logits_for_metrics is None
        and trainer.args.local_rank == -1
        and not trainer_code.foreign(trainer, losses.GATHERING_METHODS)
    )
    return lazy_logits.made_real(prediction, lambda lazy: lazy.on_host() if is_only_kept else lazy.whole)


def join_on_the_host(patches: Patches) -> None:
    """To pad batches of different lengths, the stock function makes its result on the device."""
    if devices.kind() != "cpu":
        losses.wrap_joining(patches, _joined)


def _joined(original: Callable[..., Tensor], first: Tensor, second: Tensor, padding_index: int = -100) -> Tensor:
    if first.ndim < 2 or not (tensors.on_host(first) or tensors.on_host(second)):
        return original(first, second, padding_index=padding_index)
    before, new = (tensors.as_array(tensors.contiguous(one.cpu())).reshape(one.shape) for one in (first, second))
    padding = paddle.full([1], padding_index, first.dtype).numpy()  # NumPy has bf16 only as bits
    shape = (len(before) + len(new), max(before.shape[1], new.shape[1]), *before.shape[2:])
    result = np.full(shape, padding[0], padding.dtype)
    result[: len(before), : before.shape[1]] = before.view(padding.dtype)
    result[len(before) :, : new.shape[1]] = new.view(padding.dtype)
    return tensors.from_array(result)
