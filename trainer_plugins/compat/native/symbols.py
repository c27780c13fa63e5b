"""Functions of Paddle's C++ that its Python does not offer. Every call to one goes through `call`.

A symbol's name spells out the types of its arguments, so a function that has changed them counts as missing. What the
name cannot show is tested before the first call: that exceptions are caught, and that `references.native` finds the C++
object behind a place. See Note [Self-tests].
"""

import ctypes
import threading
from functools import cache
from typing import NamedTuple

import paddle

from trainer_plugins.compat import versions
from trainer_plugins.compat.native import references, self_tests
from trainer_plugins.compat.native.catcher import Catcher, address_of


class Function(NamedTuple):
    purpose: str
    symbol: str


# Takes the target's place and address, the source's, the bytes, and a stream.
COPY = Function("copy between host and device", "_ZN3phi12memory_utils4CopyERKNS_5PlaceEPvS3_PKvmS4_")
SYNCHRONIZE_EVENT = Function("wait for the device", "_ZNK3phi5event5Event11SynchronizeEv")
# Takes a place, and where to write the total and what is free.
MEMORY_OF_CUSTOM_DEVICE = Function("read the device's memory", "_ZN3phi13DeviceManager11MemoryStatsERKNS_5PlaceEPmS4_")
SELECT_CUSTOM_DEVICE = Function("select the device", "_ZN3phi13DeviceManager9SetDeviceERKNS_5PlaceE")
SELECT_GPU = Function("select the device", "_ZN3phi8backends3gpu11SetDeviceIdEi")
SELECT_XPU = Function("select the device", "_ZN3phi8backends3xpu14SetXPUDeviceIdEi")

_PLACE_BYTES = 2  # the device's number and its kind

_making_catcher = threading.Lock()
_catchers: list[Catcher] = []  # never a second: dropping one would free its code under a thread that runs it


def call(function: Function, *arguments: object) -> None:
    """Every argument is an address or a whole number. Other threads run meanwhile.

    Raises:
        RuntimeError: Paddle has thrown an exception, or lacks the function.
    """
    if error := _catcher().call(address(function), *arguments):
        raise RuntimeError(f"Paddle could not {function.purpose}: {error}")


@cache
def address(function: Function) -> int:
    found = address_of(library(), function.symbol)
    if found is None:
        raise versions.missing(function.symbol)
    return found


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(paddle.base.libpaddle.__file__)


def _catcher() -> Catcher:
    if not _catchers:
        with _making_catcher:
            if not _catchers:
                _test_places()
                _catchers.append(Catcher(library()))
    return _catchers[0]


def _test_places() -> None:
    """The C++ object behind a place changes when the place is set, and then begins like that of an equal place."""
    with self_tests.testing("hand a place to Paddle's C++"):
        place, other = paddle.base.core.Place(), paddle.base.core.Place()
        unset = self_tests.read(references.native(place), _PLACE_BYTES)
        for one in (place, other):
            one.set_place(paddle.CPUPlace())
        found = {self_tests.read(references.native(one), _PLACE_BYTES) for one in (place, other)}
        self_tests.require(len(found) == 1 and unset not in found, "a place is not where expected")
