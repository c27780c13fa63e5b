"""The methods of the optimizer, its wrappers, the model and the scaler that the step replaces."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from trainer_plugins.compat import callers, gradients, optimizers, scalers, slots
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.parallel.mesh_step import mesh_step
from trainer_plugins.patches import Patches
from trainer_plugins.step import checks
from trainer_plugins.step.step import Step
from trainer_plugins.storage.gradients import Gradients

if TYPE_CHECKING:
    from trainer_plugins.step.attachment import Attachment


class Methods:
    """Each gets the method that it replaces as `original`."""

    def __init__(self, attachment: "Attachment") -> None:
        self._attachment, self._optimizer = attachment, attachment.optimizer
        self._patches = Patches()
        self._groups_to_skip = 0
        self._unscaled = False
        self._averaged: list[Tensor] = []  # the parameters that had a gradient on any rank of a mesh

    def install(self) -> None:
        optimizer, wrap = self._optimizer, self._patches.wrap
        self._groups_to_skip = 0
        # A `step` that a subclass or other code has put there stays, and reaches ours through APPLY.
        if "step" not in vars(optimizer) and type(optimizer).step.__module__.startswith("paddle.optimizer."):
            wrap(optimizer, "step", lambda _: self._attachment.with_step(self._run))
        wrap(optimizer, optimizers.APPLY, self._apply)
        for link in optimizers.chain(self._attachment.outer):
            if hasattr(type(link), "clear_grad"):
                wrap(link, "clear_grad", self._clear_grad)
            if optimizers.is_look_ahead(link):
                wrap(link, optimizers.APPLY, partial(self._look_ahead, link))
        if (parallel := self._attachment.options.parallel) and not parallel.wrapped:
            wrap(optimizer, optimizers.CREATE_STATE, self._create_state)
        wrap(optimizer, "clear_gradients", self._clear_grad)
        wrap(optimizer, "state_dict", self._state_dict)
        for name in ("set_state_dict", "load_state_dict"):
            if hasattr(optimizer, name):
                wrap(optimizer, name, self._set_state_dict)

    def undo(self) -> None:
        self._patches.undo()

    def unscale(self, scaler: Any, original: Callable[..., None], optimizer: Any) -> None:
        if optimizers.chain(optimizer)[-1] is not self._optimizer or not scalers.is_due(scaler, optimizer):
            return original(optimizer)
        flags = self._attachment.with_step(lambda step: step.unscale(scalers.scale_of(scaler)))
        scalers.record_unscaled(scaler, optimizer, flags)
        self._unscaled = True

    def clear_model_gradients(self, original: Callable[..., None], set_to_zero: bool = True) -> None:
        original(set_to_zero)
        for taken in self._taken():
            taken.clear(set_to_zero)

    def _taken(self) -> list[Gradients]:
        step = self._attachment.step
        return [lane.gradients for lane in step.lanes if lane.gradients.taken] if step and not step.released else []

    def _run(self, step: Step) -> None:
        options, self._averaged = self._attachment.options, []
        if step.plan.on_mesh and options.parallel:
            self._averaged = mesh_step(self._optimizer, step.plan.groups, options.parallel, options.bucket_bytes)
            return
        unscaled, self._unscaled = self._unscaled, False
        # In a plain loop nobody has told us of the scaler, and it cannot have seen the gradients that we took.
        if not unscaled and self._taken() and (scaler := scalers.calling()):
            scalers.add_overflow(self._optimizer, step.unscale(scalers.scale_of(scaler), only_taken=True))
        step()

    def _apply(self, _: Any, loss: Any, startup_program: Any, params_grads: Any, param_group_idx: int = 0) -> None:
        """A stock `step` calls this once for each group. The first call updates them all."""
        if self._groups_to_skip:
            self._groups_to_skip -= 1
            return
        self._attachment.with_step(self._run)
        if isinstance(params_grads, dict):
            self._groups_to_skip = len(optimizers.group_sizes(self._optimizer)) - 1

    def _look_ahead(self, wrapper: Any, original: Any, loss: Any, startup_program: Any, params_grads: Any) -> None:
        """It has its own overflow flag, which the scaler reads, and knows only of gradients that it finds."""
        if (flag := optimizers.take_overflow(self._optimizer)) is not None:
            optimizers.report_overflow(wrapper, bool(flag))
        seen = {id(param) for param, _ in params_grads}
        others = [*self._averaged, *(param for taken in self._taken() for param in taken.held_parameters())]
        original(loss, startup_program, [*params_grads, *((p, p.detach()) for p in others if id(p) not in seen)])

    def _create_state(self, original: Callable[..., None], *args: Any) -> None:
        """This is the first that we see of a wrapper which was put on afterwards and bypasses the step."""
        if wrapper := callers.find(optimizers.updates_by_itself):
            checks.check_wrappers(wrapper, self._attachment.options)
        original(*args)

    def _clear_grad(self, original: Callable[..., None], set_to_zero: bool = True) -> None:
        step = self._attachment.step
        if not set_to_zero:
            self._attachment.forget_idle()
        if step is None or step.released or not step.plan.options.owns_gradients:
            return original(set_to_zero)
        step.clear_gradients(set_to_zero)
        for param in optimizers.parameters(self._attachment.outer):
            if id(param) not in step.plan.member_ids:
                gradients.clear(param, set_to_zero)

    def _state_dict(self, original: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if self._attachment.step is None:
            return original()
        with self._attachment.step.showing_state():
            return {key: dict(value) if key == "master_weights" else value for key, value in original().items()}

    def _set_state_dict(self, original: Callable[..., None], state_dict: dict[str, Any]) -> None:
        attachment, plan = self._attachment, self._attachment.current_plan()
        if plan.on_mesh:
            return original(state_dict)
        checks.check_saved_state(plan, slots.entries(state_dict), resuming=True)
        slots.Tables(self._optimizer).load(original, state_dict)
        if attachment.step is not None and attachment.step.released:
            attachment.step = None
        if attachment.step is not None:
            attachment.step.load_state()
