"""Joins the gradients of a block's parameters on the device, so that they come down in one copy.

A gradient waits here until the others of its block have come, which for a decoder layer is within the same layer's
backward pass. Some may never come, as with experts that no token chose. So when more than two blocks' worth waits, the
block with the most gives up, and its gradients go one by one.
"""

from collections.abc import Callable

from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.planning.layout import Layout, Span

Send = Callable[[list[Span], Tensor], None]  # gets the places of neighbouring parameters, and their values as laid out

_WAITING_BLOCKS = 2


class Packer:
    def __init__(self, layout: Layout, send: Send) -> None:
        self._layout, self._send = layout, send
        self._limit = _WAITING_BLOCKS * min(layout.capacity, layout.largest_block)
        self._waiting: dict[int, dict[int, Tensor]] = {}  # by block and parameter
        self._elements: dict[int, int] = {}  # that wait, by block

    def add(self, place: Span, values: Tensor) -> None:
        members = self._layout.blocks[place.block].params
        if len(members) == 1:
            return self._send([place], values)
        earlier = self._waiting.get(place.block)
        if earlier and (place.param in earlier or next(iter(earlier.values())).dtype != values.dtype):
            self._give_up(place.block)  # the next backward pass has begun, or one tensor could not hold both types
        waiting = self._waiting.setdefault(place.block, {})
        waiting[place.param] = values
        self._elements[place.block] = self._elements.get(place.block, 0) + place.length
        if len(waiting) == len(members):
            del self._waiting[place.block], self._elements[place.block]
            places = self._layout.places[members[0] : members[-1] + 1]
            self._send(places, tensors.joined([waiting.pop(one) for one in members], [one.start for one in places]))
        elif sum(self._elements.values()) > self._limit:
            self._give_up(max(self._elements, key=self._elements.__getitem__))

    def flush(self) -> None:
        while self._waiting:
            self._give_up(next(iter(self._waiting)))

    def clear(self) -> None:
        self._waiting.clear()
        self._elements.clear()

    def _give_up(self, block: int) -> None:
        self._elements.pop(block, None)
        for param, values in self._waiting.pop(block).items():
            self._send([self._layout.places[param]], values)
