"""Paddle's random generators, and dropout's draws from them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import paddle
from paddle import _C_ops
from paddle.base import core
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from trainer_plugins.compat.paddle import devices
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation.patches import Patches

States = list[Any]
_IS_TEST = 2  # its position among the options of the operator


class Generators:
    """The host's and the current device's. Reading or setting them launches nothing and waits for nothing."""

    def __init__(self) -> None:
        kind, self._all = devices.kind(), [core.default_cpu_generator()]
        if kind in ("gpu", "xpu"):
            self._all.append(
                (core.default_cuda_generator if kind == "gpu" else core.default_xpu_generator)(devices.number())
            )
        elif kind != "cpu":
            self._all.append(core.default_custom_device_generator(paddle.CustomPlace(kind, devices.number())))

    def states(self) -> States:
        return [generator.get_state() for generator in self._all]

    def set(self, states: States) -> None:
        for generator, state in zip(self._all, states, strict=True):
            generator.set_state(state)

    def slots(self) -> list[int]:
        """A generator has several states, of which one is in use. Fleet's tracker switches between them."""
        return [generator.get_state_index() for generator in self._all]

    def use(self, slots: list[int]) -> None:
        for generator, slot in zip(self._all, slots, strict=True):
            generator.set_state_index(slot)


def are_equal(first: States, second: States) -> bool:
    return all(one.__getstate__() == other.__getstate__() for one, other in zip(first, second, strict=True))


class Tracked:
    """The named states of fleet's tracker, at one moment. GPT's dropout, for one, draws from those."""

    def __init__(self) -> None:
        self._states: dict[str, States] = dict(get_rng_state_tracker().get_states_tracker())

    def have_moved(self) -> bool:
        now = get_rng_state_tracker().get_states_tracker()
        return now.keys() != self._states.keys() or not all(are_equal(now[name], self._states[name]) for name in now)

    def restore(self) -> None:
        get_rng_state_tracker().set_states_tracker(dict(self._states))


class Draw(NamedTuple):
    """One call of dropout. How far it moves the generator depends on this alone, and not on any value."""

    shape: tuple[int, ...]
    dtype: object
    options: tuple[object, ...]

    def repeat(self) -> None:
        _C_ops.dropout(paddle.empty(self.shape, self.dtype), *self.options)


def on_draw(listener: Callable[[Draw], None], patches: Patches) -> None:
    """Until `patches` are undone. No instance offers a way in: `F.dropout` is a function."""

    def dropout(original: Callable[..., Any], x: Tensor, *options: object) -> Any:
        result = original(x, *options)
        if not options[_IS_TEST]:
            listener(Draw(tuple(x.shape), (result if isinstance(result, Tensor) else x).dtype, options))
        return result

    patches.wrap(_C_ops, "dropout", dropout)
