"""Trains a Llama on one long row on the emulated accelerator, each time in a fork that has an empty allocator."""

import tempfile
from typing import Any

import paddle
from paddlenlp.trainer import Trainer

from benchmarks.contenders.capped_llama import forked
from tests.support import long_rows


def peak(size: dict[str, int], tokens: int, cap: int | None, is_ours: bool) -> int:
    paddle.set_device("npu")
    flags: dict[str, Any] = long_rows.OFFLOADED if is_ours else {"trainer_class": Trainer}
    with tempfile.TemporaryDirectory() as folder:
        return long_rows.peak_bytes(folder, size, tokens, cap, recompute=True, **flags)


def measure(size: dict[str, int], lengths: list[int], our_cap: int) -> list[dict[str, int]]:
    """Stock has all the room that it wants. Ours has a cap, which its pieces follow."""
    return [
        {
            "tokens": tokens,
            "stock_bytes": forked(peak, size, tokens, None, False),
            "our_bytes": forked(peak, size, tokens, our_cap, True),
        }
        for tokens in lengths
    ]
