"""A simulation: whether the log names what limits a job, and whether its advice gains what it says."""

from typing import Any, NamedTuple

from benchmarks.contenders import emulated
from benchmarks.report import Table
from benchmarks.settings import Settings

TOLERANCE = 0.15  # of the gain
MIB = 2**20
OFFLOADED = {"offload_optimizer": True}


class Job(NamedTuple):
    name: str
    cause: str  # that it is built to have
    cap: int | None  # with one, the job does not fit whole
    options: dict[str, Any]


# The speeds are the reference job's. They are stretched until a step lasts about 3 s, beside which real Python is
# small. Where Python is to be the limit it is the real one, and they are stretched less.
JOBS = [
    Job(
        "recompute, 32,768 tokens",
        "the card",
        16 * MIB,
        {"flags": OFFLOADED | {"recompute": True}, "tokens": 32768, "stretch": 750},
    ),
    Job(
        "LoRA on a streamed base, 512 tokens",
        "the link",
        3 * MIB,
        {"flags": {"offload_parameters": True}, "lora": True, "tokens": 512, "stretch": 12000},
    ),
    Job(
        "state in RAM, 2,048 tokens",
        "the host's update",
        16 * MIB,
        {"flags": OFFLOADED, "tokens": 2048, "stretch": 2500},
    ),
    Job(
        "state on the disk, 16,384 tokens",
        "the disk",
        16 * MIB,
        {"flags": {"offload_dir": True}, "tokens": 16384, "stretch": 300},
    ),
    Job(
        "8 small micro-batches",
        "Python",
        24 * MIB,
        {"flags": OFFLOADED | {"gradient_accumulation_steps": 8}, "tokens": 8192, "stretch": 15, "timed_steps": 7},
    ),
    Job(
        "state in RAM that the card has room for",
        "the host's update",
        None,
        {"flags": OFFLOADED, "tokens": 4096, "stretch": 2500},
    ),
]


def run(settings: Settings) -> Table:
    table = Table("Simulation: what limits a job")
    for job in (job for job in JOBS if settings.selects(job.name)):
        found = emulated.call("watched_job:follow_the_advice", settings.output / "limits.log", job.cap, **job.options)
        real = found["after"] and found["after"]["speed"] / found["before"]["speed"]
        is_met = found["cause"] == job.cause and real and abs(found["gain"] / real - 1) <= TOLERANCE
        table.rows.append(
            {
                "Job": job.name,
                "Built to be limited by": job.cause,
                "The log names": found["cause"],
                "Busy share, said (booked)": f"{found['busy']:.2f} ({found['before']['busy']:.2f})",
                "Change": found["change"] or "none",
                "Gain, said": f"{found['gain']:.2f}x",
                "Gain, made": f"{real:.2f}x" if real else "",
                f"Right, and within {TOLERANCE:.0%}": "met" if is_met else "**missed**",
            }
        )
        table.measurements.append({"Job": job.name, **found})
    return table
