"""bitsandbytes on the CPU. As a script, it copies a model's folder with the layers' matrices rounded to NF4."""

import shutil
import sys
from functools import partial
from pathlib import Path

import torch
from bitsandbytes import functional
from safetensors.torch import load_file, save_file

from benchmarks.shapes import Shape


class Quantising:
    def __init__(self, shapes: list[Shape], function: str) -> None:
        self.values = (torch.randn(shapes[0]) * 0.02).bfloat16()
        options = {"quant_type": "nf4"} if function == "quantize_4bit" else {}
        self.function = partial(getattr(functional, function), **options)

    def refill(self) -> None:
        pass

    def step(self) -> None:
        self.function(self.values)


def copy_with_nf4(source: Path, target: Path) -> None:
    """With its default blocks of 64, and fp32 scales that are not rounded in turn."""
    shutil.copytree(source, target)
    weights = {key: value.float() for key, value in load_file(source / "model.safetensors").items()}
    for key in [key for key in weights if key.endswith("_proj.weight")]:
        weights[key] = functional.dequantize_4bit(
            *functional.quantize_4bit(weights[key], quant_type="nf4")
        ).contiguous()
    save_file(weights, target / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    copy_with_nf4(*map(Path, sys.argv[1:]))
