"""`plan` for frozen bases: rounded, read from their files, quantised already, and of experts."""

import json
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support import SMALL, parameter_count
from tests.support.bases import BASE, loaded, saved, saved_for_torch
from tests.support.plans import QWEN3_32B, QWEN_7B, plan, planned_and_measured, sized
from tests.support.quantised import saved_in_int8
from trainer_plugins.__main__ import main

LORA = ("--lora-rank", "8")
TOKENS = ("--sequence-length", "32")
WIDE = SMALL | {"hidden_size": 512, "intermediate_size": 1376, "num_hidden_layers": 10}


def row_of(report, name):
    return next(row for row in report["modes"] if row["name"] == name)


def beside_a_run(folder, name, argv, **options):
    base = partial(loaded, folder, hosted=False, dtype="bfloat16", **options)
    row, found = planned_and_measured(None, name, ("--bucket-mb", "0.25", *LORA, *argv), folder, base)
    print(name, argv, {key: (row[key], value) for key, value in found.items()})
    return row, found


@pytest.mark.parametrize(
    ("name", "argv"),
    [
        ("parameters", ("--frozen-bits", "8")),
        ("parameters", ("--frozen-bits", "4")),
        ("parameters", ("--frozen-bits", "8", *TOKENS)),
        ("parameters 0 + recompute", ("--frozen-bits", "4", *TOKENS)),
        ("parameters + directory + activations + recompute", ("--frozen-bits", "4", *TOKENS)),
        ("parameters + directory + recompute", TOKENS),
    ],
    ids=str,
)
def test_bytes_beside_a_run(npu, tmp_path, name, argv):
    row, found = beside_a_run(saved(tmp_path, SMALL, "bfloat16"), name, argv)
    assert {key: row[key] for key in found} == pytest.approx(found, rel=0.1)


@pytest.mark.parametrize("argv", [(), ("--frozen-bits", "8")], ids=str)
def test_bytes_with_a_directory(lazy_device, tmp_path, argv):
    """Buffers for reading come in chunks of 4 MiB, so the groups have to be larger."""
    folder = saved(tmp_path, WIDE, "bfloat16")
    row, found = beside_a_run(folder, "parameters + directory", ("--bucket-mb", "0.5", *argv))
    assert {key: row[key] for key in found} == pytest.approx(found, rel=0.1)


def test_only_weights_that_need_converting_take_scratch(tmp_path):
    def disk(folder):
        return row_of(plan(folder, None, *LORA), "parameters + directory")["disk_bytes"]

    own = saved(tmp_path / "own", BASE, "bfloat16")
    matrices = [param.size * 2 for param in loaded(own, hosted=False).parameters() if param.ndim > 1]
    assert disk(saved(tmp_path / "wider")) - disk(own) == sum(matrices)
    assert disk(saved_for_torch(tmp_path / "turned", "bfloat16")) - disk(own) == sum(matrices[1:])  # no embedding


def test_only_other_formats_load_into_ram(tmp_path):
    def rows():
        report = plan(tmp_path, QWEN_7B, *LORA, "--frozen-bits", "4")
        return row_of(report, "parameters"), row_of(report, "parameters + directory")

    in_ram, on_disk = rows()
    (tmp_path / "model_state.pdparams").touch()
    with_originals, loaded_whole = rows()
    blocks = 2 * 28 * (3 * 3584 * 18944 + 2 * 3584 * (3584 + 512))
    assert with_originals["host_bytes"] - in_ram["host_bytes"] == blocks
    assert loaded_whole["disk_bytes"] - on_disk["disk_bytes"] == blocks + 2 * 152064 * 3584
    assert on_disk["host_peak_bytes"] < blocks / 2 < blocks < loaded_whole["host_peak_bytes"]


def test_spare_ram_spares_the_disk(tmp_path):
    def seconds(host):
        report = plan(tmp_path, QWEN_7B, *LORA, "--host-memory", host)
        return row_of(report, "parameters + directory")["step_seconds"]

    assert seconds("8GB") - seconds("11GB") == pytest.approx(2 * 0.8 * 3e9 / 3e9, rel=0.01)  # in both passes


