"""The methods of the optimizer, its wrappers, the model and the scaler that the step replaces."""

import sys
from collections.abc import Callable, Collection
from functools import partial
from typing import Protocol, TypeVar

from trainer_plugins.compat.paddle import callers, grads, optimizer_facts, optimizers, scalers, slots
from trainer_plugins.compat.paddle.optimizer_facts import OptimizerFacts
from trainer_plugins.compat.paddle.optimizers import AnyOptimizer, Optimizer
from trainer_plugins.compat.paddle.scalers import Scaler
from trainer_plugins.compat.paddle.slots import StateDict
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.gradients.gradients import Gradients
from trainer_plugins.hooks import interception
from trainer_plugins.parallel.data_parallel import Parallel
from trainer_plugins.parallel.mesh_step import mesh_step
from trainer_plugins.planning.placement import Placement
from trainer_plugins.step import saved_state, substitution
from trainer_plugins.step.blueprint import Blueprint
from trainer_plugins.step.step import Step
from trainer_plugins.training import refusals

T = TypeVar("T")
Pairs = list[tuple[Tensor, Tensor]]  # a parameter and its gradient


class Steps(Protocol):
    """What the patches need of the run."""

    optimizer: Optimizer
    outer: AnyOptimizer
    placement: Placement
    parallel: Parallel | None
    step: Step | None
    streams_state: bool

    def with_step(self, action: Callable[[Step], T]) -> T: ...

    def active_step(self) -> Step | None: ...

    def current_blueprint(self) -> Blueprint: ...

    def state_loaded(self) -> None: ...

    def forget_idle(self) -> None: ...


