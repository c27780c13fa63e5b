"""Moves a model's weights and large buffers to the host, from where its layers fetch them, and back."""

import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager

from paddle.nn import Layer

from trainer_plugins.compat import (
    buffers,
    callers,
    devices,
    interception,
    layers,
    loaders,
    optimizers,
    tensors,
    versions,
)
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.log import size_text
from trainer_plugins.memory.link import Link
from trainer_plugins.passes import lookups
from trainer_plugins.passes.residency import Residency
from trainer_plugins.patches import Patches
from trainer_plugins.planning.placement import DEFAULT_BUCKET_MB
from trainer_plugins.weights.hosted import Hosted

_LARGE_BUFFER_BYTES = 16 << 10


@contextmanager
def on_host() -> Iterator[None]:
    """Models that are built or loaded inside keep their weights in host memory, and run a layer at a time.

    Each tensor is drawn on the device before it moves, so the weights and the random generator end up as they would
    without it. What `paddle.load` reads inside stays on the host too. On the CPU it does nothing.

    Example:
        with trainer_plugins.on_host():
            model = AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16")

    Raises:
        MemoryError: One tensor is too large for the device, or all of them for the host.
    """
    if devices.kind() == "cpu":
        yield
        return
    versions.require_paddle_3("on_host")
    build, patches = _Build(), Patches()
    patches.wrap(optimizers.current_block(), "create_parameter", build.create_parameter)
    loaders.read_to_host(patches)
    try:
        yield
    finally:
        patches.undo()
    build.finish()


class _Build:
    def __init__(self) -> None:
        self._residency, self._link = Residency(), Link(int(DEFAULT_BUCKET_MB * 2**20))
        self._builders: dict[Layer, None] = {}
        self._outermost: Layer | None = None
        self._complete: set[Layer] = set()
        self._latest: deque[Hosted] = deque(maxlen=8)

    def create_parameter(self, original: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
        builders = [layer for layer in callers.owners() if isinstance(layer, Layer) and layers.is_set_up(layer)]
        if self._outermost is not None and self._outermost not in builders and list(self._outermost.children()):
            self._residency.include(self._outermost)  # a model is complete, and may now be wrapped
        self._outermost = builders[-1] if builders else None
        self._builders.update(dict.fromkeys(builders))
        self._residency.sweep()
        for one in [one for one in self._latest if _is_replaced(one)]:
            self._latest.remove(one)
            self._residency.remove(one)
        waiting = [child for layer in builders for child in layer.children()]
        while waiting:
            if (layer := waiting.pop()) not in self._complete and layer not in builders:
                self._complete.add(layer)
                _host_buffers(layer, self._residency, self._link)
                waiting += layer.children()
        try:
            param = original(*args, **kwargs)
        except MemoryError as error:
            name = type(builders[0]).__name__ if builders else "A layer"
            size = layers.declared_size(kwargs["shape"], kwargs["dtype"])
            raise too_large(name, size) from error
        if param.ndim > 1 and tensors.count(param) and not interception.keeper_of(param):
            self._latest.append(Hosted(param, self._link))
            self._residency.add(self._latest[-1])
            for layer in builders[:1]:
                self._residency.watch(layer)
        return param

    def finish(self) -> None:
        self._residency.include(*self._builders)
        _complete(self._residency, self._link, self._residency.roots)


def too_large(layer: str, size: int) -> MemoryError:
    return MemoryError(
        f"{layer} alone needs {size_text(size)} on the device, which has {size_text(devices.capacity())} in all. Use "
        "half precision, split the layer, or take a larger card."
    )


def residency_of(model: Layer) -> Residency | None:
    """If parts of the model have come from several `on_host`, the first takes over the others'."""
    keepers = dict.fromkeys(map(interception.keeper_of, [*model.parameters(), *buffers.of(model)]))
    found = [keeper for keeper in keepers if isinstance(keeper, Residency)]
    for other in found[1:]:
        found[0].absorb(other)
    return found[0] if found else None


def hosted(residency: Residency, tensor: Tensor) -> Hosted | None:
    found = residency.find(tensor)
    return found if isinstance(found, Hosted) else None


def all_hosted(model: Layer) -> list[Hosted]:
    """Its weights and buffers that live on the host."""
    residency = residency_of(model)
    found = (hosted(residency, tensor) for tensor in (*model.parameters(), *buffers.of(model))) if residency else ()
    return [one for one in found if one]


def stream(model: Layer, link: Link) -> None:
    """For a model that no optimizer updates."""
    to_host(model, [param for param in model.parameters() if param.ndim > 1], link)


def to_host(model: Layer, params: Iterable[Tensor], link: Link) -> Residency:
    """Moves these of the model's parameters, unless they are there already, and its large buffers."""
    versions.require_paddle_3("--offload_parameters")
    residency = residency_of(model) or Residency()
    residency.settle()
    try:
        for param in params:
            if not residency.find(param):
                residency.add(Hosted(param, link))
    finally:
        residency.include(model)
    _complete(residency, link, [model])
    return residency


def to_device(model: Layer, staying: Collection[int] = (), *, with_buffers: bool = True) -> None:
    """Moves what the model has on the host, except for the parameters whose `id` is `staying`."""
    if not (residency := residency_of(model)):
        return
    residency.settle()
    wanted = [
        tensor for tensor in (*model.parameters(), *buffers.of(model) * with_buffers) if id(tensor) not in staying
    ]
    moving = [one for tensor in wanted if (one := hosted(residency, tensor))]
    try:
        for one in moving:
            one.bring()
            one.cancel()  # the host's memory is about to go
            residency.remove(one)
    except MemoryError as error:
        raise MemoryError(
            f"The model was made under on_host(), and its {size_text(sum(one.size for one in moving))} do not fit on "
            "the device. Add --offload_parameters, which leaves them on the host."
        ) from error
    finally:
        residency.include(model) if residency.everything else residency.release()


def _complete(residency: Residency, link: Link, models: Iterable[Layer]) -> None:
    residency.settle()
    for layer in (layer for model in models for layer in layers.eager_layers(model)):
        _host_buffers(layer, residency, link)
        lookups.look_up_on_host(layer, residency)
    for one in [fetched for fetched in residency.everything if isinstance(fetched, Hosted)]:
        one.link = link
        if _is_replaced(one):
            residency.remove(one)
    residency.include()


def _is_replaced(one: Hosted) -> bool:
    """Whether its layer has got another parameter, as those of LoRA do."""
    return sys.getrefcount(one.params[0]) <= 2


def _host_buffers(layer: Layer, residency: Residency, link: Link) -> None:
    for buffer in buffers.open_large(layer, _LARGE_BUFFER_BYTES):
        residency.add(Hosted(buffer, link))
        residency.watch(layer)
