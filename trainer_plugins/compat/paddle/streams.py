"""Side streams, events, and copies that name their stream.

Paddle's Python can only copy on a side stream under `stream_guard`, which holds for the whole process: it would also
take the kernels that a data loader's thread launches meanwhile. So this calls the C++ function beneath `copy_`.
"""

import time
from typing import TypeAlias

import paddle

from trainer_plugins.compat import versions
from trainer_plugins.compat.native import references, symbols
from trainer_plugins.compat.paddle.tensors import Tensor

Event: TypeAlias = paddle.device.Event
Stream: TypeAlias = paddle.device.Stream

_POLL_SECONDS = 5e-5
_LACKS_STREAMS = paddle.is_compiled_with_xpu() and versions.is_paddle_2()
_place_of = Tensor.place.__get__


def compute_stream() -> Stream:
    if _LACKS_STREAMS:
        versions.require_paddle_3("Offload on an XPU")
    return paddle.device.current_stream()


def copy(target: Tensor, source: Tensor, size: int, limit: int, stream: Stream, into: int = 0, start: int = 0) -> None:
    """Starts to copy `size` bytes, at most `limit` at a time, from byte `start` of the source to byte `into`."""
    places = _place_of(target), _place_of(source)
    to_place, from_place = map(references.native, places)
    into, start = Tensor.data_ptr(target) + into, Tensor.data_ptr(source) + start
    handle = stream._as_parameter_  # each kind of device has its own name for it
    for done in range(0, size, limit):
        symbols.call(symbols.COPY, to_place, into + done, from_place, start + done, min(limit, size - done), handle)


def wait_for(event: Event) -> None:
    """Blocks this thread alone. Paddle's `synchronize` keeps the interpreter lock, and so stops them all."""
    if isinstance(event.event_base, paddle.base.core.CustomDeviceEvent):
        return symbols.call(symbols.SYNCHRONIZE_EVENT, references.native(event.event_base))
    while not event.query():
        time.sleep(_POLL_SECONDS)


class Mark:
    """A point in a stream. Paddle waits for an event when it destroys it, so the event goes back to a pool."""

    __slots__ = ("_pool", "event")

    def __init__(self, stream: Stream, pool: list[Event]) -> None:
        self._pool, self.event = pool, pool.pop() if pool else Event()
        self.event.record(stream)

    def __del__(self) -> None:
        self._pool.append(self.event)
