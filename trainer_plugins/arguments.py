"""The flags, and how they become callbacks in any trainer."""

from dataclasses import dataclass, field, fields
from typing import Any

from trainer_plugins.callbacks import auto_dp, notices, offload
from trainer_plugins.callbacks.activations import ActivationsCallback
from trainer_plugins.callbacks.flatten import NpuFlattenCallback
from trainer_plugins.compat.packages import Package
from trainer_plugins.planning.placement import DEFAULT_BUCKET_MB, check_bucket, check_level

_CALLBACKS = {
    "offload_optimizer": offload.OffloadCallback,
    "flatten_param_grads": NpuFlattenCallback,
    "auto_dp": auto_dp.AutoDPCallback,
    "offload_activations": ActivationsCallback,
}
_PREFIX, _NOTICES = "trainer_plugins.", "notices"


def register_callbacks(package: Package) -> None:
    package.integrations.update({_PREFIX + flag: callback for flag, callback in _CALLBACKS.items()})
    package.integrations[_PREFIX + _NOTICES] = notices.NoticeCallback


def _option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass
class Flags:
    """Goes before a trainer's `TrainingArguments`."""

    offload_optimizer: bool = _option(False, "Keep the optimizer's moments and master weights in host memory.")
    offload_update: str = _option("auto", "Where offloaded state is updated: auto, host or device.")
    offload_gradients: bool = _option(False, "Move each gradient to the host as soon as it is finished.")
    offload_dir: str = _option(None, "Keep offloaded state in scratch files in this directory, not in RAM.")
    offload_ratio: float = _option(1.0, "The share of the state, by bytes, that is offloaded.")
    flatten_param_grads: bool = _option(False, "Join parameters, gradients and state in flat buffers, on any device.")
    auto_dp: bool = _option(False, "Train data-parallel on the ranks of paddle.distributed.launch.")
    auto_dp_sharding_level: int = _option(0, "Shard nothing (0), the state (1), gradients too (2) or weights too (3).")
    auto_dp_exclude_layer: list[str] = _option(None, "Layers that stay whole, by path or class name.")  # noqa: RUF009
    optimizer_bucket_mb: float = _option(DEFAULT_BUCKET_MB, "The most that one transfer moves, in MiB.")
    offload_parameters: bool = _option(False, "Keep the weights on the host, and bring each layer up as it runs.")
    offload_activations: bool = _option(False, "Keep what the backward pass needs on the host until then.")
    offload_state_bits: int = _option(32, "Bits of offloaded Adam state: 32 is exact; 16 and 8 change the mathematics.")

    def __post_init__(self) -> None:
        check_bucket(self.optimizer_bucket_mb)
        offload.from_flags(self)
        if self.offload_optimizer:
            offload.refuse_rivals(self)
        check_level(self.auto_dp_sharding_level)
        if self.auto_dp:
            auto_dp.refuse_other_parallelism(self)
        if isinstance(report_to := vars(self).get("report_to"), tuple):  # stock would take it for one name
            self.report_to = list(report_to)
        flatten, self.flatten_param_grads = self.flatten_param_grads, False  # stock refuses it off the NPU
        to_static = getattr(self, "to_static", False)
        self.to_static = to_static and not self.auto_dp  # and this on several ranks, for the sake of its own reduction
        super().__post_init__()  # type: ignore[misc]
        self.flatten_param_grads, self.to_static = flatten, to_static

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in notices.IMPLYING_OFFLOAD and value != notices.IMPLYING_OFFLOAD[name]:
            super().__setattr__("offload_optimizer", True)
        if name in _WATCHED and all(flag in vars(self) for flag in _CALLBACKS):
            self._list_callbacks()

    def _list_callbacks(self) -> None:
        """`report_to` is the one argument through which a stock trainer takes callbacks."""
        listed = vars(self).get("report_to")
        if isinstance(listed, list | tuple) and list(listed) not in (["all"], ["none"]):
            flags = [flag for flag in _CALLBACKS if getattr(self, flag)]
            ours = [_PREFIX + name for name in flags or [_NOTICES] * bool(notices.due(self, ()))]
            super().__setattr__("report_to", ours + [name for name in listed if not name.startswith(_PREFIX)])


_WATCHED = {"report_to", *(option.name for option in fields(Flags))}
