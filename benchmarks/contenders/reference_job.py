"""The reference job on the timed emulated device."""

from typing import Any


def time_steps(**job: Any) -> dict[str, Any]:
    timing = _timing()
    if job["flags"].keys() & {"offload_parameters", "offload_auto"}:
        from trainer_plugins import on_host

        job["building"] = on_host
    return timing.time_steps(**job) | {"peak_bytes": timing.emu.peak_bytes()}


def layer_seconds(flags: dict[str, Any], rounds: int) -> list[tuple[float, float]]:
    return _timing().layer_seconds(flags, rounds)


def _timing() -> Any:
    import paddle

    from tests.support import timing

    paddle.set_device(f"npu:{paddle.distributed.get_rank()}")
    return timing
