"""The features that `check` tries, as plain data."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

# How far a tensor may be from its stock counterpart, relative to that one's norm.
_TOLERANCES = {"float32": 1e-5, "bfloat16": 3e-2, "float16": 1e-2}
_TOLERANCE_ACROSS_RANKS = 1e-4  # sums come in another order


class Job(NamedTuple):
    """What a feature and its stock run both train."""

    dtype: str
    is_frozen: bool  # whether the matrices of the blocks are, and the model comes from a file
    frozen_bits: int | None


@dataclass(frozen=True)
class Case:
    name: str
    flags: dict[str, Any] = field(default_factory=dict)  # for the trainer
    dtype: str = "float32"
    rewrites: tuple[str, ...] = ()  # functions of `trainer_plugins.static`, in place of flags
    needs_ranks: bool = False
    is_frozen: bool = False

    @property
    def job(self) -> Job:
        return Job(self.dtype, self.is_frozen, self.flags.get("offload_frozen_bits"))

    def flags_on(self, ranks: int) -> dict[str, Any]:
        # The trainer's own data parallelism cannot reduce gradients that have left the device.
        takes_gradients = self.flags.keys() & {"offload_gradients", "offload_parameters", "offload_auto"}
        return {"auto_dp": True, **self.flags} if ranks > 1 and takes_gradients else self.flags

    def tolerance(self, ranks: int) -> float:
        # A static program rounds the same weights as its stock run, and all its arithmetic is fp32.
        own = _TOLERANCES["float32" if self.rewrites else self.dtype]
        return max(own, _TOLERANCE_ACROSS_RANKS) if ranks > 1 else own


_OFFLOAD: dict[str, Any] = {"offload_optimizer": True}
_HOST = _OFFLOAD | {"offload_update": "host"}
_DEVICE = _OFFLOAD | {"offload_update": "device"}
_GRADIENTS = _OFFLOAD | {"offload_gradients": True}
_DIRECTORY = _OFFLOAD | {"offload_dir": "state"}  # inside the run's temporary folder
_RATIO: dict[str, Any] = _OFFLOAD | {"offload_ratio": 0.5}
_FLATTEN: dict[str, Any] = {"flatten_param_grads": True}
_ACTIVATIONS: dict[str, Any] = {"offload_activations": True}
_STREAMED: dict[str, Any] = _ACTIVATIONS | {"offload_parameters": True}
_MIX = _GRADIENTS | _DIRECTORY | _FLATTEN


def _auto_dp(level: int, more: str = "", dtype: str = "float32", **flags: Any) -> Case:
    flags |= {"auto_dp": True, "auto_dp_sharding_level": level}
    return Case(f"auto-DP level {level}{more}", flags, dtype, needs_ranks=True)


def _frozen(name: str, dtype: str = "float32", **flags: Any) -> Case:
    return Case(name, {"offload_parameters": True, **flags}, dtype, is_frozen=True)


CASES = [
    Case("offload, host update", _HOST),
    Case("offload, device update", _DEVICE),
    Case("offload gradients", _GRADIENTS),
    Case("offload to a directory", _DIRECTORY),
    Case("offload ratio 0.5", _RATIO),
    Case("flatten", _FLATTEN),
    Case("flatten + offload", _FLATTEN | _OFFLOAD),
    Case("flatten + gradients + directory", _MIX),
    Case("gradients + ratio + device update", _GRADIENTS | _RATIO | _DEVICE),
    Case("offload parameters", {"offload_parameters": True}),
    Case("offload activations", _ACTIVATIONS),
    Case("parameters + activations + directory", _STREAMED | _DIRECTORY),
    Case("offload auto", {"offload_auto": True}),
    _frozen("frozen base, read from its file", **_DIRECTORY),
    _frozen("frozen base, 8 bits + directory", offload_frozen_bits=8, **_DIRECTORY),
    _frozen("frozen base, 4 bits + ratio", offload_frozen_bits=4, **_RATIO),
    Case("bf16 offload, host update", _HOST, "bfloat16"),
    Case("bf16 offload, device update", _DEVICE, "bfloat16"),
    Case("bf16 offload gradients", _GRADIENTS, "bfloat16"),
    Case("bf16 flatten", _FLATTEN, "bfloat16"),
    Case("bf16 flatten + gradients + directory", _MIX, "bfloat16"),
    Case("bf16 parameters + activations", _STREAMED, "bfloat16"),
    _frozen("bf16 frozen base, 4 bits", "bfloat16", offload_frozen_bits=4),
    Case("fp16 offload gradients", _GRADIENTS, "float16"),
    Case("fp16 flatten", _FLATTEN, "float16"),
    *map(_auto_dp, range(4)),
    _auto_dp(1, " + offload + flatten", **_OFFLOAD, **_FLATTEN),
    _auto_dp(3, " + gradients, bf16", "bfloat16", **_GRADIENTS),
    _auto_dp(3, " + streaming", **_STREAMED),
    Case("static: offload state", rewrites=("offload_optimizer_state",)),
    Case("static: half copies", dtype="float16", rewrites=("cast_parameters_in_optimizer",)),
    Case(
        "static: offload masters + state",
        dtype="float16",
        rewrites=("offload_master_parameters", "offload_optimizer_state"),
    ),
    Case("static: shard casts", dtype="float16", rewrites=("shard_parameter_casts",), needs_ranks=True),
]
