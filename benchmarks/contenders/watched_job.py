"""A small Llama on the timed emulated device, which says what limits it."""

import logging
import tempfile
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import paddle

from tests import emulated_device as emu
from tests.support import Calls, Tokens, make_trainer, parameter_count, timing
from trainer_plugins.foundation.log import logger
from trainer_plugins.training.watch import SETTLING_STEPS

SIZE = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 344}
ADAM_BYTES = 28  # that it reads and writes for a bf16 parameter
JOB = {"bf16": True, "fp16_opt_level": "O2", "optimizer_bucket_mb": 0.25, "per_device_train_batch_size": 1}


def follow_the_advice(flags: dict[str, Any], **job: Any) -> dict[str, Any]:
    """Trains as it is, and again with the change that the log has named."""
    records: list[logging.LogRecord] = []
    listener = logging.Handler()
    listener.addFilter(records.append)
    logger.addHandler(listener)
    before = samples_a_second(flags, **job)
    (line,) = (record for record in records if hasattr(record, "verdict"))
    verdict = line.verdict
    job["timed_steps"] = max(job["timed_steps"], int(verdict.gain))  # shorter steps are disturbed more easily
    return {
        "line": line.getMessage(),
        "cause": verdict.cause.value,
        "busy": verdict.busy,
        "watched_seconds": verdict.seconds,
        "change": verdict.remedy and verdict.remedy.words,
        "gain": verdict.gain,
        "before": before,
        "after": verdict.remedy and samples_a_second(flags | verdict.remedy.flags, **job),
    }


def samples_a_second(
    flags: dict[str, Any], stretch: int, tokens: int, layers: int = 8, lora: bool = False, timed_steps: int = 1
) -> dict[str, float]:
    """Of the fastest step after the watched one, with its busy share by the device's own books.

    A product's time does not follow its operands there, so a row stands for `tokens` tokens.
    """

    def begin(state: Any, **_: object) -> None:
        if state.global_step == first_timed:
            timed.enter_context(timing.reference_speeds(stretch, tokens * settings["per_device_train_batch_size"]))
            timed.enter_context(timing.slow_disk(timing.DISK_SPEED / stretch))

    def charge_the_stock_update(model: Any, **_: object) -> None:
        if not trainer.args.offload_optimizer:  # the device books only products by itself
            emu.keep_busy(ADAM_BYTES * parameter_count(model) * stretch / timing.DEVICE_SPEED)

    def end(state: Any, **_: object) -> None:
        if state.global_step > SETTLING_STEPS + 1:  # the next step's beginning has ended the watch
            ends.append((emu.idle_at(), emu.counters()["product_nanoseconds"] / 1e9))

    # Whether to split the update of streamed weights follows from the earlier steps, so those are timed too.
    first_timed = 1 if flags.get("offload_parameters") and not lora else SETTLING_STEPS - 1
    paddle.set_device("npu")
    ends: list[tuple[float, float]] = []
    with tempfile.TemporaryDirectory() as folder, ExitStack() as timed:
        settings = JOB | flags | {"max_steps": SETTLING_STEPS + 2 + timed_steps}
        settings |= {"offload_dir": folder} if flags.get("offload_dir") else {}
        used = {name: value for name, value in flags.items() if value}
        model = partial(timing.reference_model, SIZE | {"num_hidden_layers": layers}, used, tokens, lora)
        events = Calls(on_step_begin=begin, on_optimizer_end=charge_the_stock_update, on_step_end=end)
        trainer = make_trainer(folder, model, [events], **settings)
        samples = trainer.args.per_device_train_batch_size * trainer.args.gradient_accumulation_steps
        trainer.train_dataset = Tokens(samples * (trainer.args.max_steps + 1))
        trainer.train()
    lengths, products = np.diff(ends, axis=0).T
    return {"speed": samples / min(lengths), "seconds": min(lengths), "busy": max(products / lengths)}
