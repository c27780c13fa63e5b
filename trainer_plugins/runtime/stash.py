"""What one forward pass has saved for its backward pass, on its way to the host and back.

Note [Sending saved tensors]
Operators often save views of one tensor, and the model's code may still be using it. Copying each save at once would
move the same bytes several times and free nothing. So saves are collected by the allocation that they lie in, and:
1. An allocation is sent when nothing but saves refers to it. Only the range that they cover is copied.
2. Its device memory is freed once as many bytes have been sent after it, by when that copy has had time to end.
3. The backward pass reads in roughly the reverse order, so each read prefetches what was saved just before.
4. What has come back is dropped after its last read, or when the pass has gone far past it.
"""

import weakref
from collections.abc import Iterator
from functools import partial
from itertools import accumulate

import paddle

from trainer_plugins.compat.native import references
from trainer_plugins.compat.paddle import devices, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.hooks import saved_tensors
from trainer_plugins.hooks.saved_tensors import Form, Packed
from trainer_plugins.memory.arena import Arena, Pieces
from trainer_plugins.memory.in_flight import InFlight
from trainer_plugins.memory.link import Link, Pairs, Transfer

_SMALLEST_BYTES = 4096
_OUT_OF_ORDER = 32  # how many saves later than its place the backward pass may still come for one


def is_worth_sending(value: object) -> bool:
    if not isinstance(value, Tensor) or value.persistable or not value.is_dense() or not tensors.has_memory(value):
        return False
    return tensors.size(value) >= _SMALLEST_BYTES and not tensors.on_host(value)


class _Allocation:
    """Device memory of which one or more saved tensors are views."""

    def __init__(self, dtype: object, position: int) -> None:
        self.dtype, self.position = dtype, position  # of its first save
        self.views: list[Tensor] = []  # until it has left the device
        # Only the saved tensors themselves count changes in place. Once nothing else refers to them, none can follow.
        self.watched: dict[int, Tensor] = {}  # by their address
        self.versions: dict[int, int] = {}  # theirs, when they left
        self.start = self.stop = self.unread = self.size = 0
        self.on_host: Pieces = []
        self.returned: tuple[Tensor, Transfer] | None = None

    def is_unused(self) -> bool:
        """Whether nothing but saved tensors refers to it."""
        owners = references.owners_of_memory(self.views[0]) - len(self.views)
        if owners > len(self.watched):
            return False
        holding = [tensor for tensor in self.watched.values() if tensors.has_memory(tensor)]
        return owners == len(holding) and all(references.owners_of_tensor(tensor) == 1 for tensor in holding)

    def version(self, address: int) -> int:
        return saved_tensors.version_of(self.watched[address]) if address in self.watched else self.versions[address]


class Saved(Packed):
    def __init__(self, stash: "Stash", allocation: _Allocation, tensor: Tensor, form: Form, position: int) -> None:
        self._stash, self.allocation, self.form, self.position = stash, allocation, form, position
        self.view, self.stop_gradient = len(allocation.views) - 1, tensor.stop_gradient
        self.checked: tuple[int, int] | None = None  # the tensor's address and version

    def read(self) -> Tensor:
        if self.checked:
            address, version = self.checked
            saved_tensors.check_unchanged(self.form.shape, version, self.allocation.version(address))
        return self._stash.read(self)


