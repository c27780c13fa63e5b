"""A page as the source of a group: weights that `--offload_auto` keeps on the device.

The tensors are views of the page itself, so an update or an edit needs no copy. The group stays resident between its
layer's calls. It is evicted only so that the page can give way, and its layer then fetches it like any other.
"""

from collections.abc import Sequence

import numpy as np

from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.groups.group import Loaded, Pending, Ready, Run, Source
from trainer_plugins.hooks import absence, interception
from trainer_plugins.memory.link import Link
from trainer_plugins.memory.pages import Page
from trainer_plugins.planning.layout import Span

_NOTHING_TO_COMPARE = np.empty(0, np.uint8)


class PageSource(Source):
    stays = True

    def __init__(self, page: Page, values: Sequence[Tensor], places: Sequence[Span], link: Link) -> None:
        """It takes the tensors' values, from the device or from another source."""
        self.tensors, self.size, self.edited = list(values), page.size, set[int]()
        self._page, self._link, self._forms = page, link, list(map(tensors.form, values))
        starts, stops = [place.start for place in places], [place.start + place.length for place in places]
        self._run = Run(0, starts, stops, [list(tensor.shape) for tensor in values])
        for index, tensor in enumerate(values):
            is_elsewhere = absence.is_absent(tensor)
            own = interception.read(tensor, 0, tensors.count(tensor)) if is_elsewhere else tensors.contiguous(tensor)
            link.copy(self._home(index), own)

    def load(self, *, for_pass: bool) -> Pending[Loaded]:
        return Ready([(self._page.get(), self._run)])

    def store(self, index: int) -> None:
        """A tensor that has been given other memory gets its part of the page again."""
        tensor, home = self.tensors[index], self._home(index)
        tensors.check_form(tensor, self._forms[index])
        if Tensor.data_ptr(tensor) != home.data_ptr() or not Tensor.is_contiguous(tensor):
            self._link.copy(home, tensors.contiguous(tensor))
            tensors.replace_memory(tensor, home)
        self.edited.add(index)

    def refresh(self) -> None:
        """The step has written to the tensors' own memory."""
        return

    def read(self, index: int, start: int, length: int) -> Tensor:
        return self._link.host_copy(tensors.view(self._home(index), start, length))

    def unchanged_bytes(self, index: int) -> np.ndarray:
        return _NOTHING_TO_COMPARE

    present_bytes = unchanged_bytes

    def after_eviction(self) -> None:
        self._page.leave()

    def fits_its_page(self) -> bool:
        """Not while other code has cast a tensor, or moved it to the host."""
        return list(map(tensors.form, self.tensors)) == self._forms and not any(map(tensors.on_host, self.tensors))

    def release(self) -> None:
        """The tensors have left the group. Those that are still views of the page keep its memory."""
        self._page.forget()

    def _home(self, index: int) -> Tensor:
        start = self._run.starts[index]
        return tensors.view(self._page.get(), start, self._run.stops[index] - start)
