"""Stores hold the large slots of the state, such as moments and master weights, for this rank's shares."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from trainer_plugins.memory import host_memory
from trainer_plugins.memory.columns import Blocks, Column
from trainer_plugins.memory.host_memory import Copied
from trainer_plugins.memory.link import Link
from trainer_plugins.memory.pages import PagedBlocks, Pager
from trainer_plugins.memory.pressure import Cost
from trainer_plugins.memory.values import PlainValues, Values
from trainer_plugins.planning.layout import Bucket, Layout
from trainer_plugins.planning.specs import SlotSpec


class Store(Protocol):
    columns: dict[str, Blocks]
    resident: bool  # whether what `open` gives for any bucket serves for all

    def before_update(self, active: np.ndarray) -> None:
        """The parameters of the mask are about to be updated."""
        return

    @contextmanager
    def visiting(self, buckets: Sequence[Bucket]) -> Iterator[None]:
        """A step opens and closes `buckets` inside this, in their order."""
        yield

    def open(self, bucket: Bucket) -> Mapping[str, Column]:
        return self.columns

    def close(self, bucket: Bucket) -> None:
        """The bucket's new state is complete in the columns that `open` gave."""
        return

    def is_coded(self, name: str) -> bool:
        """Whether a column holds something else than the slot's own values."""
        return False

    def values(self, name: str, link: Link) -> Values:
        return PlainValues(self.columns[name], link)


class MemoryStore(Store):
    """State in the memory of the host or of the device."""

    resident = True

    def __init__(
        self, layout: Layout, slots: Sequence[SlotSpec], link: Link, copied: Copied | None, pager: Pager | None = None
    ) -> None:
        """State on the host says how often it is `copied`. With a `pager`, state on the device can give way."""
        self.columns = {}
        for slot in slots:
            lengths = [length * slot.width for length in layout.lengths(whole=False)]
            if copied is None and pager:
                self.columns[slot.name] = PagedBlocks(pager, lengths, slot.dtype, Cost.STATE, width=slot.width)
                continue
            if copied is None:
                buffers = [link.zeros(length, slot.dtype) for length in lengths]
            else:
                buffers = host_memory.zeros(lengths, slot.dtype, copied)
            self.columns[slot.name] = Blocks(buffers, width=slot.width)
