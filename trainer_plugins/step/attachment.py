"""Ties one replacement step to one optimizer, however many callbacks set its options."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import paddle

from trainer_plugins.compat import gradients, layers, optimizers, scalers, slots
from trainer_plugins.log import logger
from trainer_plugins.parallel import agreement
from trainer_plugins.parallel.exchange import RankExchange
from trainer_plugins.parallel.mesh_step import mesh_step
from trainer_plugins.patches import Patches
from trainer_plugins.step import checks, report
from trainer_plugins.step.options import Options
from trainer_plugins.step.plan import Plan
from trainer_plugins.step.step import Step
from trainer_plugins.storage.gradients import SPARSE, UnexpectedGradients

_NAME = "_trainer_plugins"
_attachments: "weakref.WeakSet[Attachment]" = weakref.WeakSet()


def in_auto_dp_mode() -> bool:
    """Whether this process is training data-parallel through `AutoDPCallback` or `sharded_data_parallel`."""
    return any(attachment.options.parallel for attachment in _attachments)


def attachment_of(optimizer: Any) -> "Attachment | None":
    return vars(optimizers.chain(optimizer)[-1]).get(_NAME)


def configure(optimizer: Any, **changes: Any) -> "Attachment":
    """Sets options of the optimizer's step. If they cannot work, it raises and leaves the optimizer as it was."""
    attachment = attachment_of(optimizer) or Attachment(optimizers.chain(optimizer)[-1])
    attachment.configure(optimizer, changes)
    return attachment


@contextmanager
def undoing_on_error(optimizer: Any) -> Iterator[None]:
    """A refusal also takes back what earlier callbacks have patched, unless their step already holds state."""
    try:
        yield
    except Exception:
        if (attachment := attachment_of(optimizer)) and attachment.step is None:
            attachment.detach()
        raise