class OptimizerPatches:
    """Each gets the method that it replaces as `original`."""

    def __init__(self, run: Steps) -> None:
        self._run, self._optimizer = run, run.optimizer
        self._patches = Patches()
        self._groups_to_skip = 0
        self._unscaled = self._knows_scalers = False
        self._has_stock_backward = False
        self._lists_truly = False  # whether the next list of gradients is complete, and has to be followed
        self._chosen: set[int] | None = None  # the parameters that `minimize` was given, by `id`
        self._averaged: list[Tensor] = []  # the parameters that had a gradient on any rank of a mesh

    def install(self, found: OptimizerFacts) -> None:
        optimizer, wrap = self._optimizer, self._patches.wrap
        self._groups_to_skip, self._has_stock_backward = 0, found.has_stock_backward
        # A `step` that a subclass or other code has put there stays, and reaches ours through APPLY.
        if found.has_stock_step:
            wrap(optimizer, "step", lambda _: self._run.with_step(self._step))
        wrap(optimizer, optimizers.APPLY, self._apply)
        wrap(optimizer, "backward", self._backward)
        for link in found.chain:
            if hasattr(type(link), "clear_grad"):
                wrap(link, "clear_grad", self._clear_grad)
        for link in found.look_aheads:
            wrap(link, optimizers.APPLY, partial(self._look_ahead, link))
        if self._run.parallel and not self._run.parallel.wrapped:
            wrap(optimizer, optimizers.CREATE_STATE, self._create_state)
        wrap(optimizer, "clear_gradients", self._clear_grad)
        wrap(optimizer, "state_dict", self._state_dict)
        for name in ("set_state_dict", "load_state_dict"):
            if hasattr(optimizer, name):
                wrap(optimizer, name, self._set_state_dict)

    def undo(self) -> None:
        self._patches.undo()

    def use_scaler(self, scaler: Scaler, patches: Patches) -> None:
        if scalers.is_plain(scaler):
            for name in scalers.unscaling_methods(scaler):
                patches.wrap(scaler, name, partial(self._unscale, scaler))

    def find_scalers(self, patches: Patches) -> None:
        """Code is about to see a gradient in a plain loop, whose scaler may believe that it has unscaled them all."""
        if self._knows_scalers:
            return
        self._knows_scalers = True
        for scaler in scalers.all_enabled():
            if scalers.has_unscaled(scaler, self._run.outer):
                flags = self._run.with_step(partial(_unscale_the_rest, scaler))
                scalers.record_unscaled(scaler, self._run.outer, [scalers.overflow_of(scaler), *flags])
                self._unscaled = True
            self.use_scaler(scaler, patches)

    def _unscale(self, scaler: Scaler, original: Callable[..., None], optimizer: AnyOptimizer) -> None:
        if not scalers.is_due(scaler, optimizer):
            return original(optimizer)
        if optimizers.innermost(optimizer) is not self._optimizer:
            _shown = [grads.as_users_get_it(param) for param in optimizers.parameters(optimizer)]
            return original(optimizer)
        flags = self._run.with_step(lambda step: step.unscale(scalers.scale_of(scaler)))
        scalers.record_unscaled(scaler, optimizer, flags)
        self._unscaled = True

    def _taken(self) -> list[Gradients]:
        step = self._run.active_step()
        return [lane.gradients for lane in step.lanes if lane.gradients.taken] if step else []

    def _step(self, step: Step, chosen: Collection[int] | None = None) -> None:
        blueprint, self._averaged = step.blueprint, []
        if blueprint.on_mesh and blueprint.parallel:
            limit = blueprint.placement.bucket_bytes
            self._averaged = mesh_step(self._optimizer, blueprint.groups, blueprint.parallel, limit, chosen)
            return
        unscaled, self._unscaled = self._unscaled, False
        # In a plain loop nobody has told us of the scaler, and it cannot have seen all the gradients.
        has_scaler = optimizers.take_overflow(self._optimizer) is not None
        is_hidden = any(lane.gradients.taken or lane.traits.main_grad for lane in step.lanes)
        if has_scaler and not unscaled and is_hidden and (scaler := scalers.calling()):
            scalers.add_overflow(self._optimizer, _unscale_the_rest(scaler, step))
        step(chosen)

    def _backward(
        self,
        original: Callable[..., Pairs],
        loss: object,
        startup_program: object = None,
        parameters: list[Tensor] | None = None,
        *args: object,
        **kwargs: object,
    ) -> Pairs:
        """It lists the gradients. The stock `minimize` only hands that list on, and so needs none of them shown."""
        self._lists_truly = not (_called_by_framework() and self._has_stock_backward)
        self._chosen = None if self._lists_truly or not parameters else set(map(id, parameters))
        listed = (parameters or optimizers.parameters(self._optimizer)) if self._lists_truly else []
        _shown = [grads.as_users_get_it(param) for param in listed]
        return original(loss, startup_program, parameters, *args, **kwargs)

    def _apply(
        self, _: object, loss: object, startup_program: object, params_grads: Pairs | dict, param_group_idx: int = 0
    ) -> None:
        """A stock `step` calls this once for each group, and the first call updates them all."""
        chosen, lists_truly = self._chosen, self._lists_truly
        self._chosen, self._lists_truly = None, False
        if lists_truly or not _called_by_framework():
            pairs = params_grads["params"] if isinstance(params_grads, dict) else params_grads
            with substitution.gradients_from(self._run.with_step(lambda step: step), pairs) as listed:
                self._run.with_step(partial(self._step, chosen=listed))
        elif self._groups_to_skip:
            self._groups_to_skip -= 1
        else:
            self._run.with_step(partial(self._step, chosen=chosen))
            if isinstance(params_grads, dict):
                self._groups_to_skip = len(optimizers.group_sizes(self._optimizer)) - 1

    def _look_ahead(
        self,
        wrapper: Optimizer,
        original: Callable[..., None],
        loss: object,
        startup_program: object,
        params_grads: Pairs,
    ) -> None:
        """It has its own overflow flag, which the scaler reads, and knows only of gradients that it finds."""
        if (flag := optimizers.take_overflow(self._optimizer)) is not None:
            optimizers.report_overflow(wrapper, bool(flag))
        seen = {id(param) for param, _ in params_grads}
        others = [*self._averaged, *(param for taken in self._taken() for param in taken.held_parameters())]
        original(loss, startup_program, [*params_grads, *((p, p.detach()) for p in others if id(p) not in seen)])

    def _create_state(self, original: Callable[..., None], *args: object) -> None:
        """This is the first that we see of a wrapper which was put on afterwards and bypasses the step."""
        if wrapper := callers.find(optimizers.updates_by_itself):
            refusals.check_wrappers(optimizer_facts.read(wrapper.owner), self._run.placement)
        original(*args)

    def _clear_grad(self, original: Callable[..., None], set_to_zero: bool = True) -> None:
        step = self._run.active_step()
        if not set_to_zero:
            self._run.forget_idle()
        if step is None or not step.blueprint.placement.owns_gradients:
            return original(set_to_zero)
        step.clear_gradients(set_to_zero=set_to_zero)
        for param in optimizers.parameters(self._run.outer):
            if id(param) not in step.blueprint.member_ids:
                grads.clear(param, set_to_zero=set_to_zero)

    def _state_dict(self, original: Callable[[], StateDict]) -> StateDict:
        if self._run.step:
            self._run.step.link.worker.finish()
        if self._run.step and not self._run.streams_state:
            self._run.step.state.show_all()
        return original()

    def _set_state_dict(self, original: Callable[..., None], state_dict: StateDict) -> None:
        blueprint, step = self._run.current_blueprint(), self._run.step
        if blueprint.on_mesh:
            return original(state_dict)
        given = slots.entries(state_dict)
        saved_state.check(blueprint, given, resuming=True)
        with interception.held(value for value in given.values() if isinstance(value, Tensor)):
            if step:
                step.before_loading_state()
        slots.StateTables(self._optimizer).load(original, state_dict)
        self._run.state_loaded()


def _unscale_the_rest(scaler: Scaler, step: Step) -> list[Tensor]:
    """Unscales what `scaler` has passed over. See Note [Master gradients under a loss scaler]."""
    is_blind = not scalers.sees_main_grad(scaler)
    if not is_blind and not any(lane.gradients.taken for lane in step.lanes):
        return []
    return step.unscale(
        scalers.scale_of(scaler), chosen=lambda lane: lane.gradients.taken or (is_blind and lane.traits.main_grad)
    )


def _called_by_framework() -> bool:
    return callers.in_framework(callers.outside(sys._getframe()))
