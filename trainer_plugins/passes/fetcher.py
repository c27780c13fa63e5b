"""Brings weights to the device when they are needed, and starts on those that will be needed next."""

from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from trainer_plugins.compat import devices
from trainer_plugins.log import size_text
from trainer_plugins.memory.room import Room
from trainer_plugins.passes.forecast import Forecast
from trainer_plugins.planning.depths import ahead
from trainer_plugins.weights.fetched import Fetched

_IN_A_PASS = "Add --offload_activations or --recompute, or use a smaller batch."
_FOR_THE_USER = "Each weight that your code refers to stays on the device: keep `weight.cpu()` or its name instead."


class Peers(Protocol):
    """Whoever a source needs, and who may need this process in turn."""

    def batch(self) -> AbstractContextManager[None]:
        """The fetches that start inside are asked for together."""
        return nullcontext()

    def touching(self, what: str) -> AbstractContextManager[None]:
        """Inside, a fetch is for the user's code, of which the peers may know nothing."""
        return nullcontext()

    def end_pass(self) -> None:
        return


class Alone(Peers):
    pass


class Fetcher:
    def __init__(self, everything: Collection[Fetched]) -> None:
        self.peers: Peers = Alone()
        self._everything, self._room = everything, Room()
        self._arriving: dict[Fetched, None] = {}
        self.forget()

    def forget(self) -> None:
        """What there is to fetch has changed."""
        self.cancel()
        self._forecast, self._ahead = Forecast(), 0

    def for_pass(self, needed: Iterable[Fetched], *, backward: bool) -> None:
        if missing := [fetched for fetched in needed if not fetched.is_present]:
            for fetched in missing:
                self._forecast.note(fetched, backward=backward)
            self._ahead = self._ahead or ahead([fetched.size for fetched in self._everything])
            wanted = dict.fromkeys([*missing, *self._forecast.coming(self._ahead)])
            with devices.stage("fetch weights"):
                self.cancel(keep=wanted)
                self._bring(missing, wanted, _IN_A_PASS)

    def for_user(self, needed: Fetched, name: str) -> None:
        if not needed.is_present:
            with self.peers.touching(name):
                self._bring([needed], [needed], _FOR_THE_USER)

    def end_pass(self) -> None:
        self._forecast.end_pass()
        self.cancel()

    def cancel(self, keep: Collection[Fetched] = ()) -> None:
        for fetched in [fetched for fetched in self._arriving if fetched not in keep]:
            del self._arriving[fetched]
            fetched.cancel()

    def _bring(self, needed: list[Fetched], wanted: Iterable[Fetched], remedy: str) -> None:
        if new := [fetched for fetched in wanted if not fetched.is_present and fetched not in self._arriving]:
            urgent = [fetched for fetched in new if fetched in needed]
            early = self._with_room([fetched for fetched in new if fetched not in needed], beside=urgent)
            started: list[Fetched] = []
            with self.peers.batch():
                for fetched in urgent:
                    try:
                        fetched.start()
                    except MemoryError as error:
                        self._arriving.update(dict.fromkeys(started if isinstance(self.peers, Alone) else ()))
                        raise _no_room(fetched, remedy) from error
                    started.append(fetched)
                with self._room.optional():
                    for fetched in early:
                        fetched.start()
                        started.append(fetched)
            self._arriving.update(dict.fromkeys(started))
        for fetched in needed:
            del self._arriving[fetched]
            fetched.wait()

    def _with_room(self, coming: list[Fetched], beside: list[Fetched]) -> list[Fetched]:
        """The first of those `coming` that fit. The rest can wait until they are needed.

        It counts before any starts, because a fetch from other ranks takes its memory only when the batch ends.
        """
        size = sum(fetched.size for fetched in (*beside, *coming))
        while coming and not self._room.has(size):
            size -= coming.pop().size
        return coming


def _no_room(fetched: Fetched, remedy: str) -> MemoryError:
    return MemoryError(
        f"The device has no room for {fetched.params[0].name}, of {size_text(fetched.size)}, beside the "
        f"{size_text(devices.live_bytes())} that it holds. {remedy}"
    )
