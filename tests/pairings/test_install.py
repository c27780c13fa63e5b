"""Installs the package outside the checkout, beside this environment's dependencies, and trains with it."""

import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
FILES = ("setup.py", "pyproject.toml", "requirements.txt", "MANIFEST.in", "README.md")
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
