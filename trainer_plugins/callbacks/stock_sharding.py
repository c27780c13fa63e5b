"""Runs a job's `--sharding` at the level of `--auto_dp` that does the same work."""

from pathlib import Path

from trainer_plugins.compat.paddle import collectives
from trainer_plugins.compat.trainers import fleet
from trainer_plugins.compat.trainers.trainer_types import Arguments
from trainer_plugins.foundation.log import logger

_LEVELS = {"stage1": 1, "stage2": 2, "stage3": 3}
_OFFLOAD = "offload"


def take_over(args: Arguments) -> str | None:
    """Changes arguments that the stock class has not completed yet. Returns the `--sharding` that is now ours to do.

    Fleet keeps what our step does not get in the way of: every stage if the step is stock's, and stage 1 unless
    `--auto_dp` is asked for. A value that is not understood is left for the stock class to refuse.
    """
    words = fleet.sharding_words(args)
    stages, asked = [word for word in words if word != _OFFLOAD], " ".join(words)
    if len(stages) != 1 or not (level := _LEVELS.get(stages[0])):
        return None
    if not (args.auto_dp or (level > 1 and (args.offload_optimizer or args.flatten_param_grads))):
        return None
    ranks, degree, tuning = collectives.world_size(), fleet.sharding_degree(args), fleet.sharding_tuning(args)
    fleet.turn_sharding_off(args)
    if ranks == 1 or degree == 1:
        logger.info("--sharding %s has no effect on %s.", asked, "one card" if ranks == 1 else "groups of one rank")
        return None
    if others := fleet.modes(args, None):
        raise ValueError(
            f"With the flags of trainer_plugins, --sharding {asked} runs as --auto_dp, which cannot be combined with "
            f"{others[0]}. Remove {others[0]}, or use --sharding stage1 without --auto_dp."
        )
    notes = []
    if args.auto_dp_sharding_level not in (0, level):
        notes.append("The level that was given goes before the stage.")
    if degree not in (None, ranks):
        notes.append(f"It shards over all {ranks} ranks, not groups of {degree}, which changes no result.")
    args.auto_dp, args.auto_dp_sharding_level = True, args.auto_dp_sharding_level or level
    flags = ["--auto_dp", f"--auto_dp_sharding_level {args.auto_dp_sharding_level}"]
    if _OFFLOAD in words:
        args.offload_optimizer = True
        flags.append("--offload_optimizer")
    if fleet.RELEASE_GRADS in tuning:  # the one that changes a result: that of a parameter which a step leaves idle
        args.release_grads = True
        flags.append("--release_grads")
    if unused := [word for word in tuning if word != fleet.RELEASE_GRADS]:
        notes.append(f"What only tunes fleet's sharding is not used: {', '.join(unused)}.")
    logger.info(" ".join([f"--sharding {asked} runs as {' '.join(flags)}.", *notes]))
    return asked


def refuse_state_in_parts(checkpoint: Path) -> None:
    """For a run that fleet does not shard, whose trainer would only say that it finds no state."""
    if part := min(checkpoint.glob(fleet.STATE_PARTS), default=None):
        raise ValueError(
            f"{checkpoint} has the optimizer's state in a file for each rank, such as {part.name}, which only the "
            "trainer's own --sharding reads. Resume it without the flags of trainer_plugins, or add "
            "--ignore_load_lr_and_optim to take the weights alone."
        )
