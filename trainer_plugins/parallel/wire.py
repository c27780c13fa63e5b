"""One TCP connection between two ranks. No call on it waits without a limit."""

import os
import select
import socket
import struct
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol, TypeVar

K = TypeVar("K")
_HEADER = struct.Struct("!BQ")  # a frame's kind and length
# A machine that has lost power closes nothing, so the system probes an idle peer: after 60 s, six times 10 s apart. The
# peer's system answers, however busy its process is.
_TCP_OPTIONS = {
    socket.TCP_KEEPIDLE: 60,
    socket.TCP_KEEPINTVL: 10,
    socket.TCP_KEEPCNT: 6,
    socket.TCP_NODELAY: 1,  # otherwise the second part of a long frame is held back for 40 ms
}
_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class Wire:
    """Its methods raise `TimeoutError` if the peer is slow, and `ConnectionError` if it is gone."""

    def __init__(self, endpoint: socket.socket) -> None:
        self._socket, self._is_inside_frame = endpoint, False
        endpoint.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _TCP_OPTIONS.items():
            endpoint.setsockopt(socket.IPPROTO_TCP, option, value)
        _sockets.add(endpoint)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, kind: int, body: bytes, seconds: float) -> None:
        if self._is_inside_frame:  # the peer would take this for the rest of the frame that was cut short
            raise ConnectionError
        self._is_inside_frame = True
        with self._within(seconds):
            self._socket.sendall(_HEADER.pack(kind, len(body)) + body)
        self._is_inside_frame = False

    def receive(self, seconds: float) -> tuple[int, bytes]:
        with self._within(seconds):
            kind, size = _HEADER.unpack(read(self._socket, _HEADER.size))
            return kind, read(self._socket, size)

    def close(self) -> None:
        self._socket.close()

    @contextmanager
    def _within(self, seconds: float) -> Iterator[None]:
        try:
            if self._socket.gettimeout() != seconds:
                self._socket.settimeout(seconds)
            yield
        except OSError as error:
            if isinstance(error, TimeoutError) and error.errno is None:  # with a number, the probes have failed
                raise
            raise ConnectionError from error


def read(endpoint: socket.socket, size: int) -> bytes:
    parts = []
    while size:
        parts.append(endpoint.recv(min(size, 1 << 20)))
        if not parts[-1]:
            raise ConnectionError
        size -= len(parts[-1])
    return b"".join(parts)


class _HasDescriptor(Protocol):
    def fileno(self) -> int: ...


def readable(sources: Mapping[K, _HasDescriptor], seconds: float) -> list[K]:
    """Those that have data or have been closed, as soon as there is one. None, if the time runs out."""
    poll, keys = select.poll(), {source.fileno(): key for key, source in sources.items()}
    for descriptor in keys:
        poll.register(descriptor, select.POLLIN)
    return [keys[descriptor] for descriptor, _ in poll.poll(1000 * max(0, seconds))]


def _close_in_child() -> None:
    """A loader's worker that outlived its rank would keep the connection open, and so hide that rank's death."""
    for endpoint in list(_sockets):
        endpoint.close()


os.register_at_fork(after_in_child=_close_in_child)
