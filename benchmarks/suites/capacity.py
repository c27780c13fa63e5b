"""The largest Llama that trains within a fixed cap on the emulated accelerator, stock and in each mode of offload."""

from benchmarks.contenders import emulated
from benchmarks.report import Table
from benchmarks.settings import Settings

CAP_MIB = 64
BUCKET_MB = 0.25


def run(settings: Settings) -> Table:
    table = Table(
        f"The largest Llama of width 256 that trains in {CAP_MIB} MiB of emulated device memory: "
        f"bf16 O2, clipped, buckets of {BUCKET_MB} MiB"
    )
    offload = {"offload_optimizer": True, "optimizer_bucket_mb": BUCKET_MB}
    gradients = {**offload, "offload_gradients": True}
    modes = {
        "stock": {},
        "`--offload_optimizer --offload_ratio 0.5`": {**offload, "offload_ratio": 0.5},
        "`--offload_optimizer`": offload,
        "`--offload_optimizer --offload_gradients`": gradients,
        "`--offload_parameters --offload_activations`": {
            **offload,
            "offload_parameters": True,
            "offload_activations": True,
        },
    }
    log = settings.output / "capacity.log"
    results = emulated.call("capped_llama:measure", log, cap=CAP_MIB * 2**20, modes=list(modes.values()))
    for mode, result in zip(modes, results, strict=True):
        table.rows.append(
            {
                "Mode": mode,
                "Layers": str(result["layers"]) + ("" if result["is_largest"] else " or more"),
                "Parameters": f"{result['parameters'] / 1e6:.1f}M",
                "Over stock": f"{result['parameters'] / results[0]['parameters']:.1f}x",
                "Small Llama's peak, bytes a parameter": f"{result['small_llama_peak_bytes_per_parameter']:.2f}",
            }
        )
        table.measurements.append({"Mode": mode, "cap_bytes": CAP_MIB * 2**20, **result})
    return table
