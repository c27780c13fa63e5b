"""A pool never keeps its process from exiting."""

import subprocess
import sys

SCRIPT = """
import threading
from trainer_plugins.foundation.pools import Pool

def start_and_strike(thread, start=threading.Thread.start):
    start(thread)
    raise KeyboardInterrupt

threading.Thread.start, pool = start_and_strike, Pool(1)
try:
    pool.submit(int)
except KeyboardInterrupt:
    print("struck")
"""


def test_ctrl_c_as_its_thread_starts():
    ended = subprocess.run([sys.executable, "-c", SCRIPT], timeout=60, capture_output=True, text=True, check=True)
    assert ended.stdout == "struck\n"
