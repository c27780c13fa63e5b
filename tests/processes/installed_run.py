"""`python -m trainer_plugins` from an installed copy, on a capped device: `SITE BYTES FILE ARGUMENT...`.

The process is sent SIGTERM once FILE exists.
"""

import os
import runpy
import signal
import sys
import threading
import time
from pathlib import Path

import paddle

from tests import emulated_device as emu


def terminate_at(file):
    while not file.exists():
        time.sleep(0.002)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    site, cap, file, *sys.argv[1:] = sys.argv[1:]
    sys.path.insert(0, site)
    import trainer_plugins

    assert trainer_plugins.__file__.startswith(site)
    threading.Thread(target=terminate_at, args=[Path(file)], daemon=True).start()
    paddle.set_device("npu")
    with emu.capped(int(cap)):
        runpy.run_module("trainer_plugins", run_name="__main__", alter_sys=True)
