"""Small messages between the ranks' hosts. A collective on the device would make each host wait for its card.

In a round, every rank sends a message to the first, the hub, which answers each with all of them.

A round that cannot end has to stop every rank with the same culprit, and only the hub can see who that is. So it
listens to all ranks at once, and notices one that dies while it waits for another. Whoever closes the channel says
farewell, with the loss, and the hub passes that on. A rank whose time runs out asks the hub before it blames it: a hub
that is in the round then names those that it is still waiting for, and one that does not reply is itself the late one.

Paddle's `TCPStore` cannot take its place. Python gets only `set`, `get`, `add` and `wait` of it. So a rank that has
died looks like a slow one until the time limit, a wait has no limit of its own, and the keys of past rounds can never
be deleted. On Paddle 3.3.1 a round of two ranks over loopback also took 88 ms through it, and 0.12 ms here.
"""

import os
import pickle
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic
from typing import TypeVar

from trainer_plugins.parallel import joining
from trainer_plugins.parallel.losses import Cause, Loss, LostRank, time_limit
from trainer_plugins.parallel.wire import Wire, readable

T = TypeVar("T")
_MESSAGE, _OUT_OF_TIME, _FAREWELL = range(3)  # the kinds of frames
_JOINING_SECONDS = 120.0  # the ranks have just left a collective together, so only the network can hold one up
_REPLY_SECONDS = 10.0  # for a hub that is in the round
_FAREWELL_SECONDS = 0.1


class Channel:
    def __init__(self, members: Sequence[int], rank: int, share: joining.Share) -> None:
        """`rank` is one of `members`, which all call this. Raises `LostRank` if one does not connect."""
        self._rank, self._hub = rank, members[0]
        self._wires: dict[int, Wire] = {}  # by the rank at the other end
        self._loss = Loss((rank,), Cause.LEFT)  # why it is closed, once it is
        seconds = min(_JOINING_SECONDS, time_limit())
        if rank == self._hub:
            host = os.environ["PADDLE_CURRENT_ENDPOINT"].rpartition(":")[0]
            self._wires = joining.admit(host, members[1:], share, seconds)
            if absent := tuple(other for other in members[1:] if other not in self._wires):
                self.close(loss := Loss(absent, Cause.ABSENT, seconds))
                raise LostRank(loss)
        else:
            try:
                self._wires = {self._hub: joining.join(rank, share, seconds)}
            except ConnectionError as error:
                raise LostRank(
                    Loss((self._hub,), Cause.ENDED),
                    f"Rank {rank} cannot reach rank {self._hub} at {error}. If that rank's log shows no error, let the "
                    "ranks reach any TCP port there.",
                ) from error
        self.all_gather(None, 2 * seconds)  # no rank goes on to a collective unless all have connected

    @property
    def is_open(self) -> bool:
        return bool(self._wires)

    def all_gather(self, message: T, seconds: float) -> list[T]:
        """One message from each rank. After any failure the channel is closed, which the other ranks then hear of.

        Raises:
            LostRank: A rank has ended, has closed the channel, or has sent nothing for `seconds`.
        """
        if not self._wires:
            raise LostRank(self._loss)
        try:
            take_part = self._lead if self._rank == self._hub else self._follow
            return [pickle.loads(text) for text in take_part(pickle.dumps(message), seconds)]
        except BaseException as error:
            self.close(error.loss if isinstance(error, LostRank) else None)
            raise

    def close(self, loss: Loss | None = None) -> None:
        """Without a `loss`, this rank is the cause."""
        self._loss = loss or self._loss
        while self._wires:
            _, wire = self._wires.popitem()
            with suppress(OSError):
                wire.send(_FAREWELL, pickle.dumps(self._loss), _FAREWELL_SECONDS)
            wire.close()

    def _lead(self, own: bytes, seconds: float) -> list[bytes]:
        texts = self._collect(seconds)
        distinct = {own: own}  # most messages are equal, and then each is sent back once
        everyone = [own, *(distinct.setdefault(texts[rank], texts[rank]) for rank in self._wires)]
        answer = pickle.dumps(everyone)
        for rank in self._wires:
            self._send(rank, _MESSAGE, answer, seconds)
        return everyone

    def _collect(self, seconds: float) -> dict[int, bytes]:
        """It reads all that has come before it ends: a rank may have sent its message long ago, and since given up."""
        texts: dict[int, bytes] = {}
        deadline, waited = monotonic() + seconds, seconds
        while ready := readable(self._wires, deadline - monotonic() if len(texts) < len(self._wires) else 0):
            for rank in ready:
                kind, body = self._receive(rank, seconds)
                if kind == _MESSAGE:
                    texts[rank] = body
                elif rank in texts:  # otherwise it ran out of time in the last round, just as the answer came
                    deadline, waited = 0, pickle.loads(body)
        if late := tuple(rank for rank in self._wires if rank not in texts):
            raise LostRank(Loss(late, Cause.LATE, waited))
        return texts

    def _follow(self, own: bytes, seconds: float) -> list[bytes]:
        self._send(self._hub, _MESSAGE, own, seconds)
        if not readable(self._wires, seconds):
            self._send(self._hub, _OUT_OF_TIME, pickle.dumps(seconds), seconds)
            if not readable(self._wires, min(seconds, _REPLY_SECONDS)):
                raise LostRank(Loss((self._hub,), Cause.LATE, seconds))
        return pickle.loads(self._receive(self._hub, seconds)[1])

    def _send(self, rank: int, kind: int, body: bytes, seconds: float) -> None:
        try:
            self._wires[rank].send(kind, body, seconds)
        except TimeoutError:
            raise LostRank(Loss((rank,), Cause.LATE, seconds)) from None
        except ConnectionError:
            while True:  # until its farewell, or the end of what it has sent
                self._receive(rank, _FAREWELL_SECONDS)

    def _receive(self, rank: int, seconds: float) -> tuple[int, bytes]:
        try:
            kind, body = self._wires[rank].receive(seconds)
        except TimeoutError:
            raise LostRank(Loss((rank,), Cause.LATE, seconds)) from None
        except ConnectionError:
            raise LostRank(Loss((rank,), Cause.ENDED)) from None
        if kind == _FAREWELL:
            raise LostRank(pickle.loads(body))
        return kind, body
