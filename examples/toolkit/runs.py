"""What every trainer example does first and last."""

import resource
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import joblib
import paddle
from paddlenlp.trainer import PdArgumentParser, set_seed
from paddlenlp.utils.log import logger

from toolkit.files import DataError
from toolkit.seeds import SeedByProgress
from trainer_plugins import Trainer, TrainingArguments


def start(defaults: list[str], *argument_classes: type) -> tuple[Any, ...]:
    """Parses the command line over `defaults` and sets Paddle up. The trainer's arguments come last."""
    common = [
        f"--device={paddle.get_device().split(':')[0]}",
        "--warmup_ratio=0.1",
        "--save_total_limit=2",
        "--report_to=none",
    ]
    if any(flag.startswith("--num_train_epochs") for flag in sys.argv[1:]):  # a default --max_steps would beat it
        defaults = [flag for flag in defaults if not flag.startswith("--max_steps")]
    parser = PdArgumentParser((*argument_classes, TrainingArguments))
    *others, args = parser.parse_args_into_dataclasses(common + defaults + sys.argv[1:])
    checkpoint = args.resume_from_checkpoint
    if checkpoint and not (Path(checkpoint) / "trainer_state.json").is_file():
        parser.exit(2, f"{checkpoint} is no checkpoint. Name a checkpoint-N folder that --save_steps wrote.\n")
    logger.set_level("INFO")
    paddle.set_device(args.device)
    # Paddle computes on one core unless it is told otherwise.
    paddle.base.core.set_num_threads(max(1, joblib.cpu_count() // args.world_size))
    set_seed(args.seed)
    return (*others, args)


def train(trainer: Trainer, *metrics: str) -> str:
    """Trains or resumes, and describes the held-out metrics of the model as it was loaded and as it is now."""
    trainer.add_callback(SeedByProgress())
    if not trainer.eval_dataset:
        result = trainer.train(resume_from_checkpoint=trainer.args.resume_from_checkpoint)
        return f"\nTraining loss: {result.training_loss:.3f}"
    before = trainer.evaluate()
    trainer.train(resume_from_checkpoint=trainer.args.resume_from_checkpoint)
    after = trainer.evaluate()
    return "".join(
        f"\nHeld-out {name}: {before[f'eval_{name}']:.3f} before, {after[f'eval_{name}']:.3f} after" for name in metrics
    )


def peak_memory(device: str) -> str:
    if device == "cpu":
        unit = 1 if sys.platform == "darwin" else 1024
        return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30:.2f} GiB in this process"
    index = int(paddle.get_device().split(":")[1])
    return f"{paddle.device.max_memory_allocated(index) / 2**30:.2f} GiB on {paddle.get_device()}"


def run(main: Callable[[], None]) -> None:
    """A fault in the data ends with its message, not with a traceback."""
    try:
        main()
    except DataError as error:
        sys.exit(str(error))
