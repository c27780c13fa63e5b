"""Starts `python -m module` as a fork of a server that has done the slow imports.

Paddle and the trainer read their rank and the device's settings when they are imported, so there is a server for each
such setting. Two ranks of a job therefore share no hash seed and no random state, as after an ordinary start.
"""

import fcntl
import hashlib
import json
import os
import select
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

FOLDER = "TESTS_FORK_SERVERS"  # the variable that names the folder of the servers' sockets
_READ_AT_IMPORT = ("CUSTOM_DEVICE_ROOT", "EMU_", "FLAGS_", "GLOG_", "PADDLE", "PYTHON")
_OF_ONE_JOB = ("EMU_CCL_DIR", "PADDLE_MASTER", "PADDLE_CURRENT_ENDPOINT", "PADDLE_TRAINER_ENDPOINTS")


@contextmanager
def servers():
    """Inside, this process and its children share servers. They end with the block, or when this process is killed."""
    with tempfile.TemporaryDirectory(prefix="forks-") as folder, open(Path(folder, "owner"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        previous, os.environ[FOLDER] = os.environ.get(FOLDER, ""), folder
        try:
            yield
        finally:
            os.environ[FOLDER] = previous


def start(command, env, stdout, stderr):
    """Stands for `subprocess.Popen`, which it is outside `servers()`."""
    if not os.environ.get(FOLDER):
        return subprocess.Popen(command, env=env, stdout=stdout, stderr=stderr)
    return Fork(command, env, stdout, stderr)


class Fork:
    def __init__(self, command, env, stdout, stderr):
        python, option, module, *arguments = command
        assert (python, option) == (sys.executable, "-m"), command
        self.returncode, self._stderr = None, stderr
        self._address = Path(os.environ[FOLDER], _server_name(env))
        self._connection = _connect(self._address, env)
        request = {"folder": os.getcwd(), "variables": env, "module": module, "arguments": arguments}
        socket.send_fds(self._connection, [json.dumps(request).encode()], [stdout.fileno(), stderr.fileno()])

    def poll(self):
        if self.returncode is None and select.select([self._connection], [], [], 0)[0]:
            self.wait()
        return self.returncode

    def wait(self):
        if self.returncode is None:
            with self._connection:
                try:
                    self.returncode = int(self._connection.recv(16))
                except (ConnectionError, ValueError):
                    self.returncode = 1
                    print("The fork server failed:", self._address.with_suffix(".log").read_text(), file=self._stderr)
        return self.returncode

    def kill(self):
        if self.returncode is None:
            self._connection.shutdown(socket.SHUT_WR)


def _server_name(variables):
    read = [item for item in variables.items() if item[0].startswith(_READ_AT_IMPORT) and item[0] not in _OF_ONE_JOB]
    return hashlib.sha256(repr(sorted(read)).encode()).hexdigest()[:12]


def _connect(address, variables):
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with open(address.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if connection.connect_ex(str(address)):
            _start_server(address, variables)
            connection.connect(str(address))
    return connection


def _start_server(address, variables):
    """The socket listens at once, and holds requests until the imports are done."""
    address.unlink(missing_ok=True)
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
        open(address.with_suffix(".log"), "w") as log,
    ):
        listener.bind(str(address))
        listener.listen()
        files = [(os.POSIX_SPAWN_DUP2, file.fileno(), standard) for standard, file in enumerate([listener, log, log])]
        command = [sys.executable, "-m", "tests.processes.fork_server", str(address.with_name("owner"))]
        os.posix_spawn(sys.executable, command, variables, file_actions=files)
