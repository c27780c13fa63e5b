"""`check` passes on a sound package, and fails on one that trains wrongly or crashes."""

import json
import subprocess
import sys

import numpy as np
import paddle
import pytest

from tests import emulated_device as emu
from tests.processes import forks
from trainer_plugins.__main__ import main
from trainer_plugins.commands.runs import Run
from trainer_plugins.memory import reader, rounded
from trainer_plugins.updates.host_update import HostUpdate


@pytest.fixture
def check(capfd):
    def check(device, *only):
        with paddle.utils.unique_name.guard():
            code = main(["check", "--device", device, "--json", *(["--only", *only] if only else [])])
        report = json.loads(capfd.readouterr().out)
        assert report["passed"] == (code == 0)
        return code, {row["name"]: row for row in report["features"]}

    return check


@pytest.mark.parametrize("command", ["check", "plan", "run"])
def test_help_imports_neither_paddle_nor_a_trainer(command):
    argv = [sys.executable, "-X", "importtime", "-m", "trainer_plugins", command, "--help"]
    done = subprocess.run(argv, capture_output=True, text=True, check=True, timeout=60)
    assert ("SCRIPT" if command == "run" else "--json") in done.stdout
    assert "trainer_plugins.commands" in done.stderr
    assert not [line for line in done.stderr.splitlines() if line.rpartition("|")[2].strip().startswith("paddle")]


def test_every_feature_of_one_rank_agrees_on_the_emulated_device(check):
    code, rows = check("npu")
    skipped = {name for name, row in rows.items() if row["result"] != "same"}
    assert (code, skipped) == (0, {name for name in rows if "auto-DP" in name or "shard" in name}), rows
    assert all("2 or more ranks" in rows[name]["reason"] for name in skipped)
    for name, share in {"offload, host update": 8 / 16, "bf16 offload, host update": 4 / 16, "flatten": 1}.items():
        assert rows[name]["device_bytes"] / rows[name]["stock_device_bytes"] == pytest.approx(share, rel=0.05)


def test_the_table_has_versions_and_reasons(capfd):
    assert main(["check", "--device", "cpu", "--only", "host update"]) == 0
    lines = capfd.readouterr().out.splitlines()
    assert f"paddle {paddle.__version__}" in lines[0]
    assert "same" in lines[5]
    assert "skipped" in lines[6]
    assert "not in bfloat16" in lines[6]
    assert lines[-1] == "Passed: 1 same, 1 skipped."


def test_static_programs_run_on_the_device_that_was_asked_for(npu, check):
    emu.reset_counters()
    assert check("cpu", "static")[0] == 0
    assert not any(emu.counters().values())


def test_a_wrong_result_fails(check, monkeypatch):
    apply = HostUpdate.apply

    def without_one_parameter(self, active, *others, **options):
        apply(self, active & (np.arange(len(active)) != 1), *others, **options)

    monkeypatch.setattr(HostUpdate, "apply", without_one_parameter)
    code, rows = check("npu", "offload, host", "bf16 offload, device")
    assert (code, [row["result"] for row in rows.values()]) == (1, ["different", "different", "same"])


def test_a_wrong_expansion_or_a_wrong_read_fails(check, monkeypatch):
    expand, read = rounded.expand, reader._read

    def with_a_wrong_byte(parts, memory, *others):
        read(parts, memory, *others)
        memory[2::4] ^= 1

    monkeypatch.setattr(rounded, "expand", lambda *parts: expand(*parts) * 1.001)
    monkeypatch.setattr(reader, "_read", with_a_wrong_byte)
    code, rows = check("npu", "read from its file", "4 bits + ratio")
    assert (code, [row["result"] for row in rows.values()]) == (1, ["different", "different"])


def test_a_crash_fails_and_the_rest_still_run(check, monkeypatch):
    def broken(*_, **__):
        raise OSError("the copy failed")

    monkeypatch.setattr(HostUpdate, "apply", broken)
    code, rows = check("npu", "bf16 offload,")
    assert (code, [row["result"] for row in rows.values()]) == (1, ["crashed", "same"])
    assert "the copy failed" in rows["bf16 offload, host update"]["reason"]


def test_a_report_in_which_nothing_ran_fails(check):
    assert check("cpu", "auto-DP")[0] == 1


@pytest.mark.parametrize("values", [{}, {"w": np.array([1, np.nan])}, {"w": np.ones(3)}, {"w": np.ones(2, "f4")}])
def test_a_tensor_that_is_missing_or_malformed_never_agrees(values):
    assert Run(values, None, []).furthest_from(Run({"w": np.ones(2)}, None, [])) == ("w", np.inf)


@pytest.mark.parametrize(
    ("argv", "cause"), [(["--device", "xpu"], "no usable device 'xpu'"), (["--only", "zero"], "No feature has 'zero'")]
)
def test_bad_input(capfd, argv, cause):
    assert main(["check", "--json", *argv]) == 2
    out, err = capfd.readouterr()
    assert not out
    assert cause in err


def test_on_two_ranks_only_the_first_prints():
    only = ["gradients + ratio", "level 2", "level 3", "flatten + offload", "shard"]
    argv = ["-m", "trainer_plugins", "check", "--device", "cpu", "--json", "--only", *only]
    first, second = emu.run_ranks(2, argv, 400, device="cpu", start=forks.start)
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, ""), first.stderr
    results = {row["name"]: row["result"] for row in json.loads(first.stdout)["features"]}
    assert results.pop("auto-DP level 3 + gradients, bf16") == "skipped"
    assert list(results.values()) == ["same"] * 6
