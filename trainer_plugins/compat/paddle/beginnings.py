"""What building a model uses up: random numbers and names."""

import random
from collections.abc import Callable

import numpy as np
import paddle
from paddle.base import unique_name
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker


def bookmark() -> Callable[[], None]:
    """The result puts them back as they are now, so that a second try equals the first."""
    generators = {place: paddle.get_rng_state(place) for place in ("cpu", paddle.get_device())}
    pythons, numpys, fleets = random.getstate(), np.random.get_state(), get_rng_state_tracker().get_states_tracker()
    counts, taken = unique_name.generator.ids, unique_name.dygraph_parameter_name_checker._name_set
    counts_before, taken_before = dict(counts), set(taken)

    def rewind() -> None:
        for place, state in generators.items():
            paddle.set_rng_state(state, place)
        random.setstate(pythons)
        np.random.set_state(numpys)
        get_rng_state_tracker().set_states_tracker(dict(fleets))
        counts.clear()
        counts.update(counts_before)
        taken.intersection_update(taken_before)

    return rewind
