"""Small messages between the ranks' hosts. A collective on the device would make each host wait for its card."""

import os
import pickle
import secrets
import socket
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import TypeVar

from trainer_plugins.compat.collectives import Ranks

T = TypeVar("T")


class Channel:
    """Every rank has a connection to the first. A key that only the ranks know admits them, then the port closes."""

    def __init__(self, ranks: Ranks) -> None:
        self._is_hub = ranks.rank == 0
        self._connections: list[Connection] = []
        if not self._is_hub:
            host, port, key = ranks.objects(None)[0]
            self._connections.append(Client((host, port), authkey=bytes.fromhex(key)))
            self._connections[0].send(ranks.rank)
            _send_at_once(self._connections[0])
            return
        host, key = os.environ["PADDLE_CURRENT_ENDPOINT"].rpartition(":")[0], secrets.token_bytes(32)
        by_rank: dict[int, Connection] = {}
        with Listener((host, 0), backlog=ranks.count, authkey=key) as listener:
            ranks.objects([*listener.address, key.hex()])
            while len(by_rank) < ranks.count - 1:
                with suppress(AuthenticationError, EOFError):
                    connection = listener.accept()
                    by_rank[connection.recv()] = connection
                    _send_at_once(connection)
        self._connections = [by_rank[rank] for rank in sorted(by_rank)]

    @property
    def is_open(self) -> bool:
        return bool(self._connections)

    def all_gather(self, message: T, seconds: float | None = None) -> list[T]:
        """One message from each rank. After any failure the channel is closed, which the other ranks then hear of.

        Raises:
            TimeoutError: A rank has sent nothing for `seconds`.
            ConnectionError: A rank has ended, or has closed the channel.
        """
        try:
            return [pickle.loads(text) for text in self._texts(pickle.dumps(message), seconds)]
        except BaseException as error:
            self.close()
            if isinstance(error, EOFError):
                raise ConnectionError("a rank has closed its end") from error
            raise

    def close(self) -> None:
        while self._connections:
            self._connections.pop().close()

    def _texts(self, own: bytes, seconds: float | None) -> list[bytes]:
        if not self._connections:
            raise EOFError
        if not self._is_hub:
            self._connections[0].send_bytes(own)
            return pickle.loads(_receive(self._connections[0], seconds))
        distinct = {own: own}  # most messages are equal, and then each is sent back once
        texts = (_receive(connection, seconds) for connection in self._connections)
        everyone = [own, *(distinct.setdefault(text, text) for text in texts)]
        answer = pickle.dumps(everyone)
        for connection in self._connections:
            connection.send_bytes(answer)
        return everyone


def _send_at_once(connection: Connection) -> None:
    """Otherwise TCP holds back the second part of a long message for 40 ms."""
    with socket.socket(fileno=os.dup(connection.fileno())) as endpoint:
        endpoint.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _receive(connection: Connection, seconds: float | None) -> bytes:
    if seconds is not None and not connection.poll(seconds):
        raise TimeoutError
    return connection.recv_bytes()
