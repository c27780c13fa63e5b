"""`--flatten_param_grads`."""

from dataclasses import replace
from typing import Any

from trainer_plugins.callbacks.base import StepCallback
from trainer_plugins.compat.trainers.trainer_types import Arguments
from trainer_plugins.planning.placement import Placement


class NpuFlattenCallback(StepCallback):
    """Joins parameters, gradients and optimizer state in flat buffers, on any device.

    A step then launches a few kernels for each bucket of `--optimizer_bucket_mb`, not for each tensor.
    """

    flag = "flatten_param_grads"
    _hid_flag = False

    def _place(self, placement: Placement, args: Arguments) -> Placement:
        return replace(placement, flatten=True)

    def on_train_begin(self, args: Arguments, *others: Any, **kwargs: Any) -> None:
        super().on_train_begin(args, *others, **kwargs)
        # Right after this event the trainer applies its own plugin, if it sees the flag.
        if getattr(args, "flatten_param_grads", False):
            vars(args)["flatten_param_grads"], self._hid_flag = False, True

    def on_epoch_begin(self, args: Arguments, *others: Any, **kwargs: Any) -> None:
        self._show_flag(args)

    def on_train_end(self, args: Arguments, *others: Any, **kwargs: Any) -> None:
        self._show_flag(args)
        super().on_train_end(args, *others, **kwargs)

    def _show_flag(self, args: Arguments) -> None:
        if self._hid_flag:
            vars(args)["flatten_param_grads"], self._hid_flag = True, False
