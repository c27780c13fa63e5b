"""The held-out loss after the LoRA example on a rounded base, beside the exact one and bitsandbytes' NF4."""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.contenders import emulated
from benchmarks.report import Table
from benchmarks.settings import Settings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = ["examples/finetune_causal_lm.py", "--lora", "--python_docs=answers", "--learning_rate=1e-3"]
EXAMPLE += ["--held_out_sequences=64", "--evaluation_strategy=steps", "--eval_steps=24"]
MOST_FOR_8_BITS = 0.003


def held_out_loss(options: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        argv = [sys.executable, *EXAMPLE, f"--output_dir={folder}", *options]
        one_core, limit = os.environ | {"LOKY_MAX_CPU_COUNT": "1"}, emulated.TIME_LIMIT_SECONDS
        log = subprocess.run(argv, env=one_core, capture_output=True, text=True, check=True, timeout=limit).stderr
    return float(re.findall(r"eval_loss: ([^,]+),", log)[-1])


def run(settings: Settings) -> Table:
    table = Table("SmolLM2-135M after the LoRA example, in fp32 on the CPU, on 64 held-out answers")
    source = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.jinja", "model.safetensors"])
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(settings.threads) as pool:
        nf4 = Path(folder) / "nf4"
        subprocess.run(
            [settings.peers / "bin/python", "-m", "benchmarks.contenders.bits_and_bytes", source, nf4], check=True
        )
        bases = {"exact": [], "NF4": [f"--model_name_or_path={nf4}"]}
        bases |= {f"{bits} bits": [f"--offload_frozen_bits={bits}"] for bits in (8, 4)}
        losses = dict(zip(bases, pool.map(held_out_loss, bases.values()), strict=True))
    targets = {"8 bits": losses["exact"] * (1 + MOST_FOR_8_BITS), "4 bits": losses["NF4"]}
    for name, loss in losses.items():
        verdict = ("met" if loss <= targets[name] else "**missed**") if name in targets else ""
        change = f"{loss / losses['exact'] - 1:+.2%}"
        table.rows.append({"Base": name, "Held-out loss": f"{loss:.4f}", "Beside exact": change, "Result": verdict})
    table.measurements.append(losses)
    return table
