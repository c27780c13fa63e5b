"""Stands in for the trainer's `training_step`, and chooses the order in which a step's micro-batches run.

To run layer by layer, it puts each micro-batch by and answers with a loss of zero. The step's last call runs them all,
in as few rounds as fit, and adds their losses to the loop's sum, one by one as the loop would have.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import paddle
from paddle.nn import Layer

from trainer_plugins.compat import versions
from trainer_plugins.compat.paddle import callers, generators
from trainer_plugins.compat.trainers import loops, trainers
from trainer_plugins.compat.trainers.loops import Turn
from trainer_plugins.compat.trainers.trainer_types import AnyTrainer
from trainer_plugins.foundation.log import logger
from trainer_plugins.hooks import hook_errors
from trainer_plugins.schedules.batches import MicroBatch
from trainer_plugins.schedules.reach import Doubt
from trainer_plugins.schedules.runner import Runner
from trainer_plugins.schedules.setting import Setting, Shared
from trainer_plugins.streaming import placing
from trainer_plugins.training.run import Run

_IN_ORDER = "The micro-batches of a step run one after the other, and each fetches the weights, because"


class Order:
    def __init__(self, trainer: AnyTrainer, run: Run) -> None:
        self._trainer, self._run, self._runner = trainer, run, Runner(run, trainer)
        self._setting: Setting | None = None  # of the step under way, if all ranks have found no doubt at its start
        self._waiting: list[MicroBatch] = []
        self._turn: Turn | None = None
        self._left: tuple[Shared, generators.States] | None = None  # as the last call has left them
        self._said = ""
        run.until_the_end.wrap(trainer, "training_step", self._training_step)
        run.until_the_end.wrap(trainer.callback_handler, "on_epoch_end", self._on_epoch_end)

    def _training_step(self, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        count, step = self._trainer.args.gradient_accumulation_steps, partial(hook_errors.delivering, original)
        if count == 1 or not self._streams():
            return step(*args, **options)
        if not (turn := loops.turn_of(callers.outside(sys._getframe()), count)):
            self._say_why("training_step is not called by the stock trainer's loop")
            return step(*args, **options)
        (model, inputs), self._turn = args, turn
        if turn.is_first:
            self._begin_step(model)
        if turn.is_first and self._setting:
            self._runner.rehearse(self._setting, partial(MicroBatch, partial(step, model, **options), inputs))
        if not (setting := self._setting):
            return step(*args, **options)
        self._look_at_the_gap(setting)
        try:
            self._waiting.append(MicroBatch(partial(step, model, **options), inputs))
            losses = []
        except Doubt as doubt:
            self._runner.cause = str(doubt)
            losses = [*self._run_waiting(setting), step(*args, **options)]
        if turn.is_last:
            losses += self._end_step(setting)
        else:
            losses += self._run_waiting(setting) if self._runner.runs_at_once() else []
            self._left = Shared(setting), setting.generators.states()
        for loss in losses[:-1]:
            turn.add_to_logged_loss(loss)
        return losses[-1] if losses else paddle.zeros([])

    def _on_epoch_end(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The loader has ended unannounced. Under stock, the gradients so far are there, and join the next step's."""
        if self._setting and self._turn:
            with getattr(self._trainer.model_wrapped, "no_sync", nullcontext)():
                for loss in self._end_step(self._setting):
                    self._turn.add_to_logged_loss(loss)
        return original(*args, **kwargs)

    def _streams(self) -> bool:
        step, others, placement = self._run.active_step(), trainers.other_models(self._trainer), self._run.placement
        if placement.pages_weights and not (placement.offloads_parameters or placement.level == 3):
            return False
        return bool(step and ((step.residency and step.residency.groups) or any(map(placing.residency_of, others))))

    def _begin_step(self, model: Layer) -> None:
        self._setting, self._waiting, self._left, setting = None, [], None, None
        step, cause = self._run.prepare(), "Paddle 2 is in use" if versions.is_paddle_2() else self._runner.cause
        try:
            setting = None if cause else Setting(self._trainer, model, step)
        except Doubt as doubt:
            cause = str(doubt)
        except Exception as error:  # looking at the user's objects may run any code of theirs
            cause = f"the objects that they use cannot be looked into ({error!r})"
        if cause := next(filter(None, step.exchange.of_all_ranks(cause)), None):
            return self._say_why(cause)
        if not self._run.is_being_measured:
            self._setting = setting
            self._runner.begin_step()

    def _look_at_the_gap(self, setting: Setting) -> None:
        """The loader has run since the last call. Under stock, the micro-batches that wait would have come first."""
        if not self._left or self._runner.cause:
            return
        (shared, states), self._left = self._left, None
        if change := shared.change():
            self._runner.cause, now = f"loading a batch changes {change}", Shared(setting)
            shared.restore()
            for loss in self._run_waiting(setting):
                assert self._turn
                self._turn.add_to_logged_loss(loss)
            now.restore()
        elif not generators.are_equal(states, setting.generators.states()):
            self._runner.cause = "loading a batch draws from Paddle's generator"

    def _run_waiting(self, setting: Setting, most: int = 1) -> list[Any]:
        batches, self._waiting = self._waiting, []
        return self._runner.run(setting, batches, most)

    def _end_step(self, setting: Setting) -> list[Any]:
        """Ranks may fall back one by one. So they meet again at the end, before any of them scales a gradient."""
        self._setting = self._left = None
        exchange, count = setting.step.exchange, len(self._waiting)
        most = min(exchange.of_all_ranks(self._runner.most(setting, self._waiting)))
        losses = self._run_waiting(setting, most)
        if cause := next(filter(None, exchange.of_all_ranks(self._runner.cause)), None):
            self._say_why(cause)
        elif count > 1 and most == 1:
            self._say(f"{_IN_ORDER} there is no room for two at once.")
        elif count > 1:
            rounds = "" if most >= count else f", {most} at a time, since there is no room for more"
            self._say(f"The micro-batches of a step run layer by layer{rounds}: each weight comes up once for them.")
        return losses

    def _say_why(self, cause: str) -> None:
        self._run.keeps_stock_order = True
        self._say(f"{_IN_ORDER} {cause}.")

    def _say(self, line: str) -> None:
        if line != self._said:
            self._said = line
            logger.info(line)
