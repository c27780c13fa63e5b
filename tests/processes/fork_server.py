"""Imports Paddle and the trainer once, and forks a process for each request. `forks.py` is the client.

The server's stdin is a listening socket. For each connection it forks a keeper, which forks the program, reports its
return code, and kills it if the client hangs up first. The program ends as any other does, through Python's own exit.

The server touches no device and starts no thread. It does not import `trainer_plugins` either, which takes a child of a
fork for a loader's worker.
"""

import fcntl
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

MODULES = ("paddle", "paddlenlp.trainer", "paddlenlp.peft", "numba", "pytest")
_POLL_SECONDS = 0.1


def _import_modules():
    gc.disable()
    for name in MODULES:
        importlib.import_module(name)
    sys.modules["paddlenlp.utils.log"].logger.set_level("INFO")
    gc.freeze()
    gc.enable()
    assert threading.active_count() == 1, threading.enumerate()
    assert "trainer_plugins" not in sys.modules


def _is_held(lock):
    try:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _serve(lock):
    """Returns only in a keeper, with its connection. The server itself exits when its owner lets go of the lock."""
    with socket.socket(fileno=os.dup(0)) as listener:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        while _is_held(lock):
            with suppress(ChildProcessError):
                os.waitpid(-1, os.WNOHANG)
            if select.select([listener], [], [], _POLL_SECONDS)[0]:
                connection, _ = listener.accept()
                if not os.fork():
                    return connection
                connection.close()
    os._exit(0)


def _keep(connection, program):
    try:
        while not (ended := os.waitpid(program, os.WNOHANG))[0]:
            if select.select([connection], [], [], _POLL_SECONDS)[0]:
                os.kill(program, signal.SIGKILL)
                ended = os.waitpid(program, 0)
                break
        connection.send(str(os.waitstatus_to_exitcode(ended[1])).encode())
    finally:
        os._exit(0)


def _run(outputs, folder, variables, module, arguments):
    for standard, output in enumerate(outputs, 1):
        os.dup2(output, standard)
        os.close(output)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    sys.modules["paddle.distributed.parallel"]._global_parallel_env = None  # it has the first job's addresses
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def main(lock_path):
    with Path(lock_path).open() as lock:
        _import_modules()
        connection = _serve(lock)
    with connection:
        request, outputs, _, _ = socket.recv_fds(connection, 2**20, 2)
        if program := os.fork():
            _keep(connection, program)
    _run(outputs, **json.loads(request))


if __name__ == "__main__":
    main(sys.argv[1])