class Stash:
    def __init__(self, link: Link, arena: Arena, *, sends: bool = True, can_give_way: bool = False) -> None:
        """Unless it `sends`, what is saved stays on the device until it has to give way."""
        self._link, self._arena, self.sends, self._can_give_way = link, arena, sends, can_give_way
        self._being_read: _Allocation | None = None
        self._order: list[weakref.ref[_Allocation]] = []  # of each save
        self._staying: weakref.WeakValueDictionary[tuple[int, object], _Allocation] = weakref.WeakValueDictionary()
        self._leaving = InFlight()
        self._returned: dict[_Allocation, None] = {}
        self._largest = self.sent_bytes = 0

    def save(self, tensor: Tensor, *, is_checked: bool = False) -> Saved:
        form = saved_tensors.form_of(tensor)
        key = _key_of(tensor)
        if (allocation := self._staying.get(key)) is None:
            allocation = self._staying[key] = _Allocation(tensor.dtype, len(self._order))
            allocation.start = form.start
        allocation.views.append(tensors.alias(tensor))
        allocation.start, allocation.stop = min(allocation.start, form.start), max(allocation.stop, form.stop)
        allocation.unread += 1
        self._order.append(weakref.ref(allocation))
        saved = Saved(self, allocation, tensor, form, len(self._order) - 1)
        if is_checked:
            saved.checked = references.native(tensor), saved_tensors.version_of(tensor)
            allocation.watched[saved.checked[0]] = tensor.detach()
        return saved

    def watches(self, tensor: Tensor) -> bool:
        """Whether it is one of the owners of this very tensor."""
        allocation = self._staying.get(_key_of(tensor)) if tensors.has_memory(tensor) else None
        return allocation is not None and references.native(tensor) in allocation.watched

    def send_unused(self) -> None:
        for key, allocation in list(self._staying.items()) if self.sends else ():
            if allocation.is_unused():
                del self._staying[key]
                with devices.stage("send activations"):
                    self._send(allocation)

    def give_way(self) -> Iterator[None]:
        """The oldest go first, since the backward pass needs them last."""
        for key, allocation in list(self._staying.items()):
            if allocation is not self._being_read and allocation.is_unused():
                del self._staying[key]
                self._send(allocation)
                self._leaving.finish()
                yield

    def read(self, saved: Saved) -> Tensor:
        self.end_forward()
        self._being_read = allocation = saved.allocation
        with devices.stage("fetch activations"):
            self._fetch(allocation)
            self._fetch_before(saved.position)
        self._being_read = None
        if allocation.returned:
            allocation.returned[1].precede_compute()
            tensor = saved_tensors.in_form(allocation.returned[0], saved.form)
        else:
            tensor = tensors.alias(allocation.views[saved.view])
        allocation.unread -= 1
        late = saved.position + _OUT_OF_ORDER
        self._drop([other for other in self._returned if other.unread <= 0 or other.position > late])
        tensor.stop_gradient = saved.stop_gradient
        return tensor

    def end_forward(self) -> None:
        if not self._can_give_way:
            self._staying.clear()
        self._leaving.finish()

    def close(self) -> None:
        """Another pass begins. What is read later still comes."""
        self.end_forward()
        self._drop(list(self._returned))

    def _send(self, allocation: _Allocation) -> None:
        source = saved_tensors.run_of(allocation.views, allocation.start, allocation.stop)
        allocation.versions = {address: allocation.version(address) for address in allocation.watched}
        allocation.size, allocation.views, allocation.watched = tensors.size(source), [], {}
        allocation.on_host = self._arena.take(allocation.size)
        transfer = self._link.download(_paired(allocation.on_host, source), self._link.mark())
        self._largest, self.sent_bytes = max(self._largest, allocation.size), self.sent_bytes + allocation.size
        self._leaving.add(allocation.size, partial(_let_go, transfer, allocation.on_host))

    def _fetch(self, allocation: _Allocation) -> None:
        if allocation.on_host and not allocation.returned:
            buffer = paddle.empty([allocation.stop], allocation.dtype)
            target = tensors.view(buffer, allocation.start, allocation.stop - allocation.start)
            pairs = [pair[::-1] for pair in _paired(allocation.on_host, target)]
            allocation.returned = buffer, self._link.upload(pairs, self._link.mark())
            self._returned[allocation] = None

    def _fetch_before(self, position: int) -> None:
        room = self._largest
        while room > 0 and (position := position - 1) >= 0:
            if (allocation := self._order[position]()) and allocation.on_host and allocation.unread > 0:
                self._fetch(allocation)
                room -= allocation.size

    def _drop(self, allocations: list[_Allocation]) -> None:
        for allocation in allocations:
            assert allocation.returned
            allocation.returned[1].precede_compute()
            allocation.returned = None
            del self._returned[allocation]


def _paired(pieces: Pieces, values: Tensor) -> Pairs:
    """Each piece of host memory with its part of the flat `values`."""
    if len(pieces) == 1:
        return [(pieces[0][0], values)]
    lengths = [len(piece) // values.element_size() for piece, _ in pieces]
    parts = map(partial(tensors.view, values), accumulate(lengths, initial=0), lengths)
    return [(piece, part) for (piece, _), part in zip(pieces, parts, strict=True)]


def _key_of(tensor: Tensor) -> tuple[int, object]:
    return tensor.data_ptr() - tensor.offset, tensor.dtype


def _let_go(transfer: Transfer, on_host: object) -> None:
    """The host's side is held until now, so that nothing else is copied there first."""
    transfer.precede_compute()
