"""A column of which each rank stores its shares, as the user's code reads and edits it."""

from collections.abc import Sequence

import paddle

from trainer_plugins import mapped
from trainer_plugins.compat import devices, tensors
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.memory.columns import Blocks
from trainer_plugins.memory.link import Link
from trainer_plugins.parallel.fingerprints import check_alike, fingerprint
from trainer_plugins.parallel.schedule import Request, Schedule
from trainer_plugins.planning.layout import Layout


class ShardedValues:
    """An edit stays with its rank, whole and in host memory, until all ranks `commit`.

    Written to the shares at once, it would reach a slower rank before that rank has made the same edit.
    """

    def __init__(self, shares: Blocks, layout: Layout, names: Sequence[str], link: Link, schedule: Schedule) -> None:
        """`names` say, for each parameter, what an error calls its values."""
        self._shares, self._layout, self._names, self._link, self._schedule = shares, layout, names, link, schedule
        self.edits: dict[int, Tensor] = {}  # by parameter
        self._read_job = schedule.add(self._serve_read)
        self._answer: Tensor | None = None

    def read(self, param: int, start: int, length: int) -> Tensor:
        """Values of a parameter as this rank sees them, in host memory."""
        if param in self.edits:
            return tensors.view(self.edits[param], start, length)
        self._schedule.touch(self._read_job(param, start, length), self._names[param])
        answer, self._answer = self._answer, None
        return answer

    def read_whole(self, param: int) -> Tensor:
        return self.read(param, 0, self._length(param))

    def store(self, param: int, values: Tensor) -> None:
        """Writes this rank's shares of a parameter's whole `values`."""
        width = self._shares.width
        for span in self._layout.segments[param]:
            self._link.copy(self._shares.view(span), tensors.view(values, span.offset * width, span.length * width))

    def has_edits(self) -> bool:
        return bool(self.edits)

    def commit(self) -> None:
        """Stores the edits. All ranks call it."""
        edits, self.edits = self.edits, {}
        everyone = self._schedule.values({param: fingerprint(edit) for param, edit in edits.items()})
        for param in sorted(set().union(*everyone)):
            found = [edited[param] for edited in everyone if param in edited]
            if len(found) < len(everyone):  # the edit may have been undone again
                found.append(fingerprint(self._gather(param, 0, self._length(param), wanted=True)))
            check_alike(found, self._names[param])
        while edits:
            self.store(*edits.popitem())
            mapped.forget_pages()

    def _length(self, param: int) -> int:
        return self._layout.places[param].length * self._shares.width

    def _serve_read(self, request: Request, param: int, start: int, length: int) -> None:
        values = self._gather(param, start, length, wanted=request.own)
        if request.own:
            self._answer = values

    def _gather(self, param: int, start: int, length: int, *, wanted: bool) -> Tensor | None:
        """Each part comes from its owner. The device holds one at a time."""
        ranks, width, dtype = self._schedule.ranks, self._shares.width, self._shares.dtype
        first, last = start // width, -(-(start + length) // width)
        whole = devices.host_zeros((last - first) * width, dtype) if wanted else None
        for owner, span in self._layout.owners(param, first, last):
            part = paddle.empty([span.length * width], dtype)
            if owner == ranks.rank:
                self._link.copy(part, self._shares.view(span))
            ranks.broadcast(part, owner)
            if whole is not None:
                self._link.copy(tensors.view(whole, (span.offset - first) * width, span.length * width), part)
            mapped.forget_pages()
        return None if whole is None else tensors.view(whole, start - first * width, length)
