"""Held-out results with 16 and 8 bits of state, beside 32 on the same seed and data. It draws their curves."""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks.contenders import emulated
from benchmarks.report import Table
from benchmarks.settings import Settings

STOCK = 0  # no flag. Its distance from 32 bits is what the last bit of a rounding does to a run
BITS, POINTS, PICTURE = (32, STOCK, 16, 8), 5, Path("docs/quality.png")
Curves = dict[str, list[float]]  # by metric, at even intervals


class Task(NamedTuple):
    name: str
    example: str | None
    steps: int
    seeds: tuple[int, ...]
    tolerance: float
    options: tuple[str, ...] = ()


TASKS = [
    Task("Small Llama from scratch", None, 1000, (1, 2, 3, 4, 5, 6), 0.01),
    Task("SmolLM2-135M", "finetune_causal_lm.py", 100, (1,), 0.005, ("--sequence_length=64",)),
    Task("DistilBERT classifier", "classify_text.py", 60, (1, 2, 3), 0.005, ("--sequence_length=32",)),
]


def name_of(bits: int) -> str:
    return "stock" if bits == STOCK else f"{bits} bits"


def curves(task: Task, bits: int, seed: int, settings: Settings) -> Curves:
    own = {"offload_optimizer": True, "offload_state_bits": bits} if bits != STOCK else {}
    if task.example is None:
        job = {"flags": own, "seed": seed, "steps": task.steps}
        return {"loss": emulated.call("learning:curve", settings.output / "quality.log", **job)}
    with tempfile.TemporaryDirectory() as folder:
        flags = {"output_dir": folder, "seed": seed, "max_steps": task.steps}
        flags |= {"evaluation_strategy": "steps", "eval_steps": task.steps // POINTS, **own}
        argv = [sys.executable, f"examples/{task.example}", *task.options]
        argv += [f"--{name}={value}" for name, value in flags.items()]
        one_core = os.environ | {"LOKY_MAX_CPU_COUNT": "1"}
        limit = emulated.TIME_LIMIT_SECONDS
        log = subprocess.run(argv, env=one_core, capture_output=True, text=True, check=True, timeout=limit).stderr
    # The trainer keeps no history of its logs. Its progress bar shows those of the evaluations in training.
    found = {name: re.findall(rf"eval_{name}: ([^,]+),", log) for name in ("loss", "accuracy")}
    return {name: list(map(float, values)) for name, values in found.items() if values}


def run(settings: Settings) -> Table:
    table = Table("Held-out results with `--offload_state_bits`, in fp32 on the CPU")
    jobs = [(task, bits, seed) for task in TASKS for bits, seed in product(BITS, task.seeds)]
    with ThreadPoolExecutor(settings.threads) as pool:
        found = dict(zip(jobs, pool.map(lambda job: curves(*job, settings), jobs), strict=True))
    for task, bits in product(TASKS, BITS):
        ours, exact = ([found[task, width, seed] for seed in task.seeds] for width in (bits, 32))
        changes = [one["loss"][-1] / other["loss"][-1] - 1 for one, other in zip(ours, exact, strict=True)]
        accuracies, spread = ([one["accuracy"][-1] for one in runs if "accuracy" in one] for runs in (ours, exact))
        is_met = abs(mean(changes)) <= task.tolerance and (not spread or min(spread) <= mean(accuracies) <= max(spread))
        table.rows.append(
            {
                "Task": task.name,
                "State": name_of(bits),
                "Loss, mean": f"{mean(one['loss'][-1] for one in ours):.4f}",
                "Beside 32 bits, by seed": ", ".join(f"{change:+.2%}" for change in changes) * (bits != 32),
                "Accuracy, by seed": ", ".join(f"{accuracy:.3f}" for accuracy in accuracies),
                "Result of the mean": ("met" if is_met else "**missed**") * (bits not in (32, STOCK)),
            }
        )
        table.measurements.append({"Task": task.name, "Bits": bits, "curves": ours})
    draw(found)
    return table


def draw(found: dict[tuple[Task, int, int], Curves]) -> None:
    figure = Figure(figsize=(11, 3), layout="constrained")
    for task, axes in zip(TASKS, figure.subplots(1, len(TASKS)), strict=True):
        steps = [task.steps * (point + 1) // POINTS for point in range(POINTS)]
        for bits, style in zip(BITS, ("-o", "-.x", "--s", ":^"), strict=True):
            losses = zip(*(found[task, bits, seed]["loss"] for seed in task.seeds), strict=True)
            axes.plot(steps, list(map(mean, losses)), style, markersize=4, label=name_of(bits))
        axes.set(title=task.name, xlabel="step", ylabel="held-out loss, mean of the seeds")
        axes.legend(frameon=False)
    figure.savefig(PICTURE, dpi=110)
