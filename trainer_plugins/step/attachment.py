"""Ties one replacement step to one optimizer, however many callbacks set its options."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import paddle

from trainer_plugins.compat import gradients, optimizers, scalers, slots
from trainer_plugins.log import logger
from trainer_plugins.step import checks, report
from trainer_plugins.step.options import Options
from trainer_plugins.step.patches import Patches
from trainer_plugins.step.plan import Plan
from trainer_plugins.step.step import Step
from trainer_plugins.storage.gradients import UnexpectedGradients

_NAME = "_trainer_plugins"


def attachment_of(optimizer: Any) -> "Attachment | None":
    return vars(optimizers.chain(optimizer)[-1]).get(_NAME)


def configure(optimizer: Any, **changes: Any) -> "Attachment":
    """Sets options of the optimizer's step. If they cannot work, it raises and leaves the optimizer as it was."""
    attachment = attachment_of(optimizer) or Attachment(optimizers.chain(optimizer)[-1])
    attachment.configure(optimizer, changes)
    return attachment


class Attachment:
    def __init__(self, optimizer: optimizers.Optimizer) -> None:
        self.optimizer, self.options = optimizer, Options()
        self.step: Step | None = None
        self._outer: Any = optimizer  # what the trainer calls: the optimizer, or a wrapper around it
        self._patches, self._scaler_patches = Patches(), Patches()
        self._forms: dict[str, str] = {}
        self._groups_to_skip = 0
        self._announced = False

    def configure(self, outer: Any, changes: dict[str, Any]) -> None:
        options = replace(self.options, merged_groups=optimizers.merges_groups(outer), **changes)
        checks.check_no_stock_plugin(outer)
        plan = Plan(self.optimizer, options, self._forms)
        checks.check_saved_state(plan, slots.Tables(self.optimizer).contents())
        checks.check_host_memory(plan)
        self._outer, self.options, self._announced, self._groups_to_skip = outer, options, False, 0
        self._install()

    def prepare(self) -> Step:
        """The step for the current options, built if need be."""
        checks.check_no_stock_plugin(self._outer)
        if self.step is None or self.step.plan.options != self.options or self.step.plan.is_outdated():
            self._rebuild()
        assert self.step is not None
        if not self._announced:
            self._announced = True
            logger.info(report.describe(self.step.plan))
        return self.step

    def use_scaler(self, scaler: Any) -> None:
        if self.options.owns_gradients and scalers.is_plain(scaler):
            self._scaler_patches.wrap(scaler, scalers.UNSCALE, partial(self._unscale, scaler))

    def finish(self) -> None:
        """Training has ended."""
        self._scaler_patches.undo()
        self.options = self.options.after_training()
        if self.step is not None and self.step.plan.options != self.options:
            self._release()
        if self.options.offload is None:
            self._patches.undo()
            delattr(self.optimizer, _NAME)

    def _release(self) -> None:
        step, self.step = self.step, None
        if step is not None:
            step.release()

    def _rebuild(self) -> None:
        plan = Plan(self.optimizer, self.options, self._forms)
        self._release()
        self.step = Step(plan)

    def _install(self) -> None:
        optimizer = self.optimizer
        vars(optimizer)[_NAME] = self
        # A `step` that a subclass or other code has put there stays, and reaches ours through APPLY.
        if "step" not in vars(optimizer) and type(optimizer).step.__module__.startswith("paddle.optimizer."):
            self._patches.wrap(optimizer, "step", lambda _: self._with_step(Step.__call__))
        self._patches.wrap(optimizer, optimizers.APPLY, self._apply)
        for link in optimizers.chain(self._outer):
            if hasattr(type(link), "clear_grad"):
                self._patches.wrap(link, "clear_grad", self._clear_grad)
        self._patches.wrap(optimizer, "clear_gradients", self._clear_grad)
        for name in ("set_state_dict", "load_state_dict"):
            if hasattr(optimizer, name):
                self._patches.wrap(optimizer, name, self._set_state_dict)

    def _with_step(self, action: Callable[[Step], Any]) -> Any:
        while True:
            try:
                with paddle.no_grad():
                    return action(self.prepare())
            except UnexpectedGradients as surprise:  # raised before anything has moved
                self._forms |= surprise.forms
            self._rebuild()

    def _unscale(self, scaler: Any, original: Callable[..., None], optimizer: Any) -> None:
        if attachment_of(optimizer) is not self or not scalers.is_due(scaler, optimizer):
            return original(optimizer)
        scalers.record_unscaled(scaler, optimizer, self._with_step(lambda step: step.unscale(scalers.scale_of(scaler))))

    def _clear_grad(self, original: Callable[..., None], set_to_zero: bool = True) -> None:
        if self.step is None or not self.step.plan.options.owns_gradients:
            return original(set_to_zero)
        self.step.clear_gradients(set_to_zero)
        for param in optimizers.parameters(self._outer):
            if id(param) not in self.step.plan.member_ids:
                gradients.clear(param, set_to_zero)

    def _apply(self, _: Any, loss: Any, startup_program: Any, params_grads: Any, param_group_idx: int = 0) -> None:
        """A stock `step` calls this once for each group. The first call updates them all."""
        if self._groups_to_skip:
            self._groups_to_skip -= 1
            return
        self._with_step(Step.__call__)
        if isinstance(params_grads, dict):
            self._groups_to_skip = len(optimizers.group_sizes(self.optimizer)) - 1

    def _set_state_dict(self, original: Callable[..., None], state_dict: dict[str, Any]) -> None:
        plan = self.step.plan if self.step else Plan(self.optimizer, self.options, self._forms)
        checks.check_saved_state(plan, slots.entries(state_dict))
        tables = slots.Tables(self.optimizer)
        tables.load(original, state_dict)
        if self.step is not None:
            self.step.load_state()
