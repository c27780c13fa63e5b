"""paddleformers' default checkpoint, saved and resumed with neither the weights nor the state whole on the device.

It is three folders of `paddle.distributed.save_state_dict`, whose keys are the paths of the model's parameters:
the weights as `<path>`, the optimizer's state as `<path>.moment1_0` and so on, and the master weights as `<path>.w_0`.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import paddle

from trainer_plugins.checkpoint import checkpoints, flex_entries, flex_files, flex_loading, pickles
from trainer_plugins.compat import names
from trainer_plugins.compat.paddle import callers, collectives
from trainer_plugins.compat.trainers.trainer_types import AnyTrainer
from trainer_plugins.foundation.patches import Patches

_WEIGHTS, _STATE, _MASTERS = "model_state", "optimizer_state", "master_weight"
# With any of these the stock method does more than to read the three folders.
_SPECIAL = (
    "aoa_config",
    "aoa_config_master_weight",
    "enable_auto_parallel",
    "enable_zero_cost_checkpoint",
    "load_from_hf",
    "sharded_model_from_ema",
    "tensorwise_offload_optimizer",
    "use_hybrid_parallel",
)


def save_weights_where_they_are(trainer: AnyTrainer, patches: Patches) -> None:
    """The stock method first makes a plain tensor of each parameter, and so needs them all on the device at once."""

    def save(_: Callable[[str], None], output_dir: str) -> None:
        paddle.distributed.save_state_dict(
            trainer.model.sharded_state_dict(),
            str(Path(output_dir, _WEIGHTS)),
            save_replicas=trainer.args.replicate_saved_into_local,
        )

    method = getattr(trainer, names.FLEX_SAVE_WEIGHTS, None)
    if method and callers.is_stock_method(method) and names.FLEX_SAVE_WEIGHTS not in vars(trainer):
        patches.wrap(trainer, names.FLEX_SAVE_WEIGHTS, save)


def write_by_piece(patches: Patches) -> None:
    """Paddle still decides which rank saves what, and writes the table of that. Only the ranks' files are ours."""
    if names.FLEX_WRITER in sys.modules:
        patches.set(sys.modules[names.FLEX_WRITER], "paddle", _PaddleThatStreams("paddle"))


class _PaddleThatStreams(ModuleType):
    def __getattr__(self, name: str) -> Any:
        return getattr(paddle, name)

    @staticmethod
    def save(values: dict[str, Any], path: str, safetensors: bool = False) -> None:
        if safetensors:
            return paddle.save(values, path, safetensors=True)
        pickles.save(values, Path(path))


def resume(trainer: AnyTrainer, folder: Path) -> bool:
    """What `_load_flex_checkpoint` does, if every rank can read the files for itself. Says whether it has.

    The optimizer gets arrays that are mapped from the files, and its first step copies them to wherever state lives.
    """
    if any(getattr(trainer.args, name, None) for name in _SPECIAL):
        return False
    found = [part for name in (_WEIGHTS, _STATE, _MASTERS) if (part := flex_files.read(folder / name)) is not None]
    if not all(collectives.of_all_ranks(len(found) == 3)):
        return False
    weights, state, masters = found
    entries = trainer.model.sharded_state_dict()
    params = {path: flex_entries.tensor_of(entry) for path, entry in entries.items()}
    checkpoints.check_weights(params, weights)
    flex_loading.load(entries, weights)
    slots = {} if trainer.args.ignore_load_lr_and_optim else state  # stock loads the master weights even then
    state_dict = checkpoints.by_name(
        folder,
        params,
        {key.rpartition(".")[::2]: stored.whole() for key, stored in slots.items()},
        {key.removesuffix(".w_0"): stored.whole() for key, stored in masters.items()} or None,
    )
    trainer._load_scheduler(str(folder))
    trainer.optimizer.set_state_dict({"LR_Scheduler": trainer.lr_scheduler.state_dict(), **state_dict})
    return True
