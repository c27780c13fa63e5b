"""Keeps Paddle's TCP store from aborting the first rank as it exits.

If a process group is never freed, the store's thread outlives the lock of its logging library. Each logging statement
takes that lock the first time that it is reached, so the first peer to hang up must not do so while the process exits.
"""

import os
import socket
import struct
from contextlib import suppress
from functools import cache

_PATIENCE_SECONDS = 2
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


def global_store() -> str:
    return os.environ.get("PADDLE_MASTER") or os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").partition(",")[0]


@cache
def rehearse_hang_ups(endpoint: str) -> None:
    """On the rank that serves the store: connects to it, and leaves in each of the two ways that a peer can."""
    host, _, port = endpoint.rpartition(":")
    with suppress(OSError, ValueError):  # a store that was started some other way
        with socket.create_connection((host, int(port)), _PATIENCE_SECONDS) as abrupt:
            abrupt.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        with socket.create_connection((host, int(port)), _PATIENCE_SECONDS) as orderly:
            orderly.shutdown(socket.SHUT_WR)
            orderly.recv(1)  # until the store has closed its side
