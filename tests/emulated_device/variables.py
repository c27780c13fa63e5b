"""The environment variables that show the device to Paddle."""

from .compiler import build

DEFAULT_CAP = 8 << 30
LAZY_MODES = (0, 1, 2)


def environment(
    cap: int | None = None, lazy: int = 0, count: int = 1, link: float = 0, guard: bool = False
) -> dict[str, str]:
    """Returns the variables under which a process sees the device once it imports Paddle.

    All of them are always given, so that a child process inherits no setting from its parent.
    """
    return {
        "EMU_CAP": str(checked_cap(DEFAULT_CAP if cap is None else cap)),
        "EMU_LAZY": str(checked_lazy_mode(lazy)),
        "EMU_LINK": str(checked_link_speed(link)),
        "EMU_GUARD": str(int(guard)),
        "EMU_COUNT": str(count),
        "CUSTOM_DEVICE_ROOT": str(build()),
    }


def checked_cap(cap: float) -> int:
    if cap < 0:
        raise ValueError(f"The cap is a number of bytes, and cannot be {cap}.")
    return int(cap)


def checked_link_speed(speed: float) -> int:
    if speed != 0 and not 1 <= speed < 2**63:
        raise ValueError(f"The link's speed is 1 or more bytes a second, or 0 for no limit, not {speed}.")
    return int(speed)


def checked_lazy_mode(mode: int) -> int:
    if mode not in LAZY_MODES:
        raise ValueError(f"The lazy mode is 0 (off), 1 (side streams) or 2 (all streams), not {mode!r}.")
    return int(mode)
