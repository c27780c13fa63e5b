"""Work out the memory and time that each mode needs for a model, and the flags of the fastest that fits."""

import argparse
import json
import math
import re
from dataclasses import replace
from functools import partial
from typing import Any

from trainer_plugins.commands import CommandError, base_bytes, counting, limits, modes, plan_text
from trainer_plugins.commands.estimates import ASSUMED_LENGTH, Job
from trainer_plugins.commands.longest import longest_sequence
from trainer_plugins.commands.modes import Mode
from trainer_plugins.commands.shapes import Shape
from trainer_plugins.foundation.sizes import parse_size
from trainer_plugins.planning import rounding, rounds
from trainer_plugins.planning.compact import BITS, EXACT
from trainer_plugins.planning.durations import Speeds
from trainer_plugins.planning.fitting import smallest_ratio
from trainer_plugins.planning.placement import DEFAULT_BUCKET_MB

_RESERVED_SHARE = 0.1
_SPEEDS = {  # by field: the option, its unit, and what it is the speed of
    "flops": ("--tflops", 1e12, "the card's matrix products, in TFLOP/s"),
    "link": ("--link-speed", 1e9, "copies between host and card, in GB/s each way"),
    "collectives": ("--collective-speed", 1e9, "what a rank sends to the others, in GB/s"),
    "host": ("--host-speed", 1e9, "the host's memory, in GB/s for each rank"),
    "disk": ("--disk-speed", 1e9, "--offload-dir, in GB/s for each rank"),
}
_PRECISIONS = {"bf16": ["--bf16", "--fp16_opt_level", "O2"], "fp16": ["--fp16", "--fp16_opt_level", "O2"], "fp32": []}
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_MASKS = "the mask for each pair of tokens that PaddleNLP builds even for flash attention, unless USE_CASUAL_MASK=True"
_LEFT_OUT = [
    "the driver's context, library workspaces, buffers of collectives and the allocator's fragmentation (--reserve)",
    "the host memory of Python and the data, and the disk space of checkpoints",
    "a model that is loaded in fp32 before the trainer casts it, and the fp32 gradients of --amp_master_grad",
    "any optimizer but AdamW",
    "in the step's time, all kernels but the products with weights and the expansion of rounded ones",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face hub, a config.json, or its folder")
    add("--device-memory", type=_size, required=True, metavar="SIZE", help="of one device, such as 24GB or 80GiB")
    add("--host-memory", type=_size, metavar="SIZE", help="of one machine (default: no limit)")
    add(
        "--reserve",
        type=_size,
        metavar="SIZE",
        help="device memory to leave free (default: a tenth with --sequence-length)",
    )
    add("--sequence-length", type=_count, metavar="N", help="counts activations and logits for so many tokens a row")
    add("--batch-size", type=_count, default=1, metavar="N", help="rows of a micro-batch on one rank (default: 1)")
    add("--flash-attention", action="store_true", help="the model keeps no attention scores")
    add("--lora-rank", type=_count, metavar="N", help="train adapters on every linear layer of a frozen model")
    add("--reference-model", action="store_true", help="there is a frozen second copy, as in DPO")
    add("--state-bits", type=int, choices=BITS, default=EXACT, help="--offload_state_bits (default: 32)")
    add("--frozen-bits", type=_frozen_bits, metavar="{8,4}", help="--offload_frozen_bits, with --lora-rank")
    add("--parameters", type=_parameters, metavar="N", help="their number, such as 7.6B, for a type that is not known")
    add("--ranks", type=_count, default=1, metavar="N", help="the number of devices in all (default: 1)")
    add("--machines", type=_count, default=1, metavar="N", help="over which the ranks are spread (default: 1)")
    add("--dtype", choices=_PRECISIONS, default="bf16", help="bf16 and fp16 are at level O2 (default: bf16)")
    add("--accumulation", type=_count, default=1, metavar="N", help="backward passes a step (default: 1)")
    add(
        "--bucket-mb",
        type=_positive,
        default=DEFAULT_BUCKET_MB,
        metavar="MIB",
        help="--optimizer_bucket_mb (default: 32)",
    )
    add("--offload-dir", default="offload", metavar="PATH", help="for the flags of a mode with state on disk")
    for name, (option, unit, what) in _SPEEDS.items():
        default = getattr(Speeds, name) / unit
        add(option, dest=name, type=_positive, default=default, metavar="X", help=f"of {what} (default: {default:g})")
    parser.epilog = "Exits with 0 if a mode fits, 1 if none does, and 2 for bad input."


def run(options: argparse.Namespace) -> int:
    if options.ranks % options.machines:
        raise CommandError(f"--ranks {options.ranks} counts all devices, so it has to be a multiple of --machines.")
    beside_activations = int(_RESERVED_SHARE * options.device_memory) if options.reserve is None else options.reserve
    options.reserve = beside_activations if options.sequence_length else options.reserve or 0
    job = _job(options)
    shape, counts_activations = job.shape, job.counts_activations
    rows, in_part = _rows(job, options)
    fastest = _fastest(rows)
    variants = [mode for kind in _kinds(job) for mode in kind.variants()]
    longest = _longest(replace(job, reserve=beside_activations), variants + in_part * counts_activations, options)
    settings = "model dtype ranks machines device_memory host_memory reserve sequence_length batch_size lora_rank"
    no_length = f"activations and logits (give --sequence-length); the times are for {ASSUMED_LENGTH} tokens a row"
    report = {
        **{name: getattr(options, name) for name in settings.split()},
        "frozen_bits": job.frozen_bits,
        "accumulation": job.accumulation,
        "model_type": shape.family,
        "parameters": shape.parameters,
        "weight_bytes": job.base.whole,
        "quantised": bool(shape.quantised),
        "loads_into_ram": not shape.files.stay,
        "buffer_bytes": shape.buffer_bytes,
        "activations": _activations(job) if counts_activations else None,
        "modes": rows,
        "fastest": fastest,
        "with_frozen_bits": None if fastest else _with_frozen_bits(job, options),
        "longest_sequence": longest,
        "left_out": [no_length] * (not job.sequence_length) + [_MASKS] * job.flash + shape.uncounted + _LEFT_OUT,
    }
    print(json.dumps(report, indent=2) if options.json else plan_text.text(report))
    return 0 if report["fastest"] else 1


def _job(options: argparse.Namespace) -> Job:
    shape, dtype = counting.shape_of(options.model, options.parameters), _DTYPES[options.dtype]
    _refuse_what_cannot_train(shape, options)
    return Job(
        shape=shape,
        specs=shape.specs(dtype, options.lora_rank),
        base=base_bytes.base_of(shape, dtype),
        dtype=dtype,
        ranks=options.ranks,
        accumulation=options.accumulation,
        bucket_mb=options.bucket_mb,
        room=options.device_memory,
        reserve=options.reserve,
        host_room=options.host_memory and options.host_memory // (options.ranks // options.machines),
        directory=options.offload_dir or "offload",
        state_bits=options.state_bits,
        frozen_bits=options.frozen_bits,
        lora_rank=options.lora_rank,
        has_reference=options.reference_model,
        batch_size=options.batch_size,
        sequence_length=options.sequence_length,
        flash=options.flash_attention,
        speeds=Speeds(**{name: getattr(options, name) * unit for name, (_, unit, _) in _SPEEDS.items()}),
    )


def _refuse_what_cannot_train(shape: Shape, options: argparse.Namespace) -> None:
    if options.frozen_bits and not options.lora_rank:
        raise CommandError("--frozen-bits rounds frozen weights, and here all train. Add --lora-rank, or remove it.")
    if shape.quantised and not options.lora_rank:
        raise CommandError("The model is quantised, and its codes cannot be trained. Add --lora-rank.")
    if options.lora_rank and not any(weight.takes_adapter for weight in shape.weights):
        raise CommandError("The model has no linear layer for an adapter. Remove --lora-rank.")
    if options.frozen_bits and not shape.may_round:
        cause = "is quantised already" if shape.quantised else "has no matrices in repeated blocks"
        raise CommandError(f"--frozen-bits has nothing to round: the model {cause}. Remove it.")


def _kinds(job: Job) -> list[Mode]:
    """--offload_frozen_bits implies --offload_parameters."""
    return [mode for mode in modes.simplest_first(job.ranks) if mode.parameters or not job.frozen_bits]


def _rows(job: Job, options: argparse.Namespace) -> tuple[list[dict[str, Any]], list[Mode]]:
    """Of every mode, the fastest first; and those of the modes that stream in part."""
    tried = [mode for kind in _kinds(job) for mode in (kind.variants() if job.counts_activations else [kind])]
    in_part = [part for mode in tried for part in _partly_streamed(job, mode, options)]
    return sorted((_row(job, mode, options) for mode in tried + in_part), key=lambda row: row["step_seconds"]), in_part


def _fastest(rows: list[dict[str, Any]]) -> dict[str, Any] | None:
    return next((row for row in rows if row["fits"]), None)


def _with_frozen_bits(job: Job, options: argparse.Namespace) -> dict[str, Any] | None:
    """For a job that fits in no mode: the fastest that does with the least rounding."""
    if not (job.lora_rank and job.shape.may_round):
        return None
    fewer = [bits for bits in rounding.BITS if not job.frozen_bits or bits < job.frozen_bits]
    return next(filter(None, (_fastest(_rows(replace(job, frozen_bits=bits), options)[0]) for bits in fewer)), None)


def _partly_streamed(job: Job, mode: Mode, options: argparse.Namespace) -> list[Mode]:
    """The same with as many layers on the device as there is room for, beside each number of rounds."""
    if not mode.parameters or mode.disk or mode.level in (1, 2):
        return []
    room = options.device_memory - options.reserve
    unstreamed = replace(mode, ratio=0, parameters=False, gradients=False)  # its buffers are on the device too

    def fits(count: int, ratio: float) -> bool:
        estimate = job.estimate(replace(mode, ratio=ratio) if ratio or job.frozen_bits else unstreamed)
        fetches = ratio > 0 or bool(job.frozen_bits) or mode.level == 3
        return estimate.device <= room and (estimate.rounds <= count or not fetches)

    ratios = dict.fromkeys(smallest_ratio(partial(fits, count)) for count in rounds.worth_trying(job.accumulation))
    # With all codes on the device, groups are still expanded in turn, so a ratio of 0 is a mode of its own.
    return [
        replace(mode, ratio=ratio) for ratio in ratios if ratio is not None and ratio < 1 and (ratio or job.frozen_bits)
    ]


def _longest(job: Job, tried: list[Mode], options: argparse.Namespace) -> dict[str, Any] | None:
    """The most tokens in a row, with the fastest mode that takes them. Only a decoder's rows are that long."""
    if not (job.shape.architecture and job.shape.architecture.is_decoder):
        return None

    def row(mode: Mode, length: int) -> dict[str, Any]:
        return _row(replace(job, sequence_length=length), mode, options)

    if not (tokens := longest_sequence(tried, lambda mode, length: row(mode, length)["fits"])):
        return None
    fitting = (found for mode in tried if (found := row(mode, tokens))["fits"])
    mode = min(fitting, key=lambda found: found["step_seconds"])
    return {"tokens": tokens, "flash_attention": job.flash, "mode": mode}


def _activations(job: Job) -> dict[str, int | str]:
    return {
        "plain": job.activations(Mode()).device,
        "recompute": job.activations(Mode(recompute=True)).device,
        "attention": "flash attention" if job.flash else "plain attention, which keeps its scores",
    }


def _row(job: Job, mode: Mode, options: argparse.Namespace) -> dict[str, Any]:
    estimate, neighbours = job.estimate(mode), options.ranks // options.machines
    exceeded = {
        "device": estimate.device + job.reserve > options.device_memory,
        "host": options.host_memory is not None and estimate.host_peak * neighbours > options.host_memory,
    }
    flags = _PRECISIONS[options.dtype] + mode.flags(job.offload(mode))
    if options.accumulation > 1:
        flags += ["--gradient_accumulation_steps", str(options.accumulation)]
    if options.bucket_mb != DEFAULT_BUCKET_MB:
        flags += ["--optimizer_bucket_mb", f"{options.bucket_mb:g}"]
    kind = replace(mode, activations=False, recompute=False)
    return {
        "name": mode.name,
        "kind": f"{replace(kind, ratio=1).name}, in part" if mode.ratio % 1 else kind.name,
        "device_bytes": estimate.device,
        "host_bytes": estimate.host * neighbours,
        "host_peak_bytes": estimate.host_peak * neighbours,
        "disk_bytes": estimate.disk * neighbours,
        "step_seconds": float(f"{estimate.seconds:.6g}"),
        "rounds": estimate.rounds,
        "fits": not any(exceeded.values()),
        "exceeds": [name for name, over in exceeded.items() if over],
        "flags": flags,
    }


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parameters(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([MBT]?)", text.strip().upper())
    count = int(float(match[1]) * {"": 1, "M": 1e6, "B": 1e9, "T": 1e12}[match[2]]) if match else 0
    if not 1000 <= count <= limits.PARAMETERS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of parameters up to 100T, such as 135M or 7.6B.")
    return count


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more.")
    return int(text)


def _frozen_bits(text: str) -> int:
    if text not in map(str, rounding.BITS):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a width of codes. Use 8 or 4, or leave it out to round none."
        )
    return int(text)


def _positive(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number, such as 32.")
    return float(text)
