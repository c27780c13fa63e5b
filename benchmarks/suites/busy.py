"""A simulation: the share of a step in which the card multiplies matrices, beside its bound."""

import json
import subprocess
import sys
from typing import Any, NamedTuple

from benchmarks.contenders import emulated
from benchmarks.report import Table
from benchmarks.settings import Settings

# By the number of ranks, which share this machine's cores. At these, a slow machine's Python no longer shows.
STRETCH = {1: 900, 4: 4500}

DEEP_LLAMA = {"model_type": "llama", "vocab_size": 512, "hidden_size": 256, "intermediate_size": 688}
DEEP_LLAMA |= {"num_hidden_layers": 32, "num_attention_heads": 4, "max_position_embeddings": 256}


class Mode(NamedTuple):
    name: str
    in_plan: str
    flags: dict[str, Any]
    micro_batches: int
    target: float
    bound: float
    ranks: int = 1
    lora: bool = False


def level(number: int, target: float, bound: float) -> Mode:
    flags = {"auto_dp": True, "auto_dp_sharding_level": number}
    return Mode(f"`--auto_dp` level {number}, 4 ranks", f"level {number}", flags, 1, target, bound, ranks=4)


STREAMED = {"offload_parameters": True, "offload_activations": True}
COMPACT = STREAMED | {"offload_state_bits": 8}
GRADIENTS = {"offload_optimizer": True, "offload_gradients": True}
MODES = [
    Mode("`--offload_optimizer`", "offload", {"offload_optimizer": True}, 4, 0.77, 0.81),
    Mode("with `--offload_gradients`", "offload + gradients", GRADIENTS, 4, 0.75, 0.80),
    level(0, 0.94, 0.99),
    level(1, 0.84, 0.89),
    level(2, 0.84, 0.89),
    level(3, 0.92, 0.99),
    Mode("weights and activations streamed", "parameters", STREAMED, 4, 0.80, 0.84),
    Mode("LoRA on a streamed base", "parameters", STREAMED, 4, 0.95, 1.0, lora=True),
    Mode("streamed, 8 bits", "parameters", COMPACT, 4, 0.90, 0.95),
    Mode("streamed, 8 bits", "parameters", COMPACT, 1, 0.80, 0.87),
]


def timed(mode: Mode, settings: Settings) -> dict[str, list[float]]:
    stretch = STRETCH[mode.ranks] * (4 // mode.micro_batches if mode.ranks == 1 else 1)
    job = {"flags": mode.flags, "micro_batches": mode.micro_batches, "lora": mode.lora, "stretch": stretch}
    log = settings.output / "busy.log"
    return emulated.call("reference_job:time_steps", log, ranks=mode.ranks, steps=1, **job)


def planned_seconds(mode: Mode, settings: Settings) -> float:
    """What the command estimates, at its default speeds."""
    config = settings.output / "deep_llama.json"
    config.write_text(json.dumps(DEEP_LLAMA))
    options = ["--device-memory=1TB", "--sequence-length=1", "--batch-size=8192", "--bucket-mb=0.25", "--json"]
    options += [f"--ranks={mode.ranks}", f"--accumulation={mode.micro_batches}", *["--lora-rank=2"] * mode.lora]
    options += [f"--state-bits={mode.flags.get('offload_state_bits', 32)}"]
    argv = [sys.executable, "-m", "trainer_plugins", "plan", config, *options]
    rows = json.loads(subprocess.run(argv, capture_output=True, check=True).stdout)["modes"]
    return next(row["step_seconds"] for row in rows if row["name"] == f"{mode.in_plan} + recompute")


def run(settings: Settings) -> Table:
    table = Table("Simulation: the busy share of the reference job")
    for mode in MODES:
        found = timed(mode, settings)
        (share,), error = found["shares"], planned_seconds(mode, settings) / found["seconds"][0] - 1
        table.rows.append(
            {
                "Mode": mode.name,
                "Micro-batches": str(mode.micro_batches),
                "Busy share": f"{share:.3f}",
                "Bound on paper": f"{mode.bound:.2f}",
                "Error of `plan`'s step time": f"{error:+.1%}",
                "Target": f"{mode.target:.2f}",
                "Result": "met" if share >= mode.target else "**missed**",
            }
        )
        table.measurements.append({"Mode": mode.name, **found, "plan_error": error})
    return table
