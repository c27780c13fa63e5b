"""The ceiling: the memory traffic of an fp32 Adam step, four reads and three writes, with next to no arithmetic."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

from benchmarks.shapes import Shape, count

# Threads take pieces as they become free, so that one slow core does not hold up the pass.
PIECE = 2**21


@numba.njit("void(f4[::1], f4[::1], f4[::1], f4[::1])", nogil=True)
def touch(gradients: np.ndarray, weights: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
    for i in range(len(gradients)):
        gradient = gradients[i]
        weights[i] += gradient
        first[i] += gradient
        second[i] += gradient


class MemoryPass:
    def __init__(self, shapes: list[Shape]) -> None:
        if not re.search(r"fadd <.*\d+ x float>", touch.inspect_llvm(touch.signatures[0])):
            raise RuntimeError("numba did not vectorise the loop, so it would be no ceiling.")
        size = count(shapes)
        arrays = [np.ones(size, np.float32) for _ in range(4)]
        self.pieces = [[array[start : start + PIECE] for array in arrays] for start in range(0, size, PIECE)]
        # One thread on each core. Left alone, Linux can keep threads that wake together on the same one.
        cores = list(os.sched_getaffinity(0))
        self.pool = ThreadPoolExecutor(len(cores), initializer=lambda: os.sched_setaffinity(0, [cores.pop()]))

    def refill(self) -> None:
        for gradients, *_ in self.pieces:
            gradients.fill(1.0)

    def step(self) -> None:
        list(self.pool.map(lambda piece: touch(*piece), self.pieces))
