"""Trains Llamas on the emulated accelerator, to find the deepest that fits and the peak of the small one.

Each run is a fork of a process that has never used the device, so all start from the same empty allocator.
"""

import math
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import paddle
from paddlenlp.trainer import Trainer

from benchmarks.contenders import MAX_NORM
from tests import emulated_device as emu
from tests.support import SMALL, make_trainer, parameter_count
from tests.support.caps import built

Flags = dict[str, Any]
STEPS = 2
STREAMED_LAYERS = 400
WIDTH, WIDE = SMALL["hidden_size"], SMALL["intermediate_size"]
LAYER_BYTES = 2 * (4 * WIDTH * WIDTH + 3 * WIDTH * WIDE)  # of its bf16 matrices


def forked(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def train(layers: int, flags: Flags) -> dict[str, int]:
    paddle.set_device("npu")
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(
            folder,
            # In bf16, as a checkpoint is loaded. In fp32 it would need 4 bytes a parameter before any training.
            partial(built, SMALL | {"num_hidden_layers": layers}, "bfloat16", flags.get("offload_parameters", False)),
            trainer_class=None if flags.get("offload_optimizer") else Trainer,
            max_steps=STEPS,
            max_grad_norm=MAX_NORM,
            bf16=True,
            fp16_opt_level="O2",
            **flags,
        )
        result = trainer.train()
    if result.global_step != STEPS or not math.isfinite(result.training_loss):
        raise RuntimeError(f"{layers} layers with {flags} did not train: {result}")
    return {"layers": layers, "parameters": parameter_count(trainer.model), "peak_bytes": emu.peak_bytes()}


def try_to_train(layers: int, flags: Flags) -> dict[str, int] | None:
    try:
        return train(layers, flags)
    except MemoryError:
        return None


def deepest(flags: Flags) -> dict[str, Any]:
    """Bisects until a depth has trained and one layer more has not fitted. Streamed, the host's RAM is the limit."""
    if flags.get("offload_parameters"):
        return {**forked(train, STREAMED_LAYERS, flags), "is_largest": False}
    fits, too_many = 0, int(os.environ["EMU_CAP"]) // LAYER_BYTES + 1  # those weights alone are over the cap
    trials: dict[int, dict[str, int] | None] = {}
    while too_many - fits > 1:
        layers = (fits + too_many) // 2
        trials[layers] = forked(try_to_train, layers, flags)
        fits, too_many = (layers, too_many) if trials[layers] else (fits, layers)
    if not (largest := trials.get(fits)):
        raise RuntimeError(f"Not even one layer fits with {flags}.")
    return {**largest, "is_largest": True, "trials": {layers: bool(result) for layers, result in trials.items()}}


def small_peak(flags: Flags) -> float:
    """Device bytes a parameter of the small Llama, with room to spare."""
    with emu.capped(emu.variables.DEFAULT_CAP):
        result = train(SMALL["num_hidden_layers"], flags)
    return result["peak_bytes"] / result["parameters"]


def measure(modes: list[Flags]) -> list[dict[str, Any]]:
    return [{**deepest(flags), "small_llama_peak_bytes_per_parameter": forked(small_peak, flags)} for flags in modes]
