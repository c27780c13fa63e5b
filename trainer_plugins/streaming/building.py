"""`on_host`: builds or loads a model that never lies whole on the device."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from paddle.nn import Layer

from trainer_plugins.checkpoint import loaders
from trainer_plugins.compat import versions
from trainer_plugins.compat.paddle import callers, devices, layers, optimizers, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.groups.group import Group
from trainer_plugins.hooks import interception
from trainer_plugins.memory.link import Link
from trainer_plugins.planning.placement import DEFAULT_BUCKET_MB
from trainer_plugins.streaming import placing, rnns
from trainer_plugins.streaming.residency import Residency


@contextmanager
def on_host() -> Iterator[None]:
    """Models that are built or loaded inside keep their weights in host memory, and run a layer at a time.

    Each tensor is drawn on the device before it moves, so the weights and the random generator end up as they would
    without it. What `paddle.load` reads inside stays on the host too. Models built on the CPU stay plain.

    Example:
        with trainer_plugins.on_host():
            model = AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16")

    Raises:
        MemoryError: One tensor is too large for the device, or all of them for the host.
    """
    build, patches = None if devices.kind() == "cpu" else _Build(), Patches()

    def create_parameter(original: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
        nonlocal build
        if build is None and devices.kind() != "cpu":  # under `run`, the script chooses its device inside the block
            build = _Build()
        return build.create_parameter(original, *args, **kwargs) if build else original(*args, **kwargs)

    patches.wrap(optimizers.current_block(), "create_parameter", create_parameter)
    loaders.read_to_host(patches)
    try:
        yield
    finally:
        patches.undo()
    if build:
        build.finish()


class _Build:
    """Paddle has no event for a finished layer. So each new parameter tells which constructors are still running."""

    def __init__(self) -> None:
        versions.require_paddle_3("on_host")
        self._residency, self._link = Residency(), Link(int(DEFAULT_BUCKET_MB * 2**20))
        self._builders: dict[Layer, None] = {}
        self._outermost: Layer | None = None
        self._complete: set[Layer] = set()
        self._latest: deque[Group] = deque(maxlen=8)

    def create_parameter(self, original: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
        builders = [layer for layer in callers.owners() if isinstance(layer, Layer) and layers.is_set_up(layer)]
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
            self._latest.append(placing.add_to_host(self._residency, param, self._link))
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

    def _finish_layers(self, waiting: list[Layer], builders: list[Layer]) -> None:
        while waiting:
            if (layer := waiting.pop()) not in self._complete and layer not in builders:
                self._complete.add(layer)
                for param in filter(_streams, rnns.unflatten(layer)):
                    placing.add_to_host(self._residency, param, self._link)
                placing.buffers_to_host(layer, self._residency, self._link)
                waiting += layer.children()


def _streams(param: Tensor) -> bool:
    return param.ndim > 1 and tensors.count(param) > 0 and not interception.keeper_of(param)
