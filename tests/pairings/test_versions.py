"""What a user is told when the installation is not a tested one."""

import json
import subprocess
import sys
import warnings
from dataclasses import fields
from importlib import import_module, metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import trainer_plugins
from tests.pairings import installed, runs
from tests.pairings.runs import paddle
from trainer_plugins.compat import versions
from trainer_plugins.compat.trainers import packages
from trainer_plugins.flags import Flags

ROOT = Path(__file__).parents[2]
each_trainer = pytest.mark.parametrize("package", installed.TRAINERS)


def python(code, *options, folder=ROOT):
    return subprocess.run(
        [sys.executable, *options, "-c", code], cwd=folder, capture_output=True, text=True, timeout=200
    )


@pytest.mark.parametrize("name", trainer_plugins.__all__)
def test_without_paddle_the_error_says_what_to_install(name):
    assert "pip install paddlepaddle" in python(f"from trainer_plugins import {name}", "-S").stderr


def test_nothing_that_the_extras_bring_would_overwrite_a_cuda_paddle():
    for package in metadata.distributions():
        for wanted in (Requirement(line) for line in package.requires or () if line.startswith("paddlepaddle")):
            assert wanted.marker and not wanted.marker.evaluate({"extra": ""}), package.name


def test_without_a_trainer_the_error_says_what_to_install(tmp_path):
    (tmp_path / "paddle").symlink_to(Path(paddle.__file__).parent)
    code = f"import sys; sys.path.append({str(tmp_path)!r}); from trainer_plugins import Trainer"
    assert "extra [paddlenlp] or [paddleformers]" in python(code, "-S").stderr


@each_trainer
def test_only_an_untested_version_gets_a_warning(package, monkeypatch):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        versions.warn_if_untested.__wrapped__(package)
    runs.stock(package)
    versions.warn_if_untested.cache_clear()
    monkeypatch.setattr(paddle, "__version__", "3.9.0")
    with pytest.warns(RuntimeWarning, match=f"untested on Paddle 3.9.0 with {package} {metadata.version(package)}"):
        packages.load.__wrapped__(package)


@each_trainer
def test_a_missing_method_of_the_trainer_names_the_versions(package, monkeypatch):
    monkeypatch.delattr(runs.stock(package).Trainer, "_load_optimizer_and_scheduler")
    with pytest.raises(RuntimeError, match=f"{package} {metadata.version(package)}.*_load_optimizer_and_scheduler"):
        packages.load.__wrapped__(package)


@each_trainer
def test_a_missing_name_of_paddle_names_the_versions(package, monkeypatch, tmp_path):
    paddle.set_device("cpu")
    monkeypatch.delattr(paddle.base.core.eager, "get_all_grads")
    with pytest.raises(RuntimeError, match=f"Paddle {paddle.__version__}.*{package}.*get_all_grads"):
        runs.train(package, tmp_path, {"offload_optimizer": True})


@each_trainer
def test_a_mistake_in_the_users_code_is_not_blamed_on_the_versions(package, tmp_path):
    class Mistaken(runs.stock(package).TrainerCallback):
        def on_step_end(self, args, state, control, optimizer=None, **kwargs):
            optimizer._no_such_name()

    paddle.set_device("cpu")
    with pytest.raises(AttributeError, match="_no_such_name"):
        runs.train(package, tmp_path, {"offload_optimizer": True}, callbacks=[Mistaken()])


def test_the_plain_names_are_paddlenlps_where_it_is_installed():
    for package in reversed(installed.TRAINERS):
        runs.ours(package)
    expected = runs.stock("paddlenlp" if "paddlenlp" in installed.TRAINERS else "paddleformers")
    assert issubclass(trainer_plugins.Trainer, expected.Trainer)
    assert issubclass(trainer_plugins.TrainingArguments, expected.TrainingArguments)


@each_trainer
def test_the_flags_are_read_from_a_command_line(package, tmp_path):
    parser = import_module(f"{package}.trainer").PdArgumentParser(runs.ours(package).TrainingArguments)
    line = f"--output_dir {tmp_path} --device cpu --offload_optimizer --offload_ratio 0.5 --auto_dp --report_to none"
    (args,) = parser.parse_args_into_dataclasses([*line.split(), "--amp_master_grad", "false"])
    assert args.offload_ratio == 0.5
    assert args.report_to == ["trainer_plugins.offload_optimizer", "trainer_plugins.auto_dp"]


@each_trainer
def test_null_in_a_job_file_is_the_default(package, tmp_path, monkeypatch):
    parser = import_module(f"{package}.trainer").PdArgumentParser(runs.ours(package).TrainingArguments)
    job = {"output_dir": str(tmp_path), "device": "cpu", "amp_master_grad": False}
    job |= {flag.name: None for flag in fields(Flags)}
    found = [parser.parse_dict(dict(job))]
    for suffix in ("json", "yaml") if package == "paddleformers" else ("json",):  # JSON is also YAML
        (file := tmp_path / f"job.{suffix}").write_text(json.dumps(job))
        monkeypatch.setattr(sys, "argv", ["train.py", str(file)])
        found.append(getattr(parser, f"parse_{suffix}_file_and_cmd_lines")())
    for (args,) in found:
        assert vars(Flags()).items() <= vars(args).items()


@installed.long
@pytest.mark.skipif(len(installed.TRAINERS) < 2, reason="needs both trainers")
def test_paddleformers_works_where_it_has_broken_paddlenlp():
    ended = python(
        "from trainer_plugins import OffloadCallback\n"
        "from trainer_plugins.formers import Trainer\n"
        "from paddleformers.trainer import TrainerCallback\n"
        "print(issubclass(OffloadCallback, TrainerCallback))\n"
        "from trainer_plugins import Trainer"
    )
    assert "True" in ended.stdout.split()
    assert "ImportError: paddlenlp cannot be imported" in ended.stderr
    assert "trainer_plugins.formers" in ended.stderr


@pytest.mark.skipif(not installed.PADDLE_2, reason="needs Paddle 2")
def test_static_rewrites_ask_for_paddle_3():
    with pytest.raises(RuntimeError, match="needs Paddle 3, and this is 2"):
        import_module("trainer_plugins.static")
