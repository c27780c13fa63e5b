"""One training run of one optimizer, however many callbacks have a say in its placement."""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import TypeVar

import numpy as np
import paddle
from paddle.nn import Layer

from trainer_plugins.compat import names
from trainer_plugins.compat.paddle import devices, layers, optimizer_facts, optimizers, slots
from trainer_plugins.compat.paddle.callers import Caller
from trainer_plugins.compat.paddle.optimizer_facts import OptimizerFacts
from trainer_plugins.compat.paddle.optimizers import AnyOptimizer, Optimizer
from trainer_plugins.compat.paddle.scalers import Scaler
from trainer_plugins.foundation.log import logger
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.gradients.gradients import UnexpectedGradients
from trainer_plugins.hooks import gradient_hooks, turns
from trainer_plugins.memory.link import Link
from trainer_plugins.parallel import agreement
from trainer_plugins.parallel.data_parallel import Parallel
from trainer_plugins.planning.placement import Offload, Placement
from trainer_plugins.planning.specs import SPARSE
from trainer_plugins.runtime.activations import Activations, offload_activations
from trainer_plugins.step import saved_state
from trainer_plugins.step.blueprint import Blueprint
from trainer_plugins.step.cache import Cache
from trainer_plugins.step.handover import Handover
from trainer_plugins.step.step import Step
from trainer_plugins.streaming import placing
from trainer_plugins.training import announcement, refusals
from trainer_plugins.training.optimizer_patches import OptimizerPatches
from trainer_plugins.training.phases import Phase

T = TypeVar("T")
Change = Callable[[Placement], Placement]

_NAME = "_trainer_plugins"
_runs: "weakref.WeakSet[Run]" = weakref.WeakSet()


def in_auto_dp_mode() -> bool:
    """Whether this process is training data-parallel through `AutoDPCallback` or `sharded_data_parallel`."""
    return any(run.parallel for run in _runs)


def run_of(optimizer: AnyOptimizer) -> "Run | None":
    return vars(optimizers.innermost(optimizer)).get(_NAME)


def configure(
    optimizer: AnyOptimizer, change: Change, parallel: Parallel | None = None, model: Layer | None = None
) -> "Run":
    """Changes the placement of the optimizer's run. If that cannot work, it raises and leaves all as it was."""
    run = run_of(optimizer) or Run(optimizers.innermost(optimizer))
    if model is not None:
        run.use_model(model)
    run.configure(optimizer, change(run.placement), parallel or run.parallel)
    return run


@contextmanager
def undoing_on_error(optimizer: AnyOptimizer) -> Iterator[None]:
    """A refusal also takes back what earlier callbacks have patched, unless their step already holds state."""
    try:
        yield
    except Exception:
        if (run := run_of(optimizer)) and run.phase is Phase.UNBUILT:
            run.detach()
        raise


