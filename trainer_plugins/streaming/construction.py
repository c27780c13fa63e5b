"""Moves the tensors of layers to the host while their constructors run."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from paddle.nn import Layer

from trainer_plugins.compat import versions
from trainer_plugins.compat.paddle import callers, devices, layers, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation import progress
from trainer_plugins.groups.group import Group
from trainer_plugins.groups.host_copy import HostCopy
from trainer_plugins.hooks import absence, interception
from trainer_plugins.memory.filed import Filed
from trainer_plugins.memory.link import Link
from trainer_plugins.planning.placement import DEFAULT_BUCKET_MB
from trainer_plugins.streaming import placing, rnns
from trainer_plugins.streaming.residency import Residency


class Constructions:
    """Of one `on_host` block. Under `run`, the script chooses its device inside that."""

    def __init__(self) -> None:
        self._own: Construction | None = None
        self._inner: list[Construction] = []
        if self.has_device():
            self._own = Construction()

    def has_device(self) -> bool:
        return self._own is not None or devices.kind() != "cpu"

    def create_parameter(self, original: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
        if not self.has_device():
            return original(*args, **kwargs)
        current = self._inner[-1] if self._inner else self._outermost()
        return current.create_parameter(original, *args, **kwargs)

    @contextmanager
    def using(self, construction: "Construction") -> Iterator[None]:
        """What is built inside may be thrown away. If it is not, call `take_over`."""
        construction.ignore(_running_layers())
        self._inner.append(construction)
        try:
            yield
        finally:
            self._inner.pop()

    def take_over(self, finished: "Construction") -> None:
        (self._inner[-1] if self._inner else self._outermost()).absorb(finished)

    def finish(self) -> None:
        if self._own:
            self._own.finish()

    def _outermost(self) -> "Construction":
        self._own = self._own or Construction()
        return self._own


class Construction:
    """Paddle has no event for a finished layer. So each new parameter tells which constructors are still running."""

    def __init__(self, discards: Callable[[int, Tensor], bool] = lambda *_: False) -> None:
        """`discards` gets each matrix and its number: see Note [Initial values]."""
        versions.require_paddle_3("on_host")
        self._residency, self._link = Residency(), Link(int(DEFAULT_BUCKET_MB * 2**20))
        self._builders: dict[Layer, None] = {}
        self._outermost: Layer | None = None
        self._complete: set[Layer] = set()
        self._latest: deque[Group] = deque(maxlen=8)
        self._outside: set[Layer] = set()
        self._discards, self._count = discards, 0
        self._numbers: WeakKeyDictionary[HostCopy, int] = WeakKeyDictionary()

    def ignore(self, outside: list[Layer]) -> None:
        self._outside = set(outside)

    def create_parameter(self, original: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
        builders = [layer for layer in _running_layers() if layer not in self._outside]
        if self._outermost is not None and self._outermost not in builders and list(self._outermost.children()):
            self._residency.include(self._outermost)  # a model is complete, and may now be wrapped
        self._outermost = builders[-1] if builders else None
        self._builders.update(dict.fromkeys(builders))
        self._residency.access.sweep()
        placing.drop_replaced(self._residency, self._latest)
        self._latest = deque((group for group in self._latest if group in self._residency.groups), self._latest.maxlen)
        # A recurrent layer hands all its weights to one operator when it is built.
        is_recurrent = any(map(rnns.is_flattened, builders))
        if not is_recurrent:
            self._finish_layers([child for layer in builders for child in layer.children()], builders)
        try:
            param = original(*args, **kwargs)
        except MemoryError as error:
            name = type(builders[0]).__name__ if builders else "A layer"
            raise placing.too_large(name, layers.declared_size(kwargs["shape"], kwargs["dtype"])) from error
        if _streams(param) and not is_recurrent:
            self._count += 1
            progress.advance(tensors.size(param), progress.BUILDING)
            discards = self._discards(self._count, param)
            self._latest.append(placing.add_to_host(self._residency, param, self._link, discards=discards))
            if copy := self._residency.groups.host_copy(param):
                self._numbers[copy] = self._count
            for layer in builders[:1]:
                self._residency.watch(layer)
        return param

    def finish(self) -> None:
        residency = self._residency
        self._finish_layers(list(self._builders), [])
        residency.include(*self._builders)
        residency.settle()
        placing.drop_replaced(residency, residency.groups)
        residency.include()

    def keep_from_now_on(self) -> None:
        """The constructors have ended, and what is written next is the model's true weights."""
        self.finish()
        for copy in self._numbers:
            copy.discards = False

    def file(self, tensor: Tensor, values: Filed) -> bool:
        """False if it cannot take values that stay in their files."""
        groups = self._residency.groups
        if not (copy := groups.host_copy(tensor)) or (group := groups.by_tensor[id(tensor)]).is_viewed():
            return False
        group.keep_changes()
        if (tuple(copy.shape), copy.dtype) != (values.shape, values.dtype):
            return False
        copy.file(values)
        absence.set_blank(tensor, blank=False)
        if group.is_present:
            group.switch(for_pass=False)
        return True

    def discarded(self) -> set[int]:
        """The numbers of the matrices that have lost their initial values and got no others."""
        own = self._residency.groups.host_copies()
        return {self._numbers[copy] for copy in own if copy.filed and copy.filed.is_void}

    def absorb(self, finished: "Construction") -> None:
        if self._residency.groups:
            self._residency.absorb(finished._residency)
        else:  # which spares the groups that other code has borrowed
            self._residency.release()
            self._residency = finished._residency

    def _finish_layers(self, waiting: list[Layer], builders: list[Layer]) -> None:
        while waiting:
            if (layer := waiting.pop()) not in self._complete and layer not in builders:
                self._complete.add(layer)
                for param in filter(_streams, rnns.unflatten(layer)):
                    placing.add_to_host(self._residency, param, self._link)
                placing.buffers_to_host(layer, self._residency, self._link)
                waiting += layer.children()


def _running_layers() -> list[Layer]:
    return [layer for layer in callers.owners() if isinstance(layer, Layer) and layers.is_set_up(layer)]


def _streams(param: Tensor) -> bool:
    return param.ndim > 1 and tensors.count(param) > 0 and not interception.keeper_of(param)
