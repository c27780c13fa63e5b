"""A billion parameters on an emulated device of a quarter of their size. It needs 15 GiB of disk."""

from benchmarks.contenders import emulated
from benchmarks.report import Table
from benchmarks.settings import Settings

CAP_MIB = 512


def run(settings: Settings) -> Table:
    table = Table(f"TinyLlama's shapes in bf16 O2 under a cap of {CAP_MIB} MiB, streamed, with `--offload_dir`")
    log, directory = settings.output / "large_model.log", str((settings.output / "disk").absolute())
    found = emulated.call("tinyllama:train", log, cap=CAP_MIB * 2**20, directory=directory)
    table.rows.append(
        {
            "Parameters": f"{found['parameters'] / 1e9:.2f}B",
            "Steps": str(found["steps"]),
            "Loss": f"{found['loss']:.2f}",
            "Device peak, MiB": f"{found['device_bytes'] / 2**20:.0f}",
            "Process peak with the emulated device, GiB": f"{found['process_bytes'] / 2**30:.2f}",
        }
    )
    table.measurements.append(found)
    return table
