"""A simulation: the share of a step in which the card multiplies matrices, beside its bound."""

import json
import subprocess
import sys
from typing import Any, NamedTuple

from benchmarks.contenders import emulated
from benchmarks.report import Table
from benchmarks.settings import Settings

# A row takes two or three stretched steps, so a stretch is as small as keeps real Python and arithmetic from showing.
# It is set by the seconds that a step's products last. An update that no pass covers really takes up to a second, or
# two on four ranks, which share this machine's cores. And at 2 s a micro-batch, a layer's forward pass has 15 ms,
# in which a core can really run it. A row then takes about 2 minutes, or 3 with four ranks or with 16 micro-batches.
STREAMED_STEP_SECONDS, STEP_SECONDS, FOUR_RANKS_STEP_SECONDS = 30, 46, 58
MICRO_BATCH_SECONDS = 2
FORWARD_SECONDS_A_TOKEN = 2 * 25.5e6 / 130e12  # of the deep Llama's products
PYTHON_MAY_COST = 0.05  # of the busy share
LAUNCHING_RANKS = 2  # more would wait for this machine's cores, which would count as Python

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
    tokens: int = 8192  # of a micro-batch

    @property
    def label(self) -> str:
        """What `--rows` selects from."""
        return f"{self.name}, {self.micro_batches} of {self.tokens}"

    @property
    def stretch(self) -> int:
        passes = 3 if self.lora else 4  # forward, again for recompute, and the gradients of inputs and of weights
        products = passes * self.micro_batches * self.tokens * FORWARD_SECONDS_A_TOKEN
        on_one_rank = STREAMED_STEP_SECONDS if self.flags.get("offload_parameters") else STEP_SECONDS
        seconds = on_one_rank if self.ranks == 1 else FOUR_RANKS_STEP_SECONDS
        return round(max(seconds, MICRO_BATCH_SECONDS * self.micro_batches) / products)


def level(number: int, target: float, bound: float) -> Mode:
    flags = {"auto_dp": True, "auto_dp_sharding_level": number}
    return Mode(f"`--auto_dp` level {number}, 4 ranks", f"level {number}", flags, 1, target, bound, ranks=4)


STREAMED = {"offload_parameters": True, "offload_activations": True}
COMPACT = STREAMED | {"offload_state_bits": 8}
ROUNDED = STREAMED | {"offload_frozen_bits": 4}
GRADIENTS = {"offload_optimizer": True, "offload_gradients": True}
MODES = [
    Mode("`--offload_optimizer`", "offload", {"offload_optimizer": True}, 4, 0.77, 0.81),
    Mode("with `--offload_gradients`", "offload + gradients", GRADIENTS, 4, 0.75, 0.80),
    level(0, 0.94, 0.99),
    level(1, 0.84, 0.89),
    level(2, 0.84, 0.89),
    level(3, 0.92, 0.99),
    Mode("weights and activations streamed", "parameters", STREAMED, 4, 0.95, 1.0),
    Mode("weights and activations streamed", "parameters", STREAMED, 16, 0.90, 0.95, tokens=1024),
    Mode("LoRA on a streamed base", "parameters", STREAMED, 4, 0.95, 1.0, lora=True),
    Mode("LoRA on a streamed base", "parameters", STREAMED, 8, 0.85, 0.92, lora=True, tokens=512),
    Mode("LoRA on a base of 4 bits", "parameters", ROUNDED, 1, 0.60, 0.67, lora=True, tokens=1024),
    Mode("streamed, 8 bits", "parameters", COMPACT, 4, 0.90, 1.0),
    Mode("streamed, 8 bits", "parameters", COMPACT, 1, 0.80, 0.87),
]


def timed(mode: Mode, settings: Settings) -> dict[str, Any]:
    """Two steps: the first hides Python, and the second is charged for it."""
    job = {"flags": mode.flags, "micro_batches": mode.micro_batches, "lora": mode.lora, "tokens": mode.tokens}
    log = settings.output / "busy.log"
    python = emulated.call("reference_job:launch_seconds", log, ranks=min(mode.ranks, LAUNCHING_RANKS), **job)
    job |= {"stretch": mode.stretch, "python": python}
    return job | emulated.call("reference_job:time_steps", log, ranks=mode.ranks, **job)


def planned_seconds(mode: Mode, settings: Settings) -> float:
    """What the command estimates, at its default speeds."""
    config = settings.output / "deep_llama.json"
    config.write_text(json.dumps(DEEP_LLAMA))
    options = ["--device-memory=1TB", "--sequence-length=1", f"--batch-size={mode.tokens}", "--bucket-mb=0.25"]
    options += [f"--ranks={mode.ranks}", f"--accumulation={mode.micro_batches}", *["--lora-rank=2"] * mode.lora]
    options += [f"--state-bits={mode.flags.get('offload_state_bits', 32)}"]
    options += [f"--frozen-bits={bits}"] if (bits := mode.flags.get("offload_frozen_bits")) else []
    argv = [sys.executable, "-m", "trainer_plugins", "plan", config, "--json", *options]
    rows = json.loads(subprocess.run(argv, capture_output=True, check=True).stdout)["modes"]
    return next(row["step_seconds"] for row in rows if row["name"] == f"{mode.in_plan} + recompute")


def run(settings: Settings) -> Table:
    table = Table("Simulation: the busy share of the reference job")
    for mode in (mode for mode in MODES if settings.selects(mode.label)):
        found = timed(mode, settings)
        (share, charged), error = found["shares"], planned_seconds(mode, settings) / found["seconds"][0] - 1
        python = found["python"]
        table.rows.append(
            {
                "Mode": mode.name,
                "Micro-batches": f"{mode.micro_batches} of {mode.tokens:,}",
                "Busy share": f"{share:.3f}",
                "Bound on paper": f"{mode.bound:.2f}",
                "Error of `plan`'s step time": f"{error:+.1%}",
                "Target": f"{mode.target:.2f}",
                "Result": _verdict(share >= mode.target),
                "Python of a layer, ms": f"{1000 * python['forward']:.1f} + {1000 * python['backward']:.1f}",
                "Share with Python": f"{charged:.3f}",
                f"Within {PYTHON_MAY_COST}": _verdict(share - charged <= PYTHON_MAY_COST),
            }
        )
        table.measurements.append({"Mode": mode.name, **found, "plan_error": error})
    return table


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"