def test_rounding_is_suggested_only_if_nothing_else_fits(tmp_path, capsys):
    job = (*LORA, "--device-memory", "8GB", "--host-memory")
    hopeless = plan(tmp_path, QWEN3_32B, *job, "1GB")
    assert hopeless["with_frozen_bits"] is None
    least = min(row["host_peak_bytes"] for row in hopeless["modes"] if row["exceeds"] == ["host"])
    assert main(["plan", str(tmp_path), *job, f"{least}B"]) == 0
    assert "frozen_bits" not in capsys.readouterr().out
    assert main(["plan", str(tmp_path), *job, f"{least - 1}B"]) == 1
    advice = capsys.readouterr().out.partition("which changes the mathematics:\n")[2].splitlines()[0]
    assert advice.endswith("--offload_frozen_bits 8")


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_an_expert_has_to_fit_and_not_a_layer_of_them(tmp_path, family):
    def device(experts):
        config = sized(1024, 1024, 2, 8, 8, model_type=family, num_local_experts=experts, num_experts_per_tok=2)
        report = plan(tmp_path, config | {"vocab_size": 32000}, "--lora-rank", "1", "--sequence-length", "256")
        return row_of(report, "parameters + recompute")["device_bytes"]

    assert device(32) < 1.2 * device(4)


def test_a_quantised_model_is_counted_as_it_is_stored(tmp_path):
    folder = saved_in_int8(tmp_path / "files", BASE)
    stored = sum(param.size * param.element_size() for param in loaded(folder, hosted=False).parameters())
    config = json.loads((folder / "config.json").read_text())
    by_files, by_config = plan(folder, None, *LORA), plan(tmp_path / "alone", config, *LORA)
    assert by_files["weight_bytes"] == by_config["weight_bytes"] == stored
    assert by_files["parameters"] == parameter_count(loaded(saved(tmp_path / "plain"), hosted=False))
    assert row_of(by_files, "parameters")["host_bytes"] == row_of(by_config, "parameters")["host_bytes"]
    unknown = plan(folder, config | {"model_type": "unheard_of"}, *LORA)
    assert unknown["weight_bytes"] == stored
    assert unknown["parameters"] == pytest.approx(by_files["parameters"], rel=0.01)


@pytest.mark.parametrize(
    ("settings", "bits"),
    [
        ({"weight_quantize_algo": "weight_only_int4"}, 4),
        ({"weight_quantize_algo": "nf4"}, 4.5),
        ({"weight_quantize_algo": "nf4", "qlora_weight_double_quant": True}, 4.127),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, 4 + 20 / 128),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 8),
    ],
    ids=str,
)
def test_bits_of_each_format(tmp_path, settings, bits):
    config = sized(4096, 8192, 2, 32, 32)
    plain, report = (plan(tmp_path, config | more, *LORA) for more in ({}, {"quantization_config": settings}))
    elements = 2 * 4096 * (4 * 4096 + 3 * 8192)
    assert 16 - 8 * (plain["weight_bytes"] - report["weight_bytes"]) / elements == pytest.approx(bits, abs=0.005)


def test_the_scales_of_a_partly_quantised_model_are_not_rounded(tmp_path):
    tensors = {"qweight": np.zeros((64, 64), "int32"), "scales": np.zeros((64, 64), "float16")}
    tensors = {f"layers.0.up.{name}": values for name, values in tensors.items()}
    save_file(tensors | {"layers.0.down.weight": np.zeros((64, 128), "float16")}, tmp_path / "model.safetensors")
    exact, rounded = (plan(tmp_path, {"model_type": "x"}, *LORA, *more) for more in ((), ("--frozen-bits", "4")))
    hosts = [row_of(report, "parameters")["host_bytes"] for report in (exact, rounded)]
    assert hosts[1] - hosts[0] == 64 * 128 * 4.5 / 8  # beside originals that have loaded into RAM


@pytest.mark.parametrize(
    ("settings", "argv", "message"),
    [
        (None, ("--frozen-bits", "4"), "here all train. Add --lora-rank"),
        ({"weight_quantize_algo": "nf4"}, (), "cannot be trained. Add --lora-rank"),
        ({"weight_quantize_algo": "nf4"}, (*LORA, "--frozen-bits", "4"), "is quantised already. Remove it"),
        ({"quant_method": "aqlm"}, LORA, "holds its .safetensors files"),
        ({"weight_quantize_algo": {"nf4": [".*mlp.*"]}}, LORA, "holds its .safetensors files"),
    ],
)
def test_what_cannot_be_counted_or_trained_is_refused(tmp_path, capsys, settings, argv, message):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_7B | {"quantization_config": settings}))
    assert main(["plan", str(tmp_path), "--device-memory", "1GB", *argv]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("bits", ["2", "16", "4.0"])
def test_other_bits_are_refused(capsys, bits):
    with pytest.raises(SystemExit):
        main(["plan", ".", "--device-memory", "1GB", *LORA, "--frozen-bits", bits])
    assert "Use 8 or 4" in capsys.readouterr().err
