"""A lane's weights on the host, where the update reads and writes them in place."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np

from trainer_plugins.compat import tensors
from trainer_plugins.memory import scratch
from trainer_plugins.memory.columns import Separate
from trainer_plugins.planning.layout import Layout
from trainer_plugins.weights.hosted import Hosted
from trainer_plugins.weights.weights import Weights, check_form


class HostedWeights(Weights):
    def __init__(self, hosted: Sequence[Hosted], layout: Layout, directory: str | None) -> None:
        self.hosted, self._layout = hosted, layout
        self.params = [one.params[0] for one in hosted]
        self._forms, dtype = list(map(tensors.form, self.params)), tensors.dtype_name(self.params[0].dtype)
        if directory and (moving := [one for one in hosted if not one.is_on_disk]):
            homes = scratch.buffers(directory, [tensors.count(one.home) for one in moving], dtype)
            for one, home in zip(moving, homes, strict=True):
                one.move_to_file(home)
        self._homes = [one.home for one in hosted]
        self._column = Separate(self._homes, dtype, on_host=True)
        self.edited()

    @property
    def column(self) -> Separate:
        return self._column

    def check(self) -> None:
        for index, one in enumerate(self.hosted):
            if one.home is not self._homes[index]:
                check_form(self.params[index], self._forms[index])
                with one.around_edit():
                    self._homes[index] = one.home

    def edited(self) -> set[int]:
        """Those that other code has changed since the last call."""
        found = {index for index, one in enumerate(self.hosted) if one.was_edited}
        for one in self.hosted:
            one.was_edited = False
        return found

    def expect_update(self, active: np.ndarray) -> dict[int, Future[None]]:
        futures: dict[int, Future[None]] = {int(index): Future() for index in np.flatnonzero(active)}
        for index, future in futures.items():
            self.hosted[index].update = future
            future.add_done_callback(partial(_forget_pages, self.hosted[index]))
        return futures

    @contextmanager
    def whole(self, block: int) -> Iterator[None]:
        with ExitStack() as stack:
            for index in self._layout.blocks[block].params:
                stack.enter_context(self.hosted[index].whole())
            yield

    def release(self) -> None:
        for one in self.hosted:
            one.row_sink = None


def _forget_pages(hosted: Hosted, _: object) -> None:
    hosted.forget_pages()