@contextmanager
def _without_collections() -> Iterator[None]:
    """Set-up makes dozens of lasting objects a tensor, and Python's collector would go over all of them many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Run:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.outer: AnyOptimizer = optimizer  # what the trainer calls: the optimizer, or a wrapper around it
        self.placement, self.phase = Placement(), Phase.UNBUILT
        self.parallel: Parallel | None = None
        self.model: Layer | None = None
        self.step: Step | None = None
        self.activations: Activations | None = None
        self.loop: Caller | None = None  # the trainer and its running `train`, unless this is a plain loop
        self.link = Link(self.placement.bucket_bytes)
        self.until_the_end = Patches()  # of the trainer's objects, undone when training ends
        self.cache: Cache | None = None  # while `--offload_auto` chooses the placement
        self.before_save: list[Callable[[], None]] = []  # of a checkpoint, until training ends
        self.is_being_measured = False  # by that, which needs the step in stock's order
        self.keeps_stock_order = False  # whether the micro-batches have been found unable to run layer by layer
        self._patches = OptimizerPatches(self)
        self._earlier: Handover | None = None  # the last step's state, until the next step has taken it
        self._forms: dict[str, str] = {}
        self._viewed: frozenset[str] = frozenset()
        self._idle: set[str] = set()  # parameters that in stock training would now have a gradient of zeros
        self._trusts_state = self._announced = self.streams_state = False

    @_without_collections()
    def configure(self, outer: AnyOptimizer, placement: Placement, parallel: Parallel | None) -> None:
        names.require(names.Feature.STEP | names.Feature.RANKS if parallel else names.Feature.STEP)
        if devices.kind() != "cpu":
            placement = replace(placement, room=min(devices.capacity(), placement.room or devices.capacity()))
        placement = replace(placement, has_device=devices.kind() != "cpu")
        refusals.check_no_stock_plugin(outer)
        found = optimizer_facts.read(outer)
        refusals.check_wrappers(found, placement)
        blueprint = self._blueprint(found, placement, parallel)
        if self.phase is Phase.UNBUILT and not blueprint.on_mesh:
            tables = slots.StateTables(self.optimizer)
            saved_state.check(blueprint, tables.contents(), resuming=tables.loaded)
        refusals.check_something_to_round(blueprint)
        refusals.watch_files(blueprint)
        refusals.check_room(blueprint, final=False)
        refusals.check_layers_fit(blueprint)
        self._place(placement, parallel)
        self.outer, self._announced = outer, False
        vars(self.optimizer)[_NAME] = self
        _runs.add(self)
        self._patches.install(found)
        if placement.offload and placement.offload.activations:
            if self.model is None:
                raise ValueError(
                    "Offloading activations needs the model. Add the callback to a Trainer, or pass model=."
                )
            self.activations = offload_activations(self.model, self.link, self.until_the_end) or self.activations

    def relocate(self, offload: Offload) -> None:
        """Moves to another placement, between two steps."""
        self._place(replace(self.placement, offload=offload), self.parallel)
        if self.activations:
            self.activations.is_wanted = offload.activations
        if self.phase is Phase.OUTDATED:
            turns.taking(self._rebuild)

    def use_trainer(self, loop: Caller, *, trusts_state: bool) -> None:
        """With `trusts_state`, the trainer has checked that the weights of its checkpoint fit the model."""
        self.loop, self._trusts_state = loop, trusts_state

    def use_model(self, model: Layer) -> None:
        self.model = model
        self._forms |= {param.name: SPARSE for param in layers.sparse_parameters(model)}

    def use_scaler(self, scaler: Scaler) -> None:
        step = self.prepare()
        has_main_grad = any(lane.traits.main_grad for lane in step.lanes)
        if (self.placement.owns_gradients or has_main_grad) and not step.blueprint.on_mesh:
            self._patches.use_scaler(scaler, self.until_the_end)

    def prepare(self) -> Step:
        """The step for the current placement, built if need be."""
        refusals.check_no_stock_plugin(self.outer)
        if self.step and self.phase is Phase.TRAINING and self.step.blueprint.is_outdated():
            if any(lane.gradients.has_pending() for lane in self.step.lanes):
                raise RuntimeError(
                    "A parameter was unfrozen or added in the middle of a step whose gradients are offloaded or "
                    "sharded. Do that in on_step_end or, in a plain loop, call sharded_data_parallel again afterwards."
                )
            self.phase = Phase.OUTDATED
        step = self.step if self.step and self.phase is Phase.TRAINING else turns.taking(self._rebuild)
        step.clipper.is_in_plain_loop = self.loop is None
        if not self._announced:
            self._announced = True
            logger.info(announcement.describe(step.blueprint))
        return step

    def with_step(self, action: Callable[[Step], T]) -> T:
        """Runs `action`, and again on a new layout if the gradients do not fit this one."""
        while True:
            try:
                with paddle.no_grad():
                    return turns.taking(lambda: action(self.prepare()))
            except UnexpectedGradients as surprise:  # raised before anything has moved
                self._forms |= surprise.forms
                self.phase = Phase.OUTDATED

    def active_step(self) -> Step | None:
        """The step, while it has the model in its care."""
        return self.step if self.phase in (Phase.TRAINING, Phase.OUTDATED) else None

    def current_blueprint(self) -> Blueprint:
        if self.step:
            return self.step.blueprint
        return self._blueprint(optimizer_facts.read(self.outer), self.placement, self.parallel)

    def state_loaded(self) -> None:
        """The optimizer's tables hold new state."""
        if step := self.active_step():
            step.load_state()
        else:
            self._forget_step()

    def forget_idle(self) -> None:
        self._idle = set()

    @contextmanager
    def saving(self, *, streams_state: bool) -> Iterator[None]:
        """Inside, state dicts hold tensors that are read from the ranks' shards only as they are written."""
        residency = self.step and self.step.residency
        before, self.streams_state = self.streams_state, streams_state
        try:
            with residency.access.saving() if residency else nullcontext():
                yield
        finally:
            self.streams_state = before

    def release_model(self) -> None:
        """Makes the model a plain model, until the next step."""
        if (step := self.active_step()) and step.blueprint.placement.owns_gradients:
            self.phase = Phase.RESTING
            self._idle = turns.taking(step.release)

    def inherit_from(self, earlier: "Run") -> None:
        """The run of the optimizer that this one replaces."""
        self._idle = earlier._idle

    def finish(self) -> None:
        """Training has ended."""
        self.until_the_end.undo()
        self.before_save.clear()
        self.loop = None
        self.release_model()
        self._place(self.placement.after_training(), None)
        if self.step and self.phase is Phase.RESTING and not (self.step.exchange.sharded or self.step.hides_state):
            self._forget_step()  # the optimizer's tables hold all the state
        if self.phase is Phase.UNBUILT and self.placement.offload is None and not self._idle:
            self.detach()

    def detach(self) -> None:
        self.placement, self.parallel = Placement(), None
        self.until_the_end.undo()
        self._patches.undo()
        delattr(self.optimizer, _NAME)

    def _place(self, placement: Placement, parallel: Parallel | None) -> None:
        if self.phase is Phase.TRAINING and (placement, parallel) != (self.placement, self.parallel):
            self.phase = Phase.OUTDATED
        self.placement, self.parallel = placement, parallel

    def _on_touch(self) -> None:
        if self.loop is None:
            self._patches.find_scalers(self.until_the_end)

    def _look_out_for_scalers(self, step: Step) -> None:
        """A plain loop may unscale master gradients that no keeper watches. By its first pass, it has its scaler."""
        if lanes := [lane for lane in step.lanes if lane.traits.main_grad and lane not in step.gradients.kept]:
            gradient_hooks.after_accumulation(lanes[-1].settings.params[-1:], self._on_master_gradient)

    def _on_master_gradient(self, _: int) -> None:
        if self.phase is Phase.TRAINING:
            self._on_touch()

    def _forget_step(self) -> None:
        if self.step:
            self.step.clipper.release()
            self.step.state.forget()
        self.step, self._earlier, self.phase = None, None, Phase.UNBUILT

    @_without_collections()
    def _rebuild(self) -> Step:
        found = optimizer_facts.read(self.outer)
        if self.step is None or self.placement.pages_weights:
            self._find_viewed(found)
        if self.parallel:
            blueprint = agreement.on_every_rank(self.parallel.ranks, lambda: self._final_blueprint(found))
            agreement.check_alike(self.parallel.ranks, "options", blueprint.facts(self.parallel.model))
        else:
            blueprint = self._final_blueprint(found)
        self.release_model()
        if self.step:
            self._earlier = self.step.give_up_state()
            self.step, self.phase = None, Phase.UNBUILT
            self._collect_garbage()
        self.link.limit = self.placement.bucket_bytes
        self.step = Step(blueprint, self.link, self._on_touch, trusts_state=self._trusts_state, earlier=self._earlier)
        self.phase = Phase.TRAINING
        if self._earlier:
            self._earlier.finish()
            self._earlier = None
            self._collect_garbage()
        for lane in self.step.lanes if self._idle else ():
            lane.gradients.include(np.array([param.name in self._idle for param in lane.settings.params]))
        self._idle = set()
        if self.loop is None:
            self._look_out_for_scalers(self.step)
        return self.step

    def _collect_garbage(self) -> None:
        """An old step's tensors sit in reference cycles."""
        if self.link.remote:
            gc.collect()

    def _find_viewed(self, found: OptimizerFacts) -> None:
        placement = self.placement
        if not (placement.flatten or placement.sharding or placement.offloads_parameters or placement.pages_gradients):
            return
        params = [*found.params, *(self.model.parameters() if self.model else ())]
        # Once there has been a step, the views of other parameters may be our own.
        held = placing.held_parameters(params) if self.step else placing.viewed_parameters(params, self.model)
        viewed = {id(param) for param in params if self.step and param.name in self._viewed} | set(map(id, held))
        positions = [position for position, param in enumerate(params) if id(param) in viewed]
        if self.parallel:
            positions = [position for listed in self.parallel.ranks.objects(positions) for position in listed]
        self._viewed = frozenset(params[position].name for position in positions if position < len(params))
        if self._viewed:
            logger.info(
                "Other code has views of %d parameters, such as %s. They keep their memory on the device, whole.",
                len(self._viewed),
                min(self._viewed),
            )

    def _final_blueprint(self, found: OptimizerFacts) -> Blueprint:
        blueprint = self._blueprint(found, self.placement, self.parallel)
        refusals.check_room(blueprint, final=True, replaced=self.step.blueprint if self.step else None)
        return blueprint

    def _blueprint(self, found: OptimizerFacts, placement: Placement, parallel: Parallel | None) -> Blueprint:
        return Blueprint(
            found,
            placement,
            parallel=parallel,
            model=self.model,
            forms=self._forms,
            viewed=self._viewed,
            cache=self.cache,
        )
