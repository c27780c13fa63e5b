"""A script may choose its device after it has parsed its arguments."""

import sys

import paddle

from trainer_plugins.__main__ import main

SCRIPT = """
import paddle
from paddlenlp.trainer import PdArgumentParser, Trainer, TrainingArguments
from tests import emulated_device as emu

(args,) = PdArgumentParser(TrainingArguments).parse_args_into_dataclasses()
paddle.set_device(args.device)
emu.reset_peak()
before = emu.live_bytes()
model = paddle.nn.Sequential(*(paddle.nn.Linear(256, 256) for _ in range(8)))
print("peak", emu.peak_bytes() - before)
Trainer(model=model, args=args)
"""


def test_the_model_still_starts_on_the_host(tmp_path, monkeypatch, capsys):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert paddle.get_device() == "cpu"
    words = ["--output_dir", str(tmp_path), "--device", "npu", "--report_to", "none", "--offload_parameters"]
    assert main(["run", str(script), *words]) == 0
    peak = int(capsys.readouterr().out.partition("peak ")[2].split()[0])
    assert 0 < peak < 8 * 256 * 256 * 4 / 2
