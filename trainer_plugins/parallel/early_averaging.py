"""Levels 0 and 1: averages each block of gradients during the step's last backward pass, as soon as it is complete."""

import numpy as np

from trainer_plugins.compat.paddle import devices
from trainer_plugins.hooks import backward, gradient_hooks
from trainer_plugins.parallel.averaging import Averager
from trainer_plugins.parallel.data_parallel import Parallel
from trainer_plugins.parallel.schedule import Request, Schedule
from trainer_plugins.updates.lane import Lane


class EarlyAveraging:
    """A rank votes for a block when each parameter has had as many gradients as in any step before.

    With all votes in, the block is averaged. One that gets more after a vote is reopened, and left to the step.
    """

    def __init__(self, lane: Lane, averager: Averager, schedule: Schedule, parallel: Parallel) -> None:
        self._lane, self._averager, self._schedule, self._parallel = lane, averager, schedule, parallel
        self._vote_job, self._reopen_job = schedule.add(self._count_votes), schedule.add(self._reopen)
        self._arrivals, self._usual = np.zeros((2, len(lane.layout.places)), np.int64)
        self._votes: dict[int, int] = {}
        self._own_votes: set[int] = set()
        self._wants_own = False  # whether the user's code looks at this rank's own gradients
        self.is_on = True
        gradient_hooks.after_accumulation(lane.settings.params, self._after_gradient)

    def before_gradient(self, index: int) -> None:
        if (block := self._lane.layout.places[index].block) in self._own_votes:
            self._schedule.ask(self._reopen_job(block))

    def keep_local(self, index: int) -> None:
        """The user's code touches a gradient that the stock trainer would not have averaged yet."""
        self._wants_own = True
        block = self._lane.layout.places[index].block
        if block in self._own_votes and not self._averager.is_local(block):
            raise RuntimeError(
                f"The gradient of {self._lane.settings.params[index].name} was touched under no_sync, and has been "
                "averaged already. Touch it in on_optimizer_begin, or in every step from the first on."
            )

    def end_pass(self) -> None:
        """On all ranks, before another backward pass or the step."""
        self._votes.clear()
        self._own_votes.clear()

    def cleared(self) -> None:
        np.maximum(self._usual, self._arrivals, self._usual)
        self._arrivals[:] = 0
        self.end_pass()

    def _after_gradient(self, index: int) -> None:
        self._arrivals[index] += 1
        if not self.is_on or self._arrivals[index] != self._usual[index]:
            return
        block = self._lane.layout.blocks[self._lane.layout.places[index].block]
        if (self._arrivals[block.params] != self._usual[block.params]).any():
            return
        if not (self._wants_own and self._parallel.syncing.is_local) and self._lane.gradients.gather_block(
            block.params
        ):
            self._own_votes.add(block.number)
            self._schedule.ask(self._vote_job(block.number))
            if not self._parallel.wrapped:  # a plain loop's scaler may read the gradients without our knowing
                backward.at_end(self._averager.finish)

    def _count_votes(self, request: Request, block: int) -> None:
        self._votes[block] = self._votes.get(block, 0) + request.askers
        if self._votes[block] == self._schedule.ranks.count:
            self._lane.gradients.gather_block(self._lane.layout.blocks[block].params)
            with devices.stage("reduce gradients"):
                self._averager.start(block)

    def _reopen(self, _: Request, block: int) -> None:
        self._votes[block] = -self._schedule.ranks.count
        self._own_votes.discard(block)
        self._averager.reopen(block)
