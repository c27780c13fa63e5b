"""`plan`'s report, for a person."""

import shlex
from typing import Any

from trainer_plugins.foundation.log import size_text

Report = dict[str, Any]
Row = dict[str, Any]
_COLUMNS = "{:<60}{:>12}{:>12}{:>12}{:>9}  {}".format
_CHANGES = "which changes the mathematics"


def text(report: Report) -> str:
    host = "no limit" if report["host_memory"] is None else size_text(report["host_memory"])
    lines = [
        f"{report['model']}: {report['model_type']}, {report['parameters']:,} parameters, {report['dtype']}, AdamW, "
        f"{report['ranks']} rank(s)",
        f"Limits: {size_text(report['device_memory'])} a device, of which {size_text(report['reserve'])} is left free; "
        f"host: {host}. Host and disk figures are for one machine.",
        "",
        _COLUMNS("Mode, fastest first", "Device", "Host", "Disk", "Step, s", "Fits"),
    ]
    for row in _one_of_each_kind(report["modes"]):
        sizes = (size_text(row[key]) if row[key] else "-" for key in ("device_bytes", "host_peak_bytes", "disk_bytes"))
        fits = "yes" if row["fits"] else f"no: {' and '.join(row['exceeds'])}"
        lines.append(_COLUMNS(row["name"], *sizes, f"{row['step_seconds']:.3g}", fits))
    lines.append("")
    if found := report["activations"]:
        lines.append(
            f"Activations and logits of {report['batch_size']} by {report['sequence_length']} tokens take "
            f"{size_text(found['plain'])}, or {size_text(found['recompute'])} with --recompute, assuming "
            f"{found['attention']}."
        )
    if report["buffer_bytes"]:
        tables = size_text(report["buffer_bytes"])
        lines.append(f"Rotary tables take {tables}. If the weights stream, all layers share one copy on the host.")
    if report["quantised"]:
        lines.append(f"The model is quantised. It takes {size_text(report['weight_bytes'])}, and loads into RAM.")
    elif report["loads_into_ram"]:
        lines.append("The weights load into RAM. Those of .safetensors files would stay in their files.")
    if report["frozen_bits"]:
        lines.append(f"Every mode rounds the frozen matrices to {report['frozen_bits']} bits, {_CHANGES}.")
    lines.append(_advice(report))
    if rounded := report["with_frozen_bits"]:
        lines.append(f"It fits with a rounded base, {_CHANGES}:\n  {shlex.join(rounded['flags'])}")
    if longest := report["longest_sequence"]:
        attention = "flash attention" if longest["flash_attention"] else "plain attention (see --flash-attention)"
        lines.append(f"The longest sequence that fits is {longest['tokens']:,} tokens, with {attention}:")
        lines.append(f"  {shlex.join(longest['mode']['flags']) or '(no flags)'}")
    return "\n".join([*lines, "", "Left out:", *(f"- {item}" for item in report["left_out"])])


def _one_of_each_kind(rows: list[Row]) -> list[Row]:
    """Of the ways to keep the activations, the fastest that fits, or else the smallest."""
    kinds: dict[str, list[Row]] = {}
    for row in rows:
        kinds.setdefault(row["kind"], []).append(row)
    shown = [min(same, key=lambda row: 0 if row["fits"] else row["device_bytes"]) for same in kinds.values()]
    return [row for row in rows if row in shown]


def _advice(report: Report) -> str:
    if best := report["fastest"]:
        spare = size_text(report["device_memory"] - best["device_bytes"])
        flags = shlex.join(best["flags"]) or "(no flags)"
        advice = f"The fastest that fits is {best['name']}, which leaves {spare} on the device:\n  {flags}"
        if best["rounds"] < report["accumulation"]:
            advice += f"\nIts {report['accumulation']} micro-batches run layer by layer, in {best['rounds']} round(s)."
        warning = "\nThe activations have to fit in that too. Count them with --sequence-length, or use --offload_auto."
        return advice + warning * (not report["activations"])
    if hosts := [row["host_peak_bytes"] for row in report["modes"] if row["exceeds"] == ["host"]]:
        return f"No mode fits. With this device, the host needs {size_text(min(hosts))} or more."
    device = min(row["device_bytes"] for row in report["modes"]) + report["reserve"]
    smaller = "; or use a smaller batch, shorter sequences or flash attention" * bool(report["activations"])
    return f"No mode fits. A device needs {size_text(device)} or more{smaller}."
