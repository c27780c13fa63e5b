"""`--offload_activations`, which needs nothing of the optimizer."""

from paddle.nn import Layer

from trainer_plugins.callbacks import master_gradients, preferences
from trainer_plugins.compat.paddle.optimizers import AnyOptimizer
from trainer_plugins.compat.trainers import trainers
from trainer_plugins.compat.trainers.trainer_types import Arguments, Control, State
from trainer_plugins.compat.trainers.trainers import TrainerCallback
from trainer_plugins.foundation.log import logger
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.memory.link import Link
from trainer_plugins.runtime.activations import offload_activations
from trainer_plugins.training import long_sequences, preemption
from trainer_plugins.training.run import run_of


class ActivationsCallback(TrainerCallback):
    def __init__(self) -> None:
        self._patches = Patches()

    def on_init_end(self, args: Arguments, state: State, control: Control, **kwargs: object) -> None:
        if caller := trainers.calling(state):
            long_sequences.serve_evaluations(caller.owner, self)
            preferences.serve(caller.owner)

    def on_train_begin(
        self,
        args: Arguments,
        state: State,
        control: Control,
        model: Layer = None,
        optimizer: AnyOptimizer = None,
        **kwargs: object,
    ) -> None:
        self._patches.undo()
        if loop := trainers.calling(state):
            long_sequences.serve(loop.owner, self._patches)
            long_sequences.serve_evaluations(loop.owner, self)
        link = run.link if (run := run_of(optimizer)) else Link(int(args.optimizer_bucket_mb * 2**20))
        if offload_activations(model, link, self._patches):
            logger.info("--offload_activations: what the backward pass needs waits in host memory.")
        elif not link.remote:
            logger.info("--offload_activations: on the CPU there is nothing to move.")
        preemption.begin(loop)

    def on_step_begin(self, args: Arguments, state: State, control: Control, **kwargs: object) -> None:
        master_gradients.unscale_without_a_step(args, state, self._patches)

    def on_train_end(self, args: Arguments, state: State, control: Control, **kwargs: object) -> None:
        self._patches.undo()
        preemption.end(state)
