"""Stores hold the large slots of the state, such as moments and master weights, for this rank's shares."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol

from trainer_plugins.memory.columns import Blocks, Column
from trainer_plugins.memory.link import Link
from trainer_plugins.planning.layout import Bucket, Layout
from trainer_plugins.planning.specs import SlotSpec


class Store(Protocol):
    columns: dict[str, Blocks]
    resident: bool  # whether `columns` serve a step directly, with no `open` and `close`

    @contextmanager
    def visiting(self, buckets: Sequence[Bucket]) -> Iterator[None]:
        """A step opens and closes `buckets` inside this, in their order."""
        yield

    def open(self, bucket: Bucket) -> Mapping[str, Column]:
        return self.columns

    def close(self, bucket: Bucket) -> None:
        """The bucket's new state is complete in the columns that `open` gave."""
        return


class MemoryStore(Store):
    """State in the memory of the host or of the device."""

    resident = True

    def __init__(self, layout: Layout, slots: Sequence[SlotSpec], link: Link, *, on_host: bool) -> None:
        lengths = layout.lengths(whole=False)
        self.columns = {
            slot.name: Blocks(
                [link.zeros(n * slot.width, slot.dtype, on_host=on_host) for n in lengths], width=slot.width
            )
            for slot in slots
        }
