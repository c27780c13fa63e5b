"""Puts our handler of SIGTERM in the place of Paddle's, which only prints a stack and dies."""

import ctypes
import mmap
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from paddle.base import core

from trainer_plugins.compat import names
from trainer_plugins.compat.native.sigterm_handler import SECOND, Record, handler
from trainer_plugins.foundation.patches import Patches

_WITH_SENDER, _RESTARTS_CALLS, _MAY_NEST = 0x4, 0x10000000, 0x40000000  # SA_SIGINFO, SA_RESTART and SA_NODEFER
_libc = ctypes.CDLL(None)
_records: list[Record] = []  # the last is in use. None is freed, since the handler may be reading it on another thread


class _Action(ctypes.Structure):
    """Linux's `struct sigaction`."""

    _fields_ = (
        ("function", ctypes.c_void_p),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class Listener:
    """Notes a first SIGTERM, and dies of a second. It works from any thread."""

    def __init__(self) -> None:
        if not _records or _records[-1].owner != os.getpid():
            _records.append(Record.from_buffer(mmap.mmap(-1, ctypes.sizeof(Record))))
        self._record, self._before = _records[-1], _Action()
        self._record.owner, self._record.launcher, self._record.relayed = os.getpid(), _launcher(), 0
        handler().record.value = ctypes.addressof(self._record)

    @property
    def has_heard(self) -> bool:
        return bool(self._record.count)

    def listen(self) -> bool:
        """Unless a handler of the user's is in charge. It can be called again, as those come and go."""
        if (now := _exchange(None)).function != handler().on_sigterm:
            if now.function and not _is_paddles(now.function):
                self._record.is_listening = False
                return False
            self._before = now
            _install()
        self._record.is_listening = True
        return True

    def stop(self) -> None:
        """A signal that has been noted takes effect now."""
        if _exchange(None).function == handler().on_sigterm:
            _exchange(self._before)
        if self.has_heard:
            die()
        self._record.is_listening = False


@contextmanager
def held_back() -> Iterator[None]:
    """A second signal waits for the end of this block, which has to be brief."""
    record = _records[-1] if _records else Record()
    record.is_held = True
    try:
        yield
    finally:
        record.is_held = False
        if record.count == SECOND:
            die()


def die() -> None:
    """Of SIGTERM, and with no worker left to wait for this process for ever."""
    _libc.signal(signal.SIGCHLD, None)  # the loader's handler would raise
    for child in multiprocessing.active_children():
        if child.daemon:
            child.kill()
    for output in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):  # its reader may have been terminated too
            output.flush()
    ctypes.CFUNCTYPE(None)(handler().die)()


def _exchange(action: _Action | None) -> _Action:
    before = _Action()
    _libc.sigaction(signal.SIGTERM, action and ctypes.byref(action), ctypes.byref(before))
    return before


def _install() -> None:
    _exchange(_Action(function=handler().on_sigterm, flags=_WITH_SENDER | _RESTARTS_CALLS | _MAY_NEST))


def _is_paddles(function: int) -> bool:
    found = (ctypes.c_char_p * 4)()  # a `Dl_info`, which begins with the library's path
    if not _libc.dladdr(ctypes.c_void_p(function), found):
        return False
    return Path(os.fsdecode(found[0] or b"")).resolve().is_relative_to(Path(core.__file__).resolve().parents[1])


def _launcher() -> int:
    """The process id of `paddle.distributed.launch`, which starts each rank in a session of its own, or else -1."""
    with suppress(OSError):
        if names.LAUNCHER_VARIABLE in os.environ:
            return int(Path(f"/proc/{os.getsid(0)}/stat").read_bytes().rpartition(b")")[2].split()[1]) or -1
    return -1


def _keep_in_loader_worker(install_paddles: Callable[[], None]) -> None:
    """A worker that died with its process group would fail the step that is to be finished."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    install_paddles()
    handler().is_loader_worker.value = True
    _install()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _after_fork() -> None:
    if _records and _records[-1].is_listening:
        Patches().wrap(core, names.WORKER_SIGNALS, _keep_in_loader_worker)


os.register_at_fork(after_in_child=_after_fork)
