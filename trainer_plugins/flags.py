"""The flags, as plain data."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

from trainer_plugins.planning.placement import DEFAULT_BUCKET_MB

# Note [Null in a job file]
# The trainers' parsers turn a JSON or YAML file into a command line, on which a null has become the word "None". It
# would pass for the name of a folder, and be refused as a number. So each flag's parser action hands that word on as
# None, which is also what `parse_dict` gives, and `ArgumentsMixin.__setattr__` puts the default in its place.
NULL = "None"


def is_null(value: object) -> bool:
    return value is None or value in (NULL, [NULL])


class _StoreOrNull(argparse.Action):
    """The parsers choose a flag's `type` themselves, and only its action gets to replace that."""

    def __init__(self, *, type: Callable[[str], object], nargs: str | None = None, **options: Any) -> None:
        convert = wraps(type, updated=())(lambda word: None if word == NULL else type(word))
        super().__init__(type=convert, nargs="*" if nargs == "+" else nargs, **options)  # a file's list may be empty

    def __call__(self, parser: object, namespace: argparse.Namespace, values: object, *_: object) -> None:  # type: ignore[override]
        setattr(namespace, self.dest, None if values == [None] else values)


def _option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text, "action": _StoreOrNull})


@dataclass
class Flags:
    """New flags go last, since arguments may be given by position."""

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
    offload_auto: bool = _option(
        False, "Measure the first step, and then offload only what the device has no room for."
    )
    offload_device_memory: str = _option(
        None, "What --offload_auto may use, such as 20GB. Default: most of what is free."
    )
    offload_frozen_bits: int = _option(None, "Round frozen matrices to 8 or 4 bits, which changes the mathematics.")
    offload_trace: str = _option(None, "Write one step to this file, as a Chrome trace that Perfetto opens.")
