"""Draws the README's chart from the results of three suites, and the other pictures from a suite each."""

import json
import statistics
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

SUITES = ("capacity", "offload", "compact")
OURS, OTHERS = "#1f6fb4", "#9aa0a6"
MODES = {
    "stock": "stock",
    "`--offload_optimizer`": "--offload_optimizer",
    "`--offload_optimizer --offload_gradients`": "+ --offload_gradients",
    "`--offload_parameters --offload_activations`": "--offload_parameters\n--offload_activations",
}
RIVALS = {
    "stock AdamW": "stock AdamW",
    "DeepSpeedCPUAdam": "DeepSpeed",
    "DeepSpeed's norm, scale, step and cast": "DeepSpeed",
    "DeepSpeed with scale and cast folded in": "DeepSpeed, folded",
}


STEP_ROWS = ("uploads", "compute", "downloads", "update", "disk")
STEP_COLORS = {
    "forward": ("#8fc1e8", "forward pass"),
    "backward": (OURS, "backward pass"),
    "weights": ("#e8912d", "weights"),
    "activations": ("#57a773", "activations"),
    "gradients": ("#c8453b", "gradients"),
    "norms": ("#c7a8dc", "norms"),
    "state": ("#7b4ea3", "optimizer"),
}


def draw(results: Path, target: Path) -> None:
    capacity, offload, compact = (json.loads((results / f"{name}.json").read_text()) for name in SUITES)
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    memory, time = figure.subplots(1, 2, width_ratios=(2, 3))

    peaks = {
        MODES[m["Mode"]]: m["small_llama_peak_bytes_per_parameter"]
        for m in capacity["measurements"]
        if m["Mode"] in MODES
    }
    memory.bar_label(
        memory.barh(list(peaks), list(peaks.values()), 0.6, color=[OTHERS, *[OURS] * 3]), fmt="%.2f", padding=3
    )
    memory.set_title("Peak device bytes a parameter\n(bf16 O2, emulated accelerator)", fontsize=11)

    size = offload["measurements"][-1]["Parameters"]
    races = [m for m in offload["measurements"] if m["Parameters"] == size and m["Beside"] in RIVALS]
    races += [m for m in compact["measurements"] if m["Parameters"] == size and m["Beside"] in RIVALS]
    for side, shift, color, label in (
        ("theirs", -0.2, OTHERS, "the other"),
        ("ours", 0.2, OURS, "--offload_optimizer"),
    ):
        values = [1000 * statistics.median(turn["seconds"] for turn in race[side]) for race in races]
        bars = time.barh([row + shift for row in range(len(races))], values, 0.38, color=color, label=label)
        time.bar_label(bars, fmt="%.0f", padding=3)
    names = [f"{RIVALS[race['Beside']]} ({race['Step']})\nbeside our {race.get('Bits', 32)} bits" for race in races]
    time.set_yticks(range(len(races)), names, fontsize=9)
    time.set_title(f"Optimizer step on the CPU, ms, {size} parameters\n{offload['machine']}", fontsize=10)
    time.legend(frameon=False, loc="lower right")

    for axes in (memory, time):
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(target, dpi=110)


def draw_long_sequences(results: Path, target: Path) -> None:
    points = json.loads((results / "long_sequences.json").read_text())["measurements"]
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes, tokens, job = figure.subplots(), [point["tokens"] for point in points], points[0]
    for key, color, label in (
        ("stock_bytes", OTHERS, "stock"),
        ("our_bytes", OURS, f"--offload_parameters --offload_activations, in {job['cap_bytes'] >> 20} MiB"),
    ):
        sizes = [point[key] / 2**20 for point in points]
        axes.plot(tokens, sizes, "o-", color=color, label=label)
        for place in zip(tokens, sizes, strict=True):
            axes.annotate(f"{place[1]:.0f}", place, (0, 7), textcoords="offset points", ha="center")
    axes.set_title(
        f"Peak device memory, MiB: a Llama of {job['num_hidden_layers']} layers, width {job['hidden_size']}, "
        f"{job['vocab_size']:,} words\n(bf16 O2, flash attention, --recompute, emulated accelerator)",
        fontsize=11,
    )
    axes.set_xticks(tokens, [f"{count:,}" for count in tokens])
    axes.set_xlabel("Tokens in a row")
    axes.margins(y=0.12)
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False, loc="upper left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(target, dpi=110)


def draw_step(trace: Path, target: Path) -> None:
    """From a file of `--offload_trace`."""
    spans = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    length = max(span["ts"] + span["dur"] for span in spans) / 100
    rows = [row for row in STEP_ROWS if any(span["cat"] == row for span in spans)]
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    axes, legend = figure.subplots(), {}
    for span in (span for span in spans if span["cat"] in rows):
        color, label = STEP_COLORS.get(span["name"], (OTHERS, "other"))
        legend[label] = color
        edge = {"edgecolor": "white", "linewidth": 0.6 if span["dur"] > 0.7 * length else 0}
        axes.barh(rows.index(span["cat"]), span["dur"] / length, 0.7, span["ts"] / length, color=color, **edge)
    labels = [label for _, label in (*STEP_COLORS.values(), (OTHERS, "other")) if label in legend]
    handles = [Patch(color=legend[label], label=label) for label in labels]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    axes.set_title(
        "Simulation: one step of a Llama with --offload_parameters --offload_activations --recompute\n"
        "(drawn from --offload_trace on the timed emulated accelerator; the update is that of the step before)",
        fontsize=11,
    )
    axes.set_yticks(range(len(rows)), rows)
    axes.set_xlim(0, 100)
    axes.set_xlabel("Per cent of the step")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(target, dpi=110)
