"""Has the trainer write and read its tensors a piece at a time, where it would copy a whole file's worth to RAM."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from trainer_plugins.checkpoint import (
    checkpoints,
    flex_checkpoints,
    flex_loading,
    loaders,
    pickles,
    safetensors_files,
    transposes,
)
from trainer_plugins.compat import names
from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.optimizers import AnyOptimizer
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.compat.trainers import saves, trainers
from trainer_plugins.compat.trainers.trainer_types import AnyTrainer
from trainer_plugins.foundation import mapped, progress
from trainer_plugins.foundation.patches import Patches

Original = Callable[..., Any]


def is_possible(trainer: AnyTrainer) -> bool:
    """Whether the optimizer's state would go to one of the writers here. paddlenlp 2.8 has no place for them."""
    args = trainer.args
    if saves.is_in_background(args):
        return False
    if getattr(args, "save_checkpoint_format", None) == "flex_checkpoint":
        return not args.use_hybrid_parallel  # fleet's optimizers may give the state to operators first
    if (
        getattr(args, "unified_checkpoint", False)
        or getattr(args, "save_checkpoint_format", None) == "unified_checkpoint"
    ):
        return _has_plain_unified_state(trainer)
    return _has_stock_writer(trainer)


@contextmanager
def writing(trainer: AnyTrainer) -> Iterator[None]:
    patches, handler = Patches(), getattr(trainer, "unified_checkpoint_handler", None)
    bfloat16 = "BF16" if _package(trainer) == "paddleformers" else "U16"
    if _has_stock_writer(trainer):
        patches.wrap(trainer, "_save_ckpt_func", _save_pickle)
    if handler:
        patches.wrap(_single_card(trainer), "save_file_sync", partial(_save_safetensors, bfloat16))
        patches.wrap(handler.async_handler, "_file_save_async_or_sync", partial(_save_safetensors, bfloat16))
    if _has_plain_unified_state(trainer):
        patches.wrap(handler, "save_unified_optimizer", _save_unified_optimizer)
    flex_checkpoints.save_weights_where_they_are(trainer, patches)
    flex_checkpoints.write_by_piece(patches)
    transposes.in_unified_checkpoints(patches)
    with patches, progress.bar(progress.SAVING):
        yield


@contextmanager
def reading(trainer: AnyTrainer) -> Iterator[None]:
    """For the model's weights."""
    names.require(names.Feature.CHECKPOINTS)
    patches = Patches()
    patches.set(sys.modules[trainers.stock_class(trainer).__module__], "paddle", _PaddleThatMaps("paddle"))
    if hasattr(trainer, "unified_checkpoint_handler"):
        patches.wrap(_single_card(trainer), "load_state_dict", _load_safetensors)
    loaders.read_safetensors_to_host(patches)
    flex_loading.load_by_tensor(patches)
    with patches, progress.bar(progress.RESUMING):
        yield


@contextmanager
def reading_best_model(trainer: AnyTrainer) -> Iterator[None]:
    """`load_best_model_at_end` calls the reader of unified checkpoints from within the trainer's loop."""

    def load(original: Original, *args: Any, **kwargs: Any) -> Any:
        with reading(trainer):
            return original(*args, **kwargs)

    patches = Patches()
    if handler := getattr(trainer, "unified_checkpoint_handler", None):
        patches.wrap(handler, "load_unified_checkpoint", load)
    with patches:
        yield


def _package(trainer: AnyTrainer) -> str:
    return trainers.stock_class(trainer).__module__.partition(".")[0]


def _single_card(trainer: AnyTrainer) -> ModuleType:
    return sys.modules[_package(trainer) + names.SINGLE_CARD_MODULE]


def _has_stock_writer(trainer: AnyTrainer) -> bool:
    writer = getattr(trainer, "_save_ckpt_func", None)
    return (
        getattr(writer, "__qualname__", "").startswith(names.STOCK_WRITER)
        and writer.__module__ == trainers.stock_class(trainer).__module__
    )


def _has_plain_unified_state(trainer: AnyTrainer) -> bool:
    args = trainer.args
    # On one rank the stock trainer ignores its options for unified checkpoints.
    has_options = args.world_size > 1 and (
        any(args.unified_checkpoint_config or ()) or getattr(args, "ckpt_quant_stage", "O0") != "O0"
    )
    return hasattr(trainer, "unified_checkpoint_handler") and not args.use_hybrid_parallel and not has_options


def _save_pickle(original: Original, state_dict: dict[str, Any], path: str, signal_path: str | None = None) -> None:
    values = [
        item for value in state_dict.values() for item in (value.values() if isinstance(value, dict) else [value])
    ]
    if any(isinstance(value, Tensor) and not value.is_dense() for value in values):
        return original(state_dict, path, signal_path)
    pickles.save(state_dict, Path(path))
    if signal_path is not None:
        Path(signal_path).write_text("1")


def _save_safetensors(bfloat16: str, original: Original, state_dict: dict[str, Any], path: str, **options: Any) -> None:
    is_plain = options.get("is_sync", True) and options.get("ckpt_quant_stage", "O0") == "O0"
    if not (is_plain and safetensors_files.can_write(state_dict)):
        return original(state_dict, path, **options)
    safetensors_files.write(
        Path(path), state_dict, bfloat16=bfloat16, label="pt" if options.get("save_to_hf") else "np"
    )


def _save_unified_optimizer(_: Original, model: Layer, optimizer: AnyOptimizer, folder: str, *others: object) -> None:
    checkpoints.write_unified_optimizer(Path(folder), optimizer.state_dict(), trainers.saved_parameters(model))


def _load_safetensors(original: Original, path: str, splits: object, keys: set[str], **options: Any) -> dict[str, Any]:
    if splits or options.get("convert_from_hf") or not path.endswith(".safetensors"):
        return original(path, splits, keys, **options)
    return {key: _mapped_tensor(array) for key, array in safetensors_files.read(Path(path)).items() if key in keys}


class _Forgetful(Tensor):
    """`set_value` asks each for its shape before it copies."""

    @property
    def shape(self) -> list[int]:
        mapped.forget_pages()
        return tensors.stored_shape(self)


def _mapped_tensor(array: np.ndarray) -> Tensor:
    return tensors.opened(tensors.view(tensors.from_array(array.ravel()), 0, array.size, array.shape), _Forgetful)


class _PaddleThatMaps(ModuleType):
    def __getattr__(self, name: str) -> Any:
        return getattr(paddle, name)

    @staticmethod
    def load(path: str, **options: Any) -> Any:
        return pickles.load(Path(path)) if options == {"return_numpy": True} else paddle.load(path, **options)
