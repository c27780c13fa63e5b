"""Installs the package outside the checkout, beside this environment's dependencies, and trains with it."""

import json
import shutil
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

from tests import emulated_device as emu
from tests.processes import forks

ROOT = Path(__file__).parents[2]
FILES = ("setup.py", "pyproject.toml", "requirements.txt", "MANIFEST.in", "README.md")
WHOLE_JOB = {"device": "npu", "max_steps": 4, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
WHOLE_JOB |= {"evaluation_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 4, "save_steps": 100}
WHOLE_JOB |= {"learning_rate": 1e-3, "report_to": "none", "disable_tqdm": True}
SCRIPT = """
import sys
sys.path.insert(0, sys.argv[1])
import trainer_plugins, numpy, paddle
from trainer_plugins import Trainer, TrainingArguments

class Line(paddle.nn.Linear):
    def forward(self, x):
        return {"loss": (super().forward(x) - x.sum(1, keepdim=True)).square().mean()}

rows = numpy.random.default_rng(0).normal(size=(16, 4)).astype("float32")
data = paddle.io.Subset([{"x": row} for row in rows], range(16))
args = TrainingArguments(
    "output", device="cpu", max_steps=60, learning_rate=0.1, save_strategy="no", report_to="none",
    offload_optimizer=True, flatten_param_grads=True,
)
model = Line(4, 1)
Trainer(model=model, args=args, train_dataset=data).train()
assert numpy.allclose(model.weight.numpy(), 1, atol=0.3), model.weight
for name, module in list(sys.modules.items()):
    assert not name.startswith("trainer_plugins") or module.__file__.startswith(sys.argv[1]), module
"""


def run(*command, folder):
    ended = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True, timeout=280)
    assert ended.returncode == 0, ended.stderr[-3000:]
    return ended


def pip(*arguments, folder):
    run(sys.executable, "-m", "pip", *arguments, "--no-deps", folder=folder)


@pytest.fixture(scope="module", params=["wheel", "git"])
def site(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    source = folder / "source"
    shutil.copytree(ROOT / "trainer_plugins", source / "trainer_plugins", ignore=shutil.ignore_patterns("__pycache__"))
    for name in FILES:
        shutil.copy(ROOT / name, source)
    if request.param == "wheel":
        pip("wheel", source, folder=folder)
        (wanted,) = folder.glob("*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m Source"):
            run("git", *command.split(), folder=source)
        wanted = f"git+{source.as_uri()}"
    pip("install", "--target", folder / "site", wanted, folder=folder)
    return folder / "site"


def test_it_trains(site, tmp_path):
    ended = run(sys.executable, "-c", SCRIPT, site, folder=tmp_path)
    assert "fused host update" in ended.stderr


@pytest.mark.parametrize("site", ["wheel"], indirect=True)
@pytest.mark.parametrize("script", ["finetune.py", "dpo.py"])
def test_a_whole_job_on_a_card_smaller_than_its_weights_survives_sigterm(site, tmp_path, script):
    import paddle

    from tests.support import SMALL, assert_close, llama

    def run_job(name, signal_at="never"):
        job = {"model_name_or_path": str(tmp_path / "base"), "output_dir": str(tmp_path / name), **WHOLE_JOB}
        job |= {"eval_with_do_generation": True} if script == "finetune.py" else {}
        (tmp_path / "job.json").write_text(json.dumps(job))
        recipe = ["run", ROOT / "tests/recipes/scripts" / script, tmp_path / "job.json", "--offload_auto"]
        argv = ["-m", "tests.processes.installed_run", site, cap, tmp_path / name / signal_at, *recipe]
        return emu.run_ranks(1, argv, 280, start=forks.start)[0]

    def result(name):
        found = paddle.load(str(tmp_path / name / "model_state.pdparams"), return_numpy=True)
        return {key: value for key, value in found.items() if np.ndim(value)}

    llama(SMALL | {"num_hidden_layers": 3}).save_pretrained(str(tmp_path / "base"))
    cap = (tmp_path / "base/model_state.pdparams").stat().st_size * 9 // 10
    ended = [run_job("whole"), run_job("broken", signal_at="generated-2.npy")]
    assert [one.returncode for one in ended] == [0, -signal.SIGTERM], [one.stderr[-3000:] for one in ended]
    assert [path.name for path in (tmp_path / "broken").glob("checkpoint-*")] in (["checkpoint-2"], ["checkpoint-3"])
    resumed = run_job("broken")
    assert "goes on as before the checkpoint" in resumed.stderr, resumed.stderr[-3000:]
    assert resumed.returncode == 0, resumed.stderr[-3000:]
    assert_close(result("broken"), result("whole"), 0)
    assert np.array_equal(*(np.load(tmp_path / name / "generated-4.npy") for name in ("broken", "whole")))
    with pytest.raises(AssertionError):
        assert_close(result("whole"), result("base"))


def test_it_ships_its_types(site):
    assert (site / "trainer_plugins" / "py.typed").exists()


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ("", set()),
        ("cpu", {"paddlepaddle==3.3.1", "paddlenlp==3.0.0b4"}),
        ("gpu", {"paddlepaddle-gpu==2.6.2", "paddlenlp==2.8.1"}),
        ("dev", set()),
        ("paddlenlp2", {"paddlenlp==2.8.1"}),
        ("paddlenlp", {"paddlenlp==3.0.0b4"}),
        ("paddleformers", {"paddleformers==1.2.0"}),
    ],
)
def test_only_extras_bring_paddle_or_a_trainer(site, extra, expected):
    (package,) = metadata.distributions(name="trainer_plugins", path=[str(site)])
    wanted = [Requirement(line) for line in package.requires]
    wanted = [one for one in wanted if not one.marker or one.marker.evaluate({"extra": extra})]
    assert {f"{one.name}{one.specifier}" for one in wanted if one.name.startswith("paddle")} == expected