class Attachment:
    def __init__(self, optimizer: optimizers.Optimizer) -> None:
        self.optimizer, self.options = optimizer, Options()
        self.step: Step | None = None
        self.until_the_end = Patches()  # of the trainer's objects, undone when training ends
        self._outer: Any = optimizer  # what the trainer calls: the optimizer, or a wrapper around it
        self._patches = Patches()
        self._forms: dict[str, str] = {}
        self._idle: set[str] = set()  # parameters that in stock training would now have a gradient of zeros
        self._groups_to_skip = 0
        self._announced = self._unscaled = False

    def configure(self, outer: Any, changes: dict[str, Any]) -> None:
        options = replace(self.options, merged_groups=optimizers.merges_groups(outer), **changes)
        checks.check_no_stock_plugin(outer)
        checks.check_wrappers(outer, options)
        plan = Plan(self.optimizer, options, self._forms)
        if self.step is None and not plan.on_mesh:
            tables = slots.Tables(self.optimizer)
            checks.check_saved_state(plan, tables.contents(), resuming=tables.loaded)
        checks.check_room(plan, final=False)
        self._outer, self.options, self._announced, self._groups_to_skip = outer, options, False, 0
        self._install()

    def prepare(self) -> Step:
        """The step for the current options, built if need be."""
        checks.check_no_stock_plugin(self._outer)
        step = self.step
        if step is None or step.released or step.plan.options != self.options or step.plan.is_outdated():
            if step and not step.released and step.plan.options == self.options:
                checks.check_none_taken(step.lanes)
            del step
            step = self._rebuild()
        if not self._announced:
            self._announced = True
            logger.info(report.describe(step.plan))
        return step

    def use_model(self, model: Any) -> None:
        self._forms |= {param.name: SPARSE for param in layers.sparse_parameters(model) if not param.stop_gradient}
        self.until_the_end.wrap(model, "clear_gradients", self._clear_model_gradients)

    def use_scaler(self, scaler: Any) -> None:
        if self.options.owns_gradients and scalers.is_plain(scaler) and not self.prepare().plan.on_mesh:
            self.until_the_end.wrap(scaler, scalers.UNSCALE, partial(self._unscale, scaler))

    @contextmanager
    def saving(self, writes: bool, state: bool) -> Iterator[None]:
        """All ranks enter it. On those that write, the weights, and the `state` if wanted, are whole inside."""
        with ExitStack() as stack:
            if self.step and isinstance(exchange := self.step.exchange, RankExchange) and exchange.sharded:
                if writes and exchange.gatherer:
                    stack.enter_context(exchange.gatherer.on_host())
                if writes and state:
                    stack.enter_context(self.step.showing_state())
                exchange.schedule.end_step()
            yield

    def release_model(self) -> None:
        """Makes the model a plain model, until the next step."""
        if self.step is not None and not self.step.released and self.step.plan.options.owns_gradients:
            self._idle = {name for lane in self.step.lanes for name in lane.gradients.held_names()}
            self.step.release()

    def finish(self) -> None:
        """Training has ended."""
        self.until_the_end.undo()
        self.release_model()
        self.options = self.options.after_training()
        if self.step is not None and self.step.released and not self.step.exchange.sharded:
            self.step = None  # the optimizer's tables hold all the state
        if self.step is None and self.options.offload is None and not self._idle:
            self.detach()

    def detach(self) -> None:
        self.options = Options()
        self.until_the_end.undo()
        self._patches.undo()
        delattr(self.optimizer, _NAME)

    def _rebuild(self) -> Step:
        if parallel := self.options.parallel:
            plan = agreement.on_every_rank(parallel.ranks, self._final_plan)
            agreement.check_alike(parallel.ranks, "options", plan.facts(parallel.model))
        else:
            plan = self._final_plan()
        self.release_model()
        if self.step is not None:
            self.step.gather_state()
        self.step = None
        self.step = Step(plan)
        for lane in self.step.lanes:
            lane.gradients.include_names(self._idle)
        self._idle = set()
        return self.step

    def _final_plan(self) -> Plan:
        plan = Plan(self.optimizer, self.options, self._forms)
        checks.check_room(plan, final=True)
        return plan

    def _install(self) -> None:
        optimizer = self.optimizer
        vars(optimizer)[_NAME] = self
        _attachments.add(self)
        # A `step` that a subclass or other code has put there stays, and reaches ours through APPLY.
        if "step" not in vars(optimizer) and type(optimizer).step.__module__.startswith("paddle.optimizer."):
            self._patches.wrap(optimizer, "step", lambda _: self._with_step(self._run))
        self._patches.wrap(optimizer, optimizers.APPLY, self._apply)
        for link in optimizers.chain(self._outer):
            if hasattr(type(link), "clear_grad"):
                self._patches.wrap(link, "clear_grad", self._clear_grad)
        self._patches.wrap(optimizer, "clear_gradients", self._clear_grad)
        self._patches.wrap(optimizer, "state_dict", self._state_dict)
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

    def _run(self, step: Step) -> None:
        if step.plan.on_mesh and self.options.parallel:
            return mesh_step(self.optimizer, step.plan.groups, self.options.parallel)
        unscaled, self._unscaled = self._unscaled, False
        # In a plain loop nobody has told us of the scaler, and it cannot have seen the gradients that we took.
        if not unscaled and any(lane.gradients.taken for lane in step.lanes) and (scaler := scalers.calling()):
            scalers.add_overflow(self.optimizer, step.unscale(scalers.scale_of(scaler), only_taken=True))
        step()

    def _unscale(self, scaler: Any, original: Callable[..., None], optimizer: Any) -> None:
        if attachment_of(optimizer) is not self or not scalers.is_due(scaler, optimizer):
            return original(optimizer)
        scalers.record_unscaled(scaler, optimizer, self._with_step(lambda step: step.unscale(scalers.scale_of(scaler))))
        self._unscaled = True

    def _clear_grad(self, original: Callable[..., None], set_to_zero: bool = True) -> None:
        if not set_to_zero:
            self._idle = set()
        if self.step is None or self.step.released or not self.step.plan.options.owns_gradients:
            return original(set_to_zero)
        self.step.clear_gradients(set_to_zero)
        for param in optimizers.parameters(self._outer):
            if id(param) not in self.step.plan.member_ids:
                gradients.clear(param, set_to_zero)

    def _clear_model_gradients(self, original: Callable[..., None], set_to_zero: bool = True) -> None:
        original(set_to_zero)
        for lane in self.step.lanes if self.step and not self.step.released else ():
            if lane.gradients.taken:
                lane.gradients.clear(set_to_zero)

    def _apply(self, _: Any, loss: Any, startup_program: Any, params_grads: Any, param_group_idx: int = 0) -> None:
        """A stock `step` calls this once for each group. The first call updates them all."""
        if self._groups_to_skip:
            self._groups_to_skip -= 1
            return
        self._with_step(self._run)
        if isinstance(params_grads, dict):
            self._groups_to_skip = len(optimizers.group_sizes(self.optimizer)) - 1

    def _state_dict(self, original: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if self.step is None:
            return original()
        with self.step.showing_state():
            return {key: dict(value) if key == "master_weights" else value for key, value in original().items()}

    def _set_state_dict(self, original: Callable[..., None], state_dict: dict[str, Any]) -> None:
        plan = self.step.plan if self.step else Plan(self.optimizer, self.options, self._forms)
        if plan.on_mesh:
            return original(state_dict)
        checks.check_saved_state(plan, slots.entries(state_dict), resuming=True)
        slots.Tables(self.optimizer).load(original, state_dict)
        if self.step is not None and self.step.released:
            self.step = None
        if self.step is not None:
            self.step.load_state()
