"""Ties one replacement step to one optimizer, however many callbacks set its options."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import paddle

from trainer_plugins.compat import optimizers, slots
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
        self._patches = Patches()
        self._forms: dict[str, str] = {}
        self._groups_to_skip = 0
        self._announced = False

    def configure(self, outer: Any, changes: dict[str, Any]) -> None:
        options = replace(self.options, merged_groups=optimizers.merges_groups(outer), **changes)
        plan = Plan(self.optimizer, options, self._forms)
        checks.check_saved_state(plan, slots.Tables(self.optimizer).contents())
        checks.check_host_memory(plan)
        self.options, self._announced, self._groups_to_skip = options, False, 0
        self._install()

    def prepare(self) -> Step:
        """The step for the current options, built if need be."""
        if self.step is None or self.step.plan.options != self.options or self.step.plan.is_outdated():
            self._rebuild()
        assert self.step is not None
        if not self._announced:
            self._announced = True
            logger.info(report.describe(self.step.plan))
        return self.step

    def _rebuild(self) -> None:
        plan = Plan(self.optimizer, self.options, self._forms)
        self.step = None
        self.step = Step(plan)

    def _install(self) -> None:
        optimizer = self.optimizer
        vars(optimizer)[_NAME] = self
        # A `step` that a subclass or other code has put there stays, and reaches ours through APPLY.
        if "step" not in vars(optimizer) and type(optimizer).step.__module__.startswith("paddle.optimizer."):
            self._patches.wrap(optimizer, "step", lambda _: self._run())
        self._patches.wrap(optimizer, optimizers.APPLY, self._apply)
        for name in ("set_state_dict", "load_state_dict"):
            if hasattr(optimizer, name):
                self._patches.wrap(optimizer, name, self._set_state_dict)

    def _run(self) -> None:
        with paddle.no_grad():
            try:
                self.prepare()()
                return
            except UnexpectedGradients as surprise:  # raised before anything has moved
                self._forms |= surprise.forms
            self._rebuild()
            self._run()

    def _apply(self, _: Any, loss: Any, startup_program: Any, params_grads: Any, param_group_idx: int = 0) -> None:
        """A stock `step` calls this once for each group. The first call updates them all."""
        if self._groups_to_skip:
            self._groups_to_skip -= 1
            return
        self._run()
        if isinstance(params_grads, dict):
            self._groups_to_skip = len(optimizers.group_sizes(self.optimizer)) - 1

    def _set_state_dict(self, original: Callable[..., None], state_dict: dict[str, Any]) -> None:
        plan = self.step.plan if self.step else Plan(self.optimizer, self.options, self._forms)
        checks.check_saved_state(plan, slots.entries(state_dict))
        tables = slots.Tables(self.optimizer)
        tables.load(original, state_dict)
        if self.step is not None:
            self.step.load_state()
