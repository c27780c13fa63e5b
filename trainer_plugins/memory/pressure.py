"""Takes back the room of what `--offload_auto` keeps on the device, whenever anything else needs it.

Note [Giving way]
No measurement foresees all that a job will do: a longer batch, an evaluation, a callback that samples. So what stays on
the device only because there was room is a cache. Each request for memory passes through here before it can fail (see
Note [Inside the allocator]), and the cache gives way, the cheapest first. It comes back when it is next used.

That moves bytes and nothing else. An update that ran on the device still runs there, on the same values, so the result
does not depend on when memory was short. Whatever is in use has a view or a holder, and stays.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum, auto
from functools import partial
from typing import Protocol
from weakref import WeakKeyDictionary

import paddle

from trainer_plugins.compat.paddle import devices
from trainer_plugins.hooks import turns

_STEPS = 64  # in the budget. Memory is looked at each time that it has grown by one, and one more is freed than needed


class Cost(IntEnum):
    """What gives way, in this order."""

    ZEROS = auto()  # cleared gradients, which are simply dropped
    ACTIVATIONS = auto()  # a longer batch brings the time to hide their copies
    STATE = auto()  # it is needed once a step
    COPIES = auto()  # of weights that the host has too
    GRADIENTS = auto()
    WEIGHTS = auto()


IDLE = Cost.ZEROS, Cost.STATE  # of no use to a pass without gradients
_FROM_ANY_THREAD = Cost.ZEROS, Cost.STATE, Cost.GRADIENTS


class Giver(Protocol):
    def give_way(self, cost: Cost) -> Iterator[None]:
        """Frees one thing of that cost for each item that is taken. It may be called in the middle of any operator."""

    def spare_bytes(self) -> int:
        """What it has on the device between two passes, and could give up."""
        return 0


class Pressure:
    """Of one job. It outlasts training for as long as the model or the optimizer has anything in its care."""

    def __init__(self, budget: int, *, is_limit: bool) -> None:
        """Tensors stay within the `budget`. If it `is_limit`, so does all that the allocator reserves."""
        self.budget, self._is_limit, self._step = budget, is_limit, budget // _STEPS
        self.has_given_way = False
        self._givers: WeakKeyDictionary[Giver, None] = WeakKeyDictionary()
        self._look_at = 0  # the live bytes past which `_make_room` is called
        self.usual = budget // 8  # the largest request that is expected to recur
        self._interruption: BaseException | None = None
        self._is_active = self._is_training = False
        self._device = paddle.get_device()
        if tap := devices.tap():
            tap.listener, _pressures[self] = _listen, None

    def add(self, giver: Giver) -> None:
        """It is held weakly."""
        self._givers[giver] = None

    def expect_more(self) -> None:
        """Something that could give way is about to take room."""
        if not self._is_active or self._look_at > self.budget:
            self._is_active, self._look_at = True, min(self._look_at, self.budget)
            _ask_in_time()

    def look(self) -> None:
        """Between two stages of a step. The allocator may have reserved more, although tensors have not grown."""
        self.raise_interruption()
        self._is_training = True
        self.expect_more()
        _ask_in_time()
        if self._is_limit and devices.reserved_bytes() > self.budget:
            _listen(0, False)

    def raise_interruption(self) -> None:
        """What has struck inside the allocator, such as Ctrl-C, could not be raised there."""
        interruption, self._interruption = self._interruption, None
        if interruption:
            raise interruption

    def rest(self) -> None:
        """Training is over. With nothing left to give, nothing is looked at until `expect_more`."""
        self._is_active, self._is_training = self.spare_bytes() > 0, False
        _ask_in_time()

    def room(self) -> int:
        """What more tensors may take. Other processes may have taken a part of the device since the job began."""
        return min(self.budget, devices.capacity()) - devices.live_bytes()

    def give_up(self, size: float, costs: Iterable[Cost]) -> bool:
        """Frees `size` bytes, or all that it can. Returns whether that was any."""
        with lock:
            before = devices.live_bytes()
            for _ in (None for cost in costs for giver in list(self._givers) for _ in giver.give_way(cost)):
                if before - devices.live_bytes() >= size:
                    break
            return devices.live_bytes() < before

    def spare_bytes(self) -> int:
        return sum(giver.spare_bytes() for giver in list(self._givers))

    def _make_room(self, size: int, was_refused: bool, costs: Sequence[Cost]) -> bool:
        has_freed, wanted = False, size * was_refused
        while (wanted := max(wanted, self._shortfall(size))) > 0 and self.give_up(wanted + self._step, costs):
            devices.free_cache()  # or a small tensor would settle in a large chunk, and keep all of it
            self.has_given_way, has_freed, wanted = True, True, 0
        after = devices.live_bytes() + size
        ahead = max(self._step, 0 if self._is_limit else self._unreserved() - size)
        self._look_at = max(after + ahead, min(self._look_at, self.budget))
        if after < self.budget:
            self._look_at = min(self._look_at, self.budget)
        self._is_active = self._is_training or self.spare_bytes() > 0
        return has_freed

    def _shortfall(self, size: int) -> int:
        """The allocator's cache says nothing of its pieces, and under CUDA a request that fails takes 10 s."""
        over = devices.live_bytes() + size - self.budget
        if size <= self._unreserved() or (not self._is_limit and devices.cached_bytes() >= 2 * size):
            return over
        devices.free_cache()
        return max(over, size - self._unreserved())

    def _unreserved(self) -> int:
        left = devices.allocatable_bytes()
        return min(left, self.budget - devices.reserved_bytes()) if self._is_limit else left


class _Thread(threading.local):
    is_listening = False


lock = threading.RLock()  # held while anything gives way, and by whoever takes such a thing into use
_pressures: "WeakKeyDictionary[Pressure, None]" = WeakKeyDictionary()
_thread = _Thread()


def spare_bytes() -> int:
    """Of all jobs in the process."""
    return sum(pressure.spare_bytes() for pressure in _of_this_device())


def _of_this_device() -> list[Pressure]:
    device = paddle.get_device()
    return [pressure for pressure in list(_pressures) if pressure._device == device]


def _listen(size: int, was_refused: bool) -> bool:
    if _thread.is_listening or not paddle.in_dynamic_mode():
        return False
    try:
        _thread.is_listening = True
        has_freed = turns.unless_taken(partial(_make_room, size, was_refused, tuple(Cost)))
        if has_freed is None and was_refused:  # another thread is in a pass, and its groups and activations are its own
            return _make_room(size, was_refused, _FROM_ANY_THREAD)
        return bool(has_freed)
    except BaseException as error:
        for pressure in _of_this_device():
            pressure._interruption = error
        return False
    finally:
        _thread.is_listening = False


def _make_room(size: int, was_refused: bool, costs: Sequence[Cost]) -> bool:
    """Earlier jobs give way first."""
    try:
        due = [pressure for pressure in _of_this_device() if pressure._is_active or was_refused]
        return any(pressure._make_room(size, was_refused, costs) and was_refused for pressure in due)
    finally:
        _ask_in_time()


def _ask_in_time() -> None:
    active, live = [pressure for pressure in _of_this_device() if pressure._is_active], devices.live_bytes()
    if tap := devices.tap():
        tap.ask_after(min((pressure._look_at - live for pressure in active), default=None))
        tap.cache_up_to(max((pressure.usual for pressure in active), default=None))
