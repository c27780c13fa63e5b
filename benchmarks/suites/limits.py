"""A simulation: whether the log names what limits a job, and whether its advice gains what it says."""

from typing import Any, NamedTuple

from benchmarks.contenders import emulated
from benchmarks.report import Table
from benchmarks.settings import Settings

TOLERANCE = 0.15  # of the gain
MIB = 2**20
OFFLOADED, STREAMED = {"offload_optimizer": True}, {"offload_parameters": True}
ON_DISK = {"offload_dir": True, "optimizer_bucket_mb": 1}  # the job makes the folder
ACCUMULATED = OFFLOADED | {"gradient_accumulation_steps": 8}


class Job(NamedTuple):
    name: str
    cause: str  # that it is built to have
    flags: dict[str, Any]
    tokens: int  # of a micro-batch
    stretch: int
    cap: int | None = 16 * MIB  # with one, the job does not fit whole
    lora: bool = False
    timed_steps: int = 1


# The speeds are the reference job's. They are stretched until a step lasts about 3 s, beside which real Python is
# small. Where Python is to be the limit it is the real one, and they are stretched less.
JOBS = [
    Job("recompute, 131,072 tokens", "the card", OFFLOADED | {"recompute": True}, 131072, 280),
    Job("LoRA on a streamed base, 512 tokens", "the link", STREAMED, 512, 12000, cap=3 * MIB, lora=True),
    Job("state in RAM, 2,048 tokens", "the host's update", OFFLOADED, 2048, 2500),
    Job("state on the disk, 16,384 tokens", "the disk", ON_DISK, 16384, 350),
    Job("8 small micro-batches", "Python", ACCUMULATED, 8192, 25, cap=24 * MIB, timed_steps=15),
    Job("state in RAM that the card has room for", "the host's update", OFFLOADED, 4096, 1800, cap=None),
]


def run(settings: Settings) -> Table:
    table = Table("Simulation: what limits a job")
    for job in (job for job in JOBS if settings.selects(job.name)):
        options = {name: value for name, value in job._asdict().items() if name not in ("name", "cause")}
        found = emulated.call("watched_job:follow_the_advice", settings.output / "limits.log", **options)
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
