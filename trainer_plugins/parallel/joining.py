"""Connects every rank to the first. A key that only the ranks know admits them, and then the port closes.

A rank sends its number and a proof that it has the key. The first rank answers with a proof of its own. Neither side
reads a pickle before that. The first rank hears all callers at once, so one that says nothing, such as a cluster's
health check, holds nobody up.
"""

import hmac
import secrets
import socket
import struct
from collections.abc import Callable, Collection
from contextlib import suppress
from time import monotonic
from typing import Any

from trainer_plugins.parallel.wire import Wire, read, readable

Share = Callable[[Any], Any]  # every rank calls it, and gets the first rank's argument
_GREETING = struct.Struct("!I32s")  # a rank and its proof


def admit(host: str, ranks: Collection[int], share: Share, seconds: float) -> dict[int, Wire]:
    """On the first rank: the connections of those of the other `ranks` that have come in time."""
    key = secrets.token_bytes(32)
    wires: dict[int, Wire] = {}
    heard: dict[socket.socket, bytes] = {}  # of each caller, so far
    with socket.create_server((host, 0), backlog=socket.SOMAXCONN) as server:
        share((host, server.getsockname()[1], key))
        server.setblocking(False)
        deadline = monotonic() + seconds
        while len(wires) < len(ranks) and (left := deadline - monotonic()) > 0:
            for caller in readable({one: one for one in (server, *heard)}, left):
                if caller is server:
                    with suppress(OSError):  # it has hung up already
                        heard[server.accept()[0]] = b""
                elif (greeting := _hear(caller, heard)) is not None:
                    if (rank := _answer(caller, greeting, key, set(ranks) - wires.keys())) is None:
                        caller.close()
                    else:
                        wires[rank] = Wire(caller)
    for caller in heard:
        caller.close()
    return dict(sorted(wires.items()))


def join(rank: int, share: Share, seconds: float) -> Wire:
    """On any other rank: its connection to the first.

    Raises:
        ConnectionError: It names the address that could not be reached.
    """
    host, port, key = share(None)
    try:
        endpoint = socket.create_connection((host, port), seconds)
        endpoint.sendall(_GREETING.pack(rank, _proof(key, "caller", rank)))
        proof = _proof(key, "first", rank)
        if not hmac.compare_digest(read(endpoint, len(proof)), proof):
            raise ConnectionError("another program answers there")
    except OSError as error:
        raise ConnectionError(f"{host}:{port} ({str(error) or 'it has hung up'})") from error
    return Wire(endpoint)


def _hear(caller: socket.socket, heard: dict[socket.socket, bytes]) -> bytes | None:
    """All that a caller has said, once that is a whole greeting or it has hung up."""
    part = b""
    with suppress(OSError):
        part = caller.recv(_GREETING.size - len(heard[caller]))
    heard[caller] += part
    return None if part and len(heard[caller]) < _GREETING.size else heard.pop(caller)


def _answer(caller: socket.socket, greeting: bytes, key: bytes, awaited: Collection[int]) -> int | None:
    """The caller's rank, if it is admitted."""
    with suppress(struct.error, OSError):
        rank, proof = _GREETING.unpack(greeting)
        if rank in awaited and hmac.compare_digest(proof, _proof(key, "caller", rank)):
            caller.sendall(_proof(key, "first", rank))
            return rank
    return None


def _proof(key: bytes, role: str, rank: int) -> bytes:
    return hmac.digest(key, f"{role} {rank}".encode(), "sha256")
