"""The trainer's own resume, with the state read to the host and another model's weights refused."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import paddle
from paddle.nn import Layer

from trainer_plugins.checkpoint import checkpoints
from trainer_plugins.compat.trainers import trainers
from trainer_plugins.compat.trainers.trainer_types import AnyTrainer
from trainer_plugins.foundation.patches import Patches


def load_optimizer_to_host(trainer: AnyTrainer, folder: Path) -> None:
    """What `_load_optimizer_and_scheduler` does, with no tensor on the device."""
    schedule = paddle.load(str(folder / "scheduler.pdparams"))
    state = checkpoints.read_optimizer(folder, trainers.saved_parameters(trainer.model))
    trainer.optimizer.set_state_dict({"LR_Scheduler": schedule, **state})
    trainer.lr_scheduler.set_state_dict(schedule)
    if trainer.do_grad_scaling and (folder / "scaler.pdparams").exists():
        trainer.scaler.load_state_dict(paddle.load(str(folder / "scaler.pdparams"), return_numpy=True))


@contextmanager
def checking_weights(trainer: AnyTrainer) -> Iterator[None]:
    """Inside, the trainer's `_set_state_dict_in_model` refuses a state dict of another model.

    A model's own `set_state_dict` may rename, split or pass on what it gets: LoRA-GA saves its adapters at twice their
    size, and prefix tuning under the paths of one sublayer. So the check is made in the outermost layers that have
    Paddle's method, where the keys and shapes have to be the layer's own.
    """

    def check(layer: Layer, original: Callable[..., Any], state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("use_structured_name", all(args[:1])):
            checkpoints.check_weights(layer.state_dict(), state_dict)
        return original(state_dict, *args, **kwargs)

    def load(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        checks = Patches()
        for layer in _plain_loaders(trainer.model):
            checks.wrap(layer, "set_state_dict", partial(check, layer))
        with checks:
            original(*args, **kwargs)

    patches = Patches()
    patches.wrap(trainer, "_set_state_dict_in_model", load)
    with patches:
        yield


def _plain_loaders(layer: Layer) -> list[Layer]:
    is_pipeline = hasattr(layer, "_set_pipeline_name_mapping")  # it renames, but its `state_dict` does so too
    if is_pipeline or type(layer).set_state_dict is Layer.set_state_dict:
        return [layer]
    return [found for child in layer.children() for found in _plain_loaders(child)]
