"""The reference job on the timed emulated device, with this package or with another copy of it."""

import sys
from typing import Any


def busy_shares(package: str | None, **job: Any) -> list[float]:
    """`package` is a folder that holds a `trainer_plugins`."""
    sys.path[:0] = [package] if package else []
    return _timing().busy_shares(**job)


def hook_seconds(flags: dict[str, Any]) -> list[float]:
    return _timing().hook_seconds(flags)


def _timing() -> Any:
    import paddle

    from tests import timing

    paddle.set_device(f"npu:{paddle.distributed.get_rank()}")
    return timing
