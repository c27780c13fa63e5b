"""What this environment holds, found without importing it."""

import os
from importlib import metadata

import pytest

from trainer_plugins.compat import versions

SHORT = os.environ.get("SHORT") == "1"
CUDA_BUILD = any(metadata.distributions(name="paddlepaddle-gpu"))
PADDLE_2 = metadata.version("paddlepaddle-gpu" if CUDA_BUILD else "paddlepaddle").startswith("2.")
TRAINERS = versions.installed_trainers()
DEVICES = ["cpu"] if SHORT or PADDLE_2 else ["cpu", "npu"]  # the emulated device is written for Paddle 3

long = pytest.mark.skipif(SHORT, reason="the short form starts no second process")
