import json

from paddlenlp.trainer import PdArgumentParser
from paddlenlp.trainer import Trainer as StockTrainer

from tests.support import llama
from trainer_plugins import OffloadCallback, TrainingArguments


def callbacks_of(args):
    return [type(callback) for callback in StockTrainer(llama(), args=args).callback_handler.callbacks]


def test_from_a_command_line_and_from_json(tmp_path):
    parser = PdArgumentParser(TrainingArguments)
    words = f"--output_dir {tmp_path} --device cpu --offload_optimizer --offload_update host --optimizer_bucket_mb 0.5"
    flags = {"device": "cpu", "offload_optimizer": True, "offload_update": "host", "optimizer_bucket_mb": 0.5}
    (tmp_path / "args.json").write_text(json.dumps({"output_dir": str(tmp_path), **flags}))
    for (args,) in (
        parser.parse_args_into_dataclasses(words.split()),
        parser.parse_json_file(str(tmp_path / "args.json")),
    ):
        assert {name: getattr(args, name) for name in flags} == flags
        assert callbacks_of(args).count(OffloadCallback) == 1
        assert "visualdl" in args.report_to


def test_a_flag_may_be_set_later(tmp_path):
    args = TrainingArguments(str(tmp_path), device="cpu", report_to=["none"])
    assert args.report_to == []
    args.offload_optimizer = True
    args.report_to = []
    assert OffloadCallback in callbacks_of(args)
    args.offload_optimizer = False
    assert OffloadCallback not in callbacks_of(args)
