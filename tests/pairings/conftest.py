"""These tests run in every pairing of Paddle and a trainer. With SHORT=1 they keep to one process on the CPU."""

import os
import sys

from tests import emulated_device
from tests.pairings import installed

if "npu" in installed.DEVICES and "paddle" not in sys.modules:
    os.environ.update(emulated_device.environment())

if installed.TRAINERS == ["paddlenlp"] and not installed.PADDLE_2:  # the rest of the suite trains this pairing
    collect_ignore = ["test_ranks.py", "test_training.py"]
