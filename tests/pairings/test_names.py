"""A name that this package recognises is in every pairing, and a release that changes one stops the run."""

import sys
from importlib import import_module
from importlib.util import spec_from_file_location
from pathlib import Path

import pytest

from tests.pairings import installed, runs
from tests.pairings.runs import paddle
from trainer_plugins.compat import names

each_trainer = pytest.mark.parametrize("package", installed.TRAINERS)


@pytest.fixture
def rename(tmp_path, monkeypatch):
    """Makes a module's file one in which a name has another spelling."""

    def rename(module, old):
        source = Path(import_module(module).__file__).read_text(encoding="utf-8")
        assert old in source
        (file := tmp_path / "renamed.py").write_text(source.replace(old, f"{old}_2"), encoding="utf-8")
        monkeypatch.setattr(sys.modules[module], "__spec__", spec_from_file_location(module, file))
        names._check.cache_clear()

    return rename


@each_trainer
def test_this_pairing_has_every_name(package):
    runs.stock(package)
    for feature in names.Feature:
        if feature is not names.Feature.STATIC or not installed.PADDLE_2:
            names.require(feature)


@each_trainer
@pytest.mark.parametrize(
    ("module", "old"),
    [
        ("{}.trainer.trainer", "_inner_training_loop"),
        ("{}.trainer.trainer", "decay_parameters"),
        ("paddle.distributed.fleet.utils.mix_precision_utils", "param_hook"),
    ],
    ids=["method", "closure variable", "nested function"],
)
def test_a_rename_stops_the_run_and_names_the_versions(package, module, old, rename, tmp_path):
    paddle.set_device("cpu")
    runs.stock(package)
    rename(module.format(package), old)
    with pytest.raises(RuntimeError, match=f"missing.*Paddle {paddle.__version__}.*{package}.*{old}.*tested pairings"):
        runs.train(package, tmp_path, {"offload_optimizer": True})


def test_a_rename_stops_only_the_features_that_rely_on_it(rename):
    rename("paddle.distributed.fleet.recompute.recompute", "holder_list")
    names.require(names.Feature.STEP)
    with pytest.raises(RuntimeError, match="holder_list in paddle"):
        names.require(names.Feature.ACTIVATIONS)
