"""Ties one replacement step to one optimizer, however many callbacks set its options."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import paddle

from trainer_plugins.compat import layers, optimizers, scalers, slots
from trainer_plugins.log import logger
from trainer_plugins.parallel import agreement
from trainer_plugins.parallel.exchange import RankExchange
from trainer_plugins.patches import Patches
from trainer_plugins.step import checks, report
from trainer_plugins.step.methods import Methods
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
        self.outer: Any = optimizer  # what the trainer calls: the optimizer, or a wrapper around it
        self._methods = Methods(self)
        self._forms: dict[str, str] = {}
        self._idle: set[str] = set()  # parameters that in stock training would now have a gradient of zeros
        self._announced = False

    def configure(self, outer: Any, changes: dict[str, Any]) -> None:
        options = replace(self.options, merged_groups=optimizers.merges_groups(outer), **changes)
        checks.check_no_stock_plugin(outer)
        checks.check_wrappers(outer, options)
        plan = Plan(self.optimizer, options, self._forms)
        if self.step is None and not plan.on_mesh:
            tables = slots.Tables(self.optimizer)
            checks.check_saved_state(plan, tables.contents(), resuming=tables.loaded)
        checks.check_room(plan, final=False)
        self.outer, self.options, self._announced = outer, options, False
        vars(self.optimizer)[_NAME] = self
        _attachments.add(self)
        self._methods.install()

    def prepare(self) -> Step:
        """The step for the current options, built if need be."""
        checks.check_no_stock_plugin(self.outer)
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
        self.until_the_end.wrap(model, "clear_gradients", self._methods.clear_model_gradients)

    def use_scaler(self, scaler: Any) -> None:
        if self.options.owns_gradients and scalers.is_plain(scaler) and not self.prepare().plan.on_mesh:
            self.until_the_end.wrap(scaler, scalers.UNSCALE, partial(self._methods.unscale, scaler))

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
            self._idle = {param.name for lane in self.step.lanes for param in lane.gradients.held_parameters()}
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
        self._methods.undo()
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

    def with_step(self, action: Callable[[Step], Any]) -> Any:
        """Runs `action`, and again on a new layout if the gradients do not fit this one."""
        while True:
            try:
                with paddle.no_grad():
                    return action(self.prepare())
            except UnexpectedGradients as surprise:  # raised before anything has moved
                self._forms |= surprise.forms
            self._rebuild()

    def current_plan(self) -> Plan:
        return self.step.plan if self.step else Plan(self.optimizer, self.options, self._forms)

    def forget_idle(self) -> None:
        self._idle = set()
