"""Work out the memory that each mode needs for a model, and the flags of the fastest that fits."""

import argparse
import json
import math
import re
import shlex
from typing import Any

from trainer_plugins.commands import CommandError, configs, modes, shapes
from trainer_plugins.log import size_text
from trainer_plugins.planning import footprint
from trainer_plugins.planning.placement import DEFAULT_BUCKET_MB
from trainer_plugins.planning.planner import plan

_UNITS = {"": 1, "B": 1} | {
    f"{letter}{ending}": base**power
    for power, letter in enumerate("KMGT", 1)
    for ending, base in (("", 1000), ("B", 1000), ("IB", 1024))
}
_PRECISIONS = {"bf16": ["--bf16", "--fp16_opt_level", "O2"], "fp16": ["--fp16", "--fp16_opt_level", "O2"], "fp32": []}
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_LEFT_OUT = [
    "activations and logits, which grow with the batch and the sequence (keep room for them with --reserve)",
    "the driver's context, library workspaces, buffers of collectives and the allocator's fragmentation",
    "the host memory of Python, the data, and loading or saving a checkpoint, and the disk space of checkpoints",
    "a model that is loaded in fp32 before the trainer casts it, and the fp32 gradients of --amp_master_grad",
    "the savings of LoRA and frozen layers, and any optimizer but AdamW",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face hub, a config.json, or its folder")
    add("--device-memory", type=_size, required=True, metavar="SIZE", help="of one device, such as 24GB or 80GiB")
    add("--host-memory", type=_size, metavar="SIZE", help="of one machine (default: no limit)")
    add("--reserve", type=_size, default=0, metavar="SIZE", help="device memory to leave for activations (default: 0)")
    add("--ranks", type=_count, default=1, metavar="N", help="the number of devices in all (default: 1)")
    add("--machines", type=_count, default=1, metavar="N", help="over which the ranks are spread (default: 1)")
    add("--dtype", choices=_PRECISIONS, default="bf16", help="bf16 and fp16 are at level O2 (default: bf16)")
    add("--accumulation", type=_count, default=1, metavar="N", help="backward passes a step (default: 1)")
    add(
        "--bucket-mb",
        type=_megabytes,
        default=DEFAULT_BUCKET_MB,
        metavar="MIB",
        help="--optimizer_bucket_mb (default: 32)",
    )
    add("--offload-dir", default="offload", metavar="PATH", help="for the flags of a mode with state on disk")
    parser.epilog = "Exits with 0 if a mode fits, 1 if none does, and 2 for bad input."


def run(options: argparse.Namespace) -> int:
    if options.ranks % options.machines:
        raise CommandError(f"--ranks {options.ranks} counts all devices, so it has to be a multiple of --machines.")
    shape = shapes.of(configs.read(options.model))
    rows = [_row(shape, mode, options) for mode in modes.fastest_first(options.ranks)]
    settings = ("model", "dtype", "ranks", "machines", "device_memory", "host_memory", "reserve")
    report = {
        **{name: getattr(options, name) for name in settings},
        "model_type": shape.family,
        "parameters": shape.parameters,
        "buffer_bytes": shape.buffer_bytes,
        "modes": rows,
        "fastest": next((row for row in rows if row["fits"]), None),
        "left_out": _LEFT_OUT,
    }
    print(json.dumps(report, indent=2) if options.json else _text(report))
    return 0 if report["fastest"] else 1


def _row(shape: shapes.Shape, mode: modes.Mode, options: argparse.Namespace) -> dict[str, Any]:
    placement = mode.placement(
        ranks=options.ranks,
        bucket_mb=options.bucket_mb,
        accumulates=options.accumulation > 1,
        directory=options.offload_dir or "offload",
    )
    device, host, disk = footprint.peak(plan(shape.specs(_DTYPES[options.dtype]), placement))
    device += shape.buffer_bytes
    neighbours = options.ranks // options.machines
    exceeded = {
        "device": device + options.reserve > options.device_memory,
        "host": options.host_memory is not None and host * neighbours > options.host_memory,
    }
    flags = _PRECISIONS[options.dtype] + mode.flags(options.offload_dir)
    if options.accumulation > 1:
        flags += ["--gradient_accumulation_steps", str(options.accumulation)]
    if options.bucket_mb != DEFAULT_BUCKET_MB:
        flags += ["--optimizer_bucket_mb", f"{options.bucket_mb:g}"]
    return {
        "name": mode.name,
        "device_bytes": device,
        "host_bytes": host * neighbours,
        "disk_bytes": disk * neighbours,
        "fits": not any(exceeded.values()),
        "exceeds": [name for name, over in exceeded.items() if over],
        "flags": flags,
    }


def _text(report: dict[str, Any]) -> str:
    host = "no limit" if report["host_memory"] is None else size_text(report["host_memory"])
    columns = "{:<44}{:>12}{:>9}{:>12}{:>12}  {}".format
    lines = [
        f"{report['model']}: {report['model_type']}, {report['parameters']:,} parameters, {report['dtype']}, AdamW, "
        f"{report['ranks']} rank(s)",
        f"Limits: {size_text(report['device_memory'])} a device, of which {size_text(report['reserve'])} reserved; "
        f"host: {host}. Host and disk figures are for one machine.",
        "",
        columns("Mode, fastest first", "Device", "B/param", "Host", "Disk", "Fits"),
    ]
    for row in report["modes"]:
        device, *others = (size_text(row[key]) if row[key] else "-" for key in row if key.endswith("_bytes"))
        fits = "yes" if row["fits"] else f"no: {' and '.join(row['exceeds'])}"
        lines.append(columns(row["name"], device, f"{row['device_bytes'] / report['parameters']:.2f}", *others, fits))
    if report["buffer_bytes"]:
        lines.append(f"Each device figure includes {size_text(report['buffer_bytes'])} of rotary tables.")
    return "\n".join([*lines, "", _advice(report), "", "Left out:", *(f"- {item}" for item in report["left_out"])])


def _advice(report: dict[str, Any]) -> str:
    if best := report["fastest"]:
        spare = size_text(report["device_memory"] - best["device_bytes"])
        flags = shlex.join(best["flags"]) or "(no flags)"
        return f"The fastest that fits is {best['name']}, which leaves {spare} on the device:\n  {flags}"
    device = min(row["device_bytes"] for row in report["modes"]) + report["reserve"]
    hosts = [row["host_bytes"] for row in report["modes"] if row["exceeds"] == ["host"]]
    if hosts:
        return f"No mode fits. With this device, the host needs {size_text(min(hosts))} or more."
    return f"No mode fits. A device needs {size_text(device)} or more; or train adapters, such as LoRA."


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?([A-Z]*)", text.strip().upper())
    # A bare number is far more often a forgotten unit than a count of so few bytes.
    if not match or match[2] not in _UNITS or (not match[2] and 0 < float(match[1]) < 2**16):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size. Write one with its unit, such as 24GB or 22.5GiB.")
    return int(float(match[1]) * _UNITS[match[2]])


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more.")
    return int(text)


def _megabytes(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of MiB, such as 32.")
    return float(text)
