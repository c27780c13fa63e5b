"""The processor time that our callbacks take before the first forward pass, for a model of many tiny tensors."""

import gc
import tempfile
import time
from contextlib import suppress
from typing import Any

import paddle

from tests.support import Calls, make_trainer
from tests.support.models import Tagger


class Ready(Exception):
    """Ends `train()` once set-up is over."""


def set_up_seconds(tensors: int, flags: dict[str, Any]) -> float:
    def model() -> Tagger:
        network = Tagger()
        network.more = paddle.nn.LayerList(paddle.nn.Linear(2, 2) for _ in range(tensors // 2))
        return network

    def stop(**_: object) -> None:
        times.append(time.process_time())
        raise Ready

    times: list[float] = []
    with tempfile.TemporaryDirectory() as folder, suppress(Ready):
        trainer = make_trainer(folder, model, [Calls(on_step_begin=stop)], optimizer_bucket_mb=32, **flags)
        first = Calls(on_train_begin=lambda **_: (gc.collect(), times.append(time.process_time())))
        trainer.callback_handler.callbacks.insert(0, first)
        trainer.train()
    return times[1] - times[0]


def measure(counts: list[int], flags: dict[str, Any], rounds: int) -> list[list[float]]:
    """For each round, the seconds at each count."""
    paddle.set_device(f"npu:{paddle.distributed.get_rank()}")
    set_up_seconds(2, flags)  # imports
    return [[set_up_seconds(count, flags) for count in counts] for _ in range(rounds)]
