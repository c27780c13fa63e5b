"""A lane's weights on the host, where the update reads and writes them in place."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np

from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.groups import host_copy
from trainer_plugins.groups.group import Group, State
from trainer_plugins.groups.host_copy import HostCopy
from trainer_plugins.groups.registry import Groups
from trainer_plugins.memory.columns import Separate
from trainer_plugins.planning.layout import Layout
from trainer_plugins.weights.weights import Weights


class StreamedWeights(Weights):
    def __init__(self, params: Sequence[Tensor], groups: Groups, layout: Layout, directory: str | None) -> None:
        self.params, self._groups, self._layout = params, groups, layout
        self.copies = [copy for copy in map(groups.host_copy, params) if copy]
        assert len(self.copies) == len(params)
        self._forms = list(map(tensors.form, params))
        if directory:
            host_copy.move_to_disk(self.copies, directory)
        self._homes = [copy.home for copy in self.copies]
        self._column = Separate(self._homes, tensors.dtype_name(params[0].dtype), on_host=True)
        self._brought: list[Group] = []  # for `whole`. The next block is often in the same group
        self.edited()

    @property
    def column(self) -> Separate:
        return self._column

    def check(self) -> None:
        for index, copy in enumerate(self.copies):
            if copy.update:
                copy.await_update()
            if copy.unawaited_home is not self._homes[index]:
                tensors.check_form(self.params[index], self._forms[index])
                with copy.around_edit():
                    self._homes[index] = copy.home

    def edited(self) -> set[int]:
        """Those that other code has changed since the last call."""
        found = {index for index, copy in enumerate(self.copies) if copy.was_edited}
        for copy in self.copies:
            copy.was_edited = False
        return found

    def expect_update(self, active: np.ndarray) -> dict[int, Future[None]]:
        """A block's parameters share the future of its last, since they are updated in order."""
        futures: dict[int, Future[None]] = {}
        is_active = active.tolist()
        for block in self._layout.blocks:
            if indices := [index for index in block.params if is_active[index]]:
                future = futures[indices[-1]] = Future()
                copies = [self.copies[index] for index in indices]
                for copy in copies:
                    copy.update = future
                if copies[0].is_on_disk:
                    future.add_done_callback(partial(_forget_pages, copies))
        return futures

    @contextmanager
    def whole(self, block: int) -> Iterator[None]:
        copies = [self.copies[index] for index in self._layout.blocks[block].params]
        needed = self._groups.of(copy.tensor for copy in copies)
        with ExitStack() as stack:
            for group in needed:
                stack.enter_context(group.being_updated())
            self._bring(needed)
            try:
                yield
            finally:
                for copy in copies:
                    copy.store()

    def release(self) -> None:
        for copy in self.copies:
            copy.row_sink = None

    def _bring(self, needed: list[Group]) -> None:
        self._brought = [group for group in self._brought if group.is_present]
        for group in self._brought:
            if not group.holders and group.state is State.RESIDENT and not group.is_viewed():
                group.evict()
        for group in [group for group in needed if not group.is_present]:
            group.prefetch()
            group.wait()
            self._brought.append(group)


def _forget_pages(copies: list[HostCopy], _: object) -> None:
    for copy in copies:
        copy.forget_pages()
