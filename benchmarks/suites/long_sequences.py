"""Device memory against the length of a row on the emulated accelerator, stock and with both offload flags."""

from benchmarks.contenders import emulated
from benchmarks.report import Table
from benchmarks.settings import Settings

CAP_MIB = 64
LENGTHS = [512, 1024, 2048, 4096]
SIZE = {
    "vocab_size": 8192,
    "hidden_size": 256,
    "intermediate_size": 688,
    "num_hidden_layers": 2,
    "num_key_value_heads": 1,
}


def run(settings: Settings) -> Table:
    table = Table(
        f"Peak device memory of one step of a Llama of {SIZE['num_hidden_layers']} layers, width {SIZE['hidden_size']} "
        f"and {SIZE['vocab_size']:,} words: bf16 O2, flash attention, --recompute; ours under a cap of {CAP_MIB} MiB"
    )
    log, cap = settings.output / "long_sequences.log", CAP_MIB * 2**20
    for result in emulated.call("long_rows:measure", log, size=SIZE, lengths=LENGTHS, our_cap=cap):
        table.rows.append(
            {
                "Tokens": f"{result['tokens']:,}",
                "Stock, MiB": f"{result['stock_bytes'] / 2**20:.1f}",
                "Ours, MiB": f"{result['our_bytes'] / 2**20:.1f}",
                "Stock over ours": f"{result['stock_bytes'] / result['our_bytes']:.1f}x",
            }
        )
        table.measurements.append({**result, "cap_bytes": cap, **SIZE})
    return table
