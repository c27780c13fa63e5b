"""These tests run in every pairing of Paddle and a trainer. With SHORT=1 they keep to one process on the CPU."""

import os
import sys
from pathlib import Path

from tests import emulated_device
from tests.pairings import installed

if "npu" in installed.DEVICES and "paddle" not in sys.modules:
    os.environ.update(emulated_device.environment())

collect_ignore = ["test_cuda_build.py"]
if installed.CUDA_BUILD:  # with no card it has only its contract to show
    collect_ignore = [path.name for path in Path(__file__).parent.glob("test_*.py") if path.name not in collect_ignore]
elif installed.TRAINERS == ["paddlenlp"] and not installed.PADDLE_2:  # the rest of the suite trains this pairing
    collect_ignore += ["test_ranks.py", "test_training.py"]
