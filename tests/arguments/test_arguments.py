import json
from dataclasses import dataclass, field, fields

import pytest
from paddlenlp.trainer import PdArgumentParser
from paddlenlp.trainer import Trainer as StockTrainer
from paddlenlp.trl import SFTConfig, SFTTrainer

from tests.support import llama, train
from trainer_plugins import ArgumentsMixin, OffloadCallback, TrainingArguments
from trainer_plugins.flags import Flags
from trainer_plugins.recipes import command_line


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


@pytest.mark.parametrize("option", [{"offload_gradients": True}, {"offload_dir": "state"}, {"offload_ratio": 0.5}])
def test_options_of_offload_imply_it(tmp_path, option):
    args = TrainingArguments(str(tmp_path), device="cpu", **option)
    assert args.offload_optimizer
    assert callbacks_of(args).count(OffloadCallback) == 1


def test_a_tuple_in_report_to(tmp_path):
    args = TrainingArguments(str(tmp_path), device="cpu", report_to=("visualdl",), offload_optimizer=True)
    assert OffloadCallback in callbacks_of(args)
    args.report_to = ()
    assert OffloadCallback in callbacks_of(args)


def test_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    train(tmp_path / "out", offload_dir="~/state", max_steps=1, callbacks=[OffloadCallback()])
    assert (tmp_path / "home" / "state").is_dir()
    assert not (tmp_path / "~").exists()


@pytest.mark.parametrize("size", ["large", 1e308])
def test_a_bucket_that_is_no_size(tmp_path, size):
    with pytest.raises(ValueError, match="--optimizer_bucket_mb"):
        TrainingArguments(str(tmp_path), device="cpu", optimizer_bucket_mb=size)


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ({"optimizer_bucket_mb": 1}, "--optimizer_bucket_mb has no effect without --offload_optimizer or"),
        ({"fp16": True, "fp16_opt_level": "O2", "amp_master_grad": True, "offload_optimizer": True}, None),
        ({"offload_update": "host", "callbacks": [OffloadCallback()]}, None),
    ],
)
def test_warnings_when_training_begins(npu, tmp_path, caplog, flags, warning):
    train(tmp_path, trainer_class=StockTrainer, max_steps=1, **flags)
    found = [record.message for record in caplog.records if record.name == "trainer_plugins" and record.levelno > 20]
    assert [warning in text for text in found] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ({"auto_dp_sharding_level": 2}, "Add --auto_dp, or remove --auto_dp_sharding_level"),
        ({"auto_dp_exclude_layer": ["lm_head"], "offload_optimizer": True}, "Add --auto_dp, or remove --auto_dp_excl"),
        ({"offload_update": "host", "flatten_param_grads": True}, "Add --offload_optimizer, or remove --offload_upd"),
    ],
)
def test_an_option_whose_feature_is_off_stops_the_run(tmp_path, flags, remedy):
    with pytest.raises(ValueError, match=remedy):
        train(tmp_path, trainer_class=StockTrainer, **flags)


class Mixed(ArgumentsMixin, SFTConfig):
    pass


class Joined(TrainingArguments, SFTConfig):
    pass


@dataclass
class Decorated(TrainingArguments, SFTConfig):
    names: list[str] = field(default_factory=lambda: ["own"])


@pytest.mark.parametrize("kind", [Mixed, Joined, Decorated])
def test_a_mix_keeps_its_defaults_and_takes_the_flags(tmp_path, kind):
    words = ["--output_dir", str(tmp_path), "--device", "cpu"]
    (stock,), (parsed,) = (
        PdArgumentParser(one).parse_args_into_dataclasses(words + more)
        for one, more in ((SFTConfig, []), (kind, ["--offload_gradients"]))
    )
    for args in (parsed, kind(str(tmp_path), device="cpu", offload_gradients=True)):
        different = {one.name for one in fields(stock) if getattr(args, one.name) != getattr(stock, one.name)}
        assert different - {"logging_dir"} == {"report_to"}
        assert args.learning_rate == 2e-5
        assert callbacks_of(args).count(OffloadCallback) == 1


def test_an_sft_trainer_says_which_arguments_it_needs(tmp_path):
    with pytest.raises(TypeError, match=r"ArgumentsMixin, SFTConfig"):
        SFTTrainer(llama(), args=TrainingArguments(str(tmp_path), device="cpu"))


@dataclass
class WithOwnDefaults(TrainingArguments):
    offload_dir: str = "own"


@pytest.mark.parametrize("kind", [TrainingArguments, Mixed, Joined, WithOwnDefaults])
def test_null_is_the_default(tmp_path, kind):
    names = [flag.name for flag in fields(Flags)]
    plain = {"output_dir": str(tmp_path), "device": "cpu", "report_to": "none"}
    (tmp_path / "job.json").write_text(json.dumps(job := plain | dict.fromkeys(names)))
    parser, expected = PdArgumentParser(kind), kind(**plain)
    for (args,) in (parser.parse_json_file(str(tmp_path / "job.json")), parser.parse_dict(job)):
        for name in (*names, "report_to"):
            assert getattr(args, name) == getattr(expected, name), name


def test_null_on_the_command_line_of_run_overrides_the_job_file(tmp_path):
    args = TrainingArguments(str(tmp_path), device="cpu", offload_dir="state", offload_ratio=0.5, report_to="none")
    found = command_line.split([word for flag in fields(Flags) for word in (f"--{flag.name}", "None")])
    for name, value in found.flags.items():
        setattr(args, name, value)
    assert not found.theirs
    assert vars(Flags()).items() <= vars(args).items()
