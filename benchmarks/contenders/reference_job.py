"""The reference job on the timed emulated device."""

from typing import Any


def time_steps(**job: Any) -> dict[str, Any]:
    timing = _timing()
    return timing.time_steps(**job) | {"peak_bytes": timing.emu.peak_bytes()}


def launch_seconds(**job: Any) -> dict[str, float]:
    return _timing().launch_seconds(**job)


def layer_seconds(flags: dict[str, Any], rounds: int, micro_batches: int) -> list[tuple[float, float]]:
    return _timing().layer_seconds(flags, rounds, micro_batches)


def _timing() -> Any:
    import paddle

    from tests.support import timing

    paddle.set_device(f"npu:{paddle.distributed.get_rank()}")
    return timing
