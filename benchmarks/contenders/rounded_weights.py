"""Our rounding of a frozen weight, into new host memory."""

import numpy as np

from benchmarks.shapes import Shape, count
from trainer_plugins.foundation import dtypes
from trainer_plugins.memory import rounded
from trainer_plugins.memory.link import Link


class Rounding:
    def __init__(self, shapes: list[Shape], bits: int) -> None:
        self.values = np.random.default_rng(0).normal(0, 0.02, count(shapes)).astype(dtypes.numeric("bfloat16"))
        self.form, self.link = rounded.Form(bits), Link(32 << 20)

    def refill(self) -> None:
        pass

    def step(self) -> None:
        rounded.allocate(len(self.values), "bfloat16", self.form, self.link).fill(self.values, self.link)
