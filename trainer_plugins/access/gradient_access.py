"""Gives the user's code the gradients that it would find under the stock trainer, whenever it touches one."""

from collections.abc import Callable, Sequence
from enum import IntEnum, auto

import numpy as np
import paddle

from trainer_plugins.access.flat_watcher import FlatWatcher
from trainer_plugins.compat.paddle import clips, optimizers, scalers
from trainer_plugins.compat.paddle.optimizers import Optimizer
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.compat.trainers.fleet import Syncing
from trainer_plugins.gradients.flat_gradients import FlatGradients
from trainer_plugins.gradients.gradients import UnexpectedGradients
from trainer_plugins.hooks import backward, gradient_hooks, interception
from trainer_plugins.hooks.interception import GradientKeeper
from trainer_plugins.parallel.data_parallel import Parallel
from trainer_plugins.parallel.exchange import Edited, Exchange
from trainer_plugins.parallel.schedule import Request
from trainer_plugins.parallel.sharded_gradients import changed_too_early
from trainer_plugins.updates.lane import Lane


class _Change(IntEnum):
    ADD = auto()
    MULTIPLY = auto()
    CLEAR = auto()


class GradientAccess(GradientKeeper):
    """The first touch *settles* the gradients: they are added up, scaled and averaged, which a step may do later.

    They stay so until a backward pass, the trainer's division or the step changes them. A rank waits with such a
    change until no other wants to read what was there before.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        parallel: Parallel | None,
        lanes: Sequence[Lane],
        exchange: Exchange,
        sharded: Sequence[Edited],
        on_touch: Callable[[], None],
    ) -> None:
        self._optimizer, self._lanes, self._exchange, self._sharded = optimizer, lanes, exchange, sharded
        self._syncing = parallel.syncing if parallel else Syncing()
        self._on_touch = on_touch
        self.kept = kept = [lane for lane in lanes if parallel or lane.gradients.taken]
        self._params = [param for lane in kept for param in lane.settings.params]
        self._places = {id(p): (lane, index) for lane in kept for index, p in enumerate(lane.settings.params)}
        self.touched: dict[Lane, set[int]] = {lane: set() for lane in lanes}
        self._settle_job, self._change_job = exchange.job(self._settle), exchange.job(self._change)
        self._settled_as: bool | None = None  # whether they were local then
        self._is_pending = False  # whether a backward pass has run since the last step
        self._pass: backward.Pass | None = None
        self._divided: set[int] = set()
        self._to_clear: dict[int, bool] = {}
        self._hooks = gradient_hooks.before_accumulation(self._params, self._arrive)
        for param in self._params:
            interception.keep_gradient(param, self)
        others = [lane.gradients for lane in lanes if lane not in kept]
        self._watchers = [FlatWatcher(gradients) for gradients in others if isinstance(gradients, FlatGradients)]
        self._has_shown_local = False  # whether other code may hold a gradient that has yet to be averaged

    def show(self, param: Tensor, framework_caller: object | None) -> None:
        if framework_caller is not None and self._is_part_of_the_step(framework_caller):
            return
        if backward.current():  # an operator adds to the gradient by itself, as the fused linear one does
            return self.before_accumulation(param)
        lane, index = self._places[id(param)]
        if self._syncing.is_local and lane.traits.level >= 2 and clips.is_in_place_norm_clip(framework_caller):
            raise changed_too_early(param.name)
        with paddle.no_grad():
            self._on_touch()
            self._touch(param)
            lane.gradients.show(index)
        self._has_shown_local |= self._syncing.is_local

    def clear(self, param: Tensor, *, set_to_zero: bool) -> None:
        """Until a gradient is wanted it is only noted: to clear them all needs none of them settled."""
        self._to_clear[id(param)] = set_to_zero and self._to_clear.get(id(param), True)
        if len(self._to_clear) == len(self._params) and len(set(self._to_clear.values())) == 1:
            self.clear_all(self.kept, set_to_zero=set_to_zero)
        elif self._settled_as is not None or self._places[id(param)][0].gradients.is_kept():
            self._clear_noted()

    def before_accumulation(self, param: Tensor) -> None:
        if self._pass is None or not self._pass.is_running:
            self._pass = backward.current()
            with paddle.no_grad():
                self._before(_Change.ADD)
            self._syncing.begin_backward()
        self._exchange.before_gradient(*self._places[id(param)])

    def divide(self, param: Tensor, factor: float) -> None:
        """The trainer goes over all the parameters, and the first stands for them all."""
        if not self._divided or id(param) in self._divided:
            self._before(_Change.MULTIPLY)
            self._divided.clear()
            for lane in self.kept:
                lane.gradients.multiply(factor)
        self._divided.add(id(param))

    def clear_all(self, lanes: Sequence[Lane], *, set_to_zero: bool) -> None:
        self._to_clear.clear()
        self._has_shown_local = False
        if self._params:
            self._change_job.before_change(_Change.CLEAR)
        for lane in lanes:
            lane.gradients.clear(set_to_zero=set_to_zero)
            self.touched[lane].clear()

    def begin_step(self) -> None:
        self._clear_noted()
        for lane in self._lanes:
            lane.gradients.recall()
        if self._has_shown_local:
            self._expire_held()
        self._pass = None
        self._divided.clear()

    def reduced(self) -> None:
        """The step has met the other ranks, and goes on to change the gradients."""
        self._settled_as, self._is_pending, self._syncing.is_local = None, False, False

    def release(self) -> None:
        self._exchange.release()
        while self._hooks:
            self._hooks.pop().remove()
        while self._watchers:
            self._watchers.pop().release()
        while self._params:
            interception.keep_gradient(self._params.pop(), None)

    def _is_part_of_the_step(self, caller: object) -> bool:
        return scalers.is_scaler(caller) or optimizers.drives(caller, self._optimizer)

    def _arrive(self, number: int, _: Tensor | None) -> None:
        if self._exchange.count > 1 or self._pass is None or not self._pass.is_running:
            self.before_accumulation(self._params[number])

    def _touch(self, param: Tensor) -> None:
        self._settle_for(param.name)
        self._clear_noted()
        lane, index = self._places[id(param)]
        if not self._syncing.is_local:
            self.touched[lane].add(index)
        else:
            self._exchange.keep_local(lane, index)

    def _settle_for(self, name: str) -> None:
        is_local = self._syncing.is_local
        if self._settled_as == is_local:
            return
        if is_local and not self._sharded:
            self._collect(together=False)
            self._settled_as = True
        else:
            self._settle_job.touch(f"the gradient of {name}", is_local)

    def _settle(self, _: Request, is_local: bool) -> None:
        present = self._collect(together=True)
        if not is_local:
            if self._has_shown_local:
                self._expire_held()
            self._exchange.reduce(present, whole=True)
        self._settled_as = is_local

    def _collect(self, *, together: bool) -> list[np.ndarray]:
        self._exchange.finish()
        for lane in self._lanes:
            lane.gradients.recall()
            lane.gradients.flush()
        if together:
            self._exchange.meet(self._sharded)
        try:
            present = [lane.gradients.collect() for lane in self._lanes]
        except UnexpectedGradients as surprise:
            name, form = next(iter(surprise.forms.items()))
            raise RuntimeError(
                f"The gradient of {name} is {form}, which the step has yet to lay its buffers out for. Touch gradients "
                "only from the second step on."
            ) from None
        for lane in self._lanes:
            lane.gradients.apply_scale()
        if together:
            present = self._exchange.anywhere(present)
            for lane, active in zip(self._lanes, present, strict=True):
                if lane.traits.level >= 2:
                    lane.gradients.include(active)
        return present

    def _clear_noted(self) -> None:
        while self._to_clear:
            identity, set_to_zero = self._to_clear.popitem()
            lane, index = self._places[identity]
            self._settle_for(lane.settings.params[index].name)
            if self._syncing.is_local:
                self._exchange.keep_local(lane, index)
            lane.gradients.clear_one(index, set_to_zero=set_to_zero)
            if not self._syncing.is_local:
                self.touched[lane].add(index)

    def _before(self, change: _Change) -> None:
        self._clear_noted()
        self._change_job.before_change(change)

    def _change(self, request: Request, change: _Change) -> None:
        self._exchange.finish()
        was_settled, self._settled_as = self._settled_as is not None, None
        if change is _Change.CLEAR:
            if request.askers < self._exchange.count and self._is_pending and not self._syncing.is_local:
                raise RuntimeError(
                    "The gradients were cleared on some ranks only, after the backward pass that averages them. Clear "
                    "them on every rank."
                )
            self._is_pending = False
            return self._exchange.cleared()
        for lane in self._lanes:
            lane.gradients.recall()
        if was_settled and self._sharded:
            self._exchange.meet(self._sharded)
        if change is _Change.ADD:
            self._is_pending = True
            for lane in self._lanes:
                lane.gradients.apply_scale()
                self.touched[lane].clear()
            self._expire_held()
            self._exchange.before_adding()

    def _expire_held(self) -> None:
        """See Note [A gradient in other hands]."""
        self._has_shown_local = False
        for lane in self.kept if self._exchange.count > 1 else ():
            lane.gradients.expire_held()
