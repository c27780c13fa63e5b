"""What commit eff5da6 released still works: its names, flags, keys and checkpoints."""

import dataclasses
import inspect
import json
import pkgutil
from pathlib import Path

import paddle
import pytest
from paddlenlp.trainer import Trainer as StockTrainer
from paddlenlp.trainer import TrainerCallback
from paddlenlp.trainer import TrainingArguments as StockArguments

from tests.released.write_checkpoints import FORMS, JOB, SIZE
from tests.support import assert_close, make_trainer, outcome, train
from trainer_plugins.__main__ import main

GROUPS = "dp_group=None, mp_group=None"
CALLABLES = {
    "AutoDPCallback": "sharding_level=None, exclude_layer=None",
    "NpuFlattenCallback": "",
    "OffloadCallback": "update=None, bucket_mb=None, gradients=None, directory=None, ratio=None",
    "TrainerMixin": "",
    "in_auto_dp_mode": "",
    "sharded_data_parallel": "model, optimizer=None, config=None",
    "static:Report": "moved=<factory>, left=<factory>",
    "static:cast_parameters_in_optimizer": f"main_program, startup_program, {GROUPS}",
    "static:offload_master_parameters": f"main_program, startup_program, {GROUPS}",
    "static:offload_optimizer_state": "main_program, startup_program",
    "static:rewrite_dist_model": "model, *rewrites",
    "static:shard_parameter_casts": f"main_program, startup_program, group=None, owners=None, offload=False, {GROUPS}",
}
FLAGS = {
    "offload_optimizer": False,
    "offload_update": "auto",
    "offload_gradients": False,
    "offload_dir": None,
    "offload_ratio": 1.0,
    "flatten_param_grads": False,
    "auto_dp": False,
    "auto_dp_sharding_level": 0,
    "auto_dp_exclude_layer": None,
    "optimizer_bucket_mb": 32.0,
}
REPORTERS = {
    "trainer_plugins.offload_optimizer": "OffloadCallback",
    "trainer_plugins.flatten_param_grads": "NpuFlattenCallback",
    "trainer_plugins.auto_dp": "AutoDPCallback",
}
LOGGED = "transfer_seconds update_seconds wait_seconds bytes_to_host bytes_to_device disk_bytes peak_device_bytes"
PLAN_KEYS = (
    "model dtype ranks machines device_memory host_memory reserve model_type parameters buffer_bytes modes fastest "
    "left_out"
)
MODE_KEYS = "name device_bytes host_bytes disk_bytes fits exceeds flags"
CHECK_KEYS = "versions platform trainer device ranks passed features"
FEATURE_KEYS = "name result reason difference tolerance device_bytes stock_device_bytes step_seconds stock_step_seconds"


@pytest.mark.parametrize("name", CALLABLES)
def test_arguments_keep_their_names_order_and_defaults(name):
    found = pkgutil.resolve_name(f"trainer_plugins{'.' if ':' in name else ':'}{name}")
    now = [str(p.replace(annotation=p.empty)) for p in inspect.signature(found).parameters.values()]
    released = CALLABLES[name].split(", ") if CALLABLES[name] else []
    assert now[: len(released)] == released
    assert all("=" in added for added in now[len(released) :])


@pytest.mark.parametrize("module", ["trainer_plugins", "trainer_plugins.nlp"])
def test_the_trainer_and_its_flags(module):
    """tests/pairings has `trainer_plugins.formers`, which needs another environment."""
    assert issubclass(pkgutil.resolve_name(f"{module}:Trainer"), StockTrainer)
    fields = dataclasses.fields(pkgutil.resolve_name(f"{module}:TrainingArguments"))
    assert {field.name: field.default for field in fields}.items() >= FLAGS.items()
    stock = [field.name for field in dataclasses.fields(StockArguments)]
    released = stock + [name for name in FLAGS if name not in stock]
    assert [field.name for field in fields][: len(released)] == released


def test_the_names_in_report_to(tmp_path):
    trainer = make_trainer(tmp_path, offload_optimizer=True, flatten_param_grads=True, auto_dp=True)
    assert trainer.args.report_to == list(REPORTERS)
    plain = StockTrainer(trainer.model, args=StockArguments(str(tmp_path), device="cpu", report_to=list(REPORTERS)))
    assert {type(callback).__name__ for callback in plain.callback_handler.callbacks} >= set(REPORTERS.values())


def test_the_logged_keys(npu, tmp_path):
    class Reporter(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            seen.update(logs)

    seen = set()
    train(tmp_path, callbacks=[Reporter()], offload_optimizer=True, logging_steps=1, max_steps=1)
    assert seen >= {f"offload_{name}" for name in LOGGED.split()}


def test_the_keys_and_options_of_plan(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "num_attention_heads": 4, **SIZE}))
    options = (
        "--device-memory 1GB --host-memory 1GB --reserve 1MB --ranks 2 --machines 2 --dtype fp16 --accumulation 2 "
        "--bucket-mb 1 --offload-dir state --json"
    )
    assert main(["plan", str(tmp_path), *options.split()]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report.keys() >= set(PLAN_KEYS.split())
    assert all(mode.keys() >= set(MODE_KEYS.split()) for mode in (*report["modes"], report["fastest"]))


def test_the_keys_and_options_of_check(tmp_path):
    argv = [
        "check",
        "--device",
        "cpu",
        "--only",
        "offload ratio 0.5",
        "--verbose",
        "--json",
        "--output",
        tmp_path / "r",
    ]
    assert main(list(map(str, argv))) == 0
    report = json.loads((tmp_path / "r").read_text())
    assert report.keys() >= set(CHECK_KEYS.split())
    assert report["features"][0].keys() >= set(FEATURE_KEYS.split())


@pytest.mark.parametrize("form", FORMS)
def test_checkpoints_of_version_1_resume(npu, tmp_path, form):
    saved, job = Path(__file__).parent / "version_1" / form / "checkpoint-3", JOB | FORMS[form]
    expected = outcome(train(tmp_path, saved, trainer_class=StockTrainer, **job))
    resumed = outcome(train(tmp_path, saved, offload_optimizer=True, **job))
    assert_close(resumed, {name: expected[name] for name in resumed}, 1e-3)
    assert_close(resumed, outcome(train(tmp_path, **job)), 2e-2)
    arguments = paddle.load(str(saved / "training_args.bin"))
    assert dataclasses.asdict(arguments)["offload_optimizer"]
