"""A column of which each rank stores its shares, as the user's code reads and edits it."""

from collections.abc import Sequence

import paddle

from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.memory.link import Link
from trainer_plugins.memory.values import Values, WholeValues
from trainer_plugins.parallel.fingerprints import check_alike, fingerprint
from trainer_plugins.parallel.schedule import Request, Schedule
from trainer_plugins.planning.layout import Layout, Span


class ShardedValues(WholeValues):
    """An edit stays with its rank until all ranks `commit`.

    Written to the shares at once, it would reach a slower rank before that rank has made the same edit.
    """

    def __init__(self, shares: Values, layout: Layout, names: Sequence[str], link: Link, schedule: Schedule) -> None:
        """`names` say, for each parameter, what an error calls its values."""
        super().__init__(shares, layout, link)
        self._names, self._schedule = names, schedule
        self._read_job = schedule.add(self._serve_read)
        self._answer: Tensor | None = None

    def commit(self) -> None:
        edits, self.edits = self.edits, {}
        everyone = self._schedule.values({param: fingerprint(edit) for param, edit in edits.items()})
        for param in sorted(set().union(*everyone)):
            found = [edited[param] for edited in everyone if param in edited]
            if len(found) < len(everyone):  # the edit may have been undone again
                found.append(fingerprint(self._gather(param, 0, self._length(param), wanted=True)))
            check_alike(found, self._names[param])
        self.edits = edits
        super().commit()

    def _read_stored(self, param: int, start: int, length: int) -> Tensor:
        self._schedule.touch(self._read_job(param, start, length), self._names[param])
        answer, self._answer = self._answer, None
        return answer

    def _serve_read(self, request: Request, param: int, start: int, length: int) -> None:
        values = self._gather(param, start, length, wanted=request.own)
        if request.own:
            self._answer = values

    def _part(self, owner: int, span: Span) -> Tensor:
        """The device holds one at a time."""
        part = paddle.empty([span.length * self._values.width], self._values.dtype)
        if owner == self._schedule.ranks.rank:
            self._link.copy(part, self._values.read(span))
        self._schedule.ranks.broadcast(part, owner)
        return part
