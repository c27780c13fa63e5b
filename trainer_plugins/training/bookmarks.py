"""What a checkpoint needs, beside the stock files, for the resumed run to be the uninterrupted one.

The stock trainer restores the random generators only after it has shuffled the epoch and skipped the batches that are
done. So it shuffles any epoch like the first, and where there is nothing to skip it restores nothing.
"""

import pickle
import random
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainer_plugins.compat.paddle import collectives
from trainer_plugins.compat.paddle.generators import Generators

FILE = "bookmark.pth"


class Bookmark(NamedTuple):
    generators: tuple[Any, ...]  # one rank's, as the epoch began that the run goes on with
    is_between_epochs: bool
    finished_of: int | None  # `max_steps`, if training had ended, early or not. With another number it goes on

    def restore_generators(self) -> None:
        python, numpy, paddles = self.generators
        random.setstate(python)
        np.random.set_state(numpy)
        if len(paddles) == len(Generators().states()):  # otherwise it resumes on another kind of device
            Generators().set(paddles)


def generators_now() -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(), Generators().states()


def write(checkpoint: Path, own: Bookmark, *, is_writer: bool) -> None:
    """All ranks call it."""
    every = collectives.of_all_ranks(tuple(own))
    if is_writer and checkpoint.is_dir():
        unfinished = checkpoint / f".bookmark-{collectives.world().rank}"
        unfinished.write_bytes(pickle.dumps(every))
        unfinished.replace(checkpoint / FILE)


def read(checkpoint: Path) -> Bookmark | None:
    """This rank's, if the checkpoint has them. All ranks call it, and one that has the file is enough."""
    own = pickle.loads((checkpoint / FILE).read_bytes()) if (checkpoint / FILE).is_file() else None
    every = next(filter(None, collectives.of_all_ranks(own)), None)
    return Bookmark(*every[collectives.world().rank % len(every)]) if every else None
