"""Master gradients in fp16, for the flags that leave the optimizer's own step in place."""

from trainer_plugins.compat.paddle import scalers
from trainer_plugins.compat.trainers import trainers
from trainer_plugins.compat.trainers.trainer_types import Arguments, State
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.training.run import run_of


def unscale_without_a_step(args: Arguments, state: State, patches: Patches) -> None:
    """Call it as a step begins, when all callbacks have started. See Note [Master gradients under a loss scaler]."""
    if getattr(args, "amp_master_grad", False) and (loop := trainers.calling(state)):
        trainer = loop.owner
        if trainer.do_grad_scaling and run_of(trainer.optimizer) is None:
            scalers.show_main_grads(trainer.scaler, patches)
