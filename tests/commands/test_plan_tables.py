"""The computed tables of the manual say what `plan` says."""

from pathlib import Path

import pytest

from tests.support.plans import LLAMA_70B, QWEN3_32B, QWEN_7B, plan, sized

ROOT = Path(__file__).parents[2]
QWEN2 = {"model_type": "qwen2", "max_position_embeddings": 131072}
MODELS = {  # the smallest first
    "Qwen2.5-1.5B": sized(1536, 8960, 28, 12, 2, tie_word_embeddings=True, **QWEN2),
    "Qwen2.5-3B": sized(2048, 11008, 36, 16, 2, tie_word_embeddings=True, **QWEN2 | {"max_position_embeddings": 32768}),
    "Qwen2.5-7B": QWEN_7B,
    "Qwen2.5-14B": sized(5120, 13824, 48, 40, 8, vocab_size=152064, **QWEN2),
    "Qwen3-32B": QWEN3_32B,
    "Llama-3-70B": LLAMA_70B,
    "Mistral-Large-123B": sized(12288, 28672, 88, 96, 8, vocab_size=32768, max_position_embeddings=131072),
    "Llama-3.1-405B": sized(16384, 53248, 126, 128, 8, vocab_size=128256, max_position_embeddings=131072),
}
LORA = ("--lora-rank", "16")
TRAININGS = {
    "in full": (),
    "in full, 8-bit state": ("--state-bits", "8"),
    "LoRA of rank 16": LORA,
    "LoRA, 4-bit base": (*LORA, "--frozen-bits", "4"),
}


def table(page, heading):
    """The cells of the first one below the heading, its own heading aside."""
    block = next(part for part in (ROOT / page).read_text().partition(heading)[2].split("\n\n") if part[:1] == "|")
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in block.splitlines()[2:]]


def fitting(folder, model, card, *argv):
    report = plan(folder, MODELS[model], "--device-memory", f"{card}GB", "--sequence-length", "2048", *argv)
    assert report["parameters"] == pytest.approx(1e9 * float(model.rpartition("-")[2][:-1]), rel=0.09)
    return [row for row in report["modes"] if row["fits"]]


def cell(row):
    if not row:
        return "does not fit"
    assert {"--offload_parameters", "--recompute"} <= set(row["flags"])
    seconds = row["step_seconds"]
    place = f"disk ({row['disk_bytes'] / 1e9:.0f} GB)" if row["disk_bytes"] else "RAM"
    return f"{place}, {seconds:.{int(seconds < 10)}f} s"


def test_what_fits_a_24_gb_card(tmp_path):
    rows, computed, model = table("docs/commands.md", "### What fits a 24 GB card"), [], None
    for name, training, *_ in rows:
        model, argv = name or model, TRAININGS[training]
        modes, cells = fitting(tmp_path, model, 24, *argv), []
        for host in (64, 128, 256):
            best = next((row for row in modes if row["host_peak_bytes"] <= host * 1e9), None)
            if best and best["disk_bytes"] and LORA[0] in argv:  # its time follows the spare RAM
                best = fitting(tmp_path, model, 24, *argv, "--host-memory", f"{host}GB")[0]
            cells.append(cell(best))
        computed.append([name, training, *cells])
    assert rows and rows == computed, "\n".join(f"| {' | '.join(row)} |" for row in computed)


def test_70b_on_a_12_gb_card_with_64_gb_of_ram(tmp_path):
    computed = []
    for name, training in {"Exact, with `--offload_dir`": "LoRA of rank 16", "4 bits": "LoRA, 4-bit base"}.items():
        best = fitting(tmp_path, "Llama-3-70B", 12, "--host-memory", "64GB", *TRAININGS[training])[0]
        sizes = (f"{best[key] / 1e9:.1f} GB" for key in ("device_bytes", "host_peak_bytes"))
        computed.append([name, *sizes, cell(best)])
    assert table("docs/commands.md", "### Frozen bases") == computed


def test_the_largest_models_of_the_readme(tmp_path):
    rows, names = table("README.md", "## What fits"), list(MODELS)
    assert len(rows) == 3
    for card, host, *largest in rows:
        limits = card.removesuffix(" GB"), "--host-memory", host
        for model, training in zip(largest, ("in full", "LoRA of rank 16", "LoRA, 4-bit base"), strict=True):
            for name in names[names.index(model) :][:2]:
                in_ram = [
                    row for row in fitting(tmp_path, name, *limits, *TRAININGS[training]) if not row["disk_bytes"]
                ]
                assert bool(in_ram) == (name == model), (card, training, name)
