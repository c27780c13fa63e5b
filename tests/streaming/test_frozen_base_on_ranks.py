"""A base in files, exact or rounded, under `--auto_dp`."""

from functools import partial

import paddle
import pytest

from tests.processes.jobs import Job
from tests.support import assert_as_one_rank, train, weights
from tests.support.bases import loaded, round_in_place, saved, with_adapters
from trainer_plugins.streaming import placing

JOB = {"adam_epsilon": 1e-3, "max_steps": 2, "learning_rate": 1e-2}
CASES = {"exact": (0, None), "4 bits": (0, 4), "8 bits at level 3": (3, 8)}


def adapters(model):
    return {name: value for name, value in weights(model).items() if "lora" in name}


def on_ranks(level, bits, folder):
    flags = {"auto_dp": True, "auto_dp_sharding_level": level, "offload_parameters": True, "offload_frozen_bits": bits}
    flags |= {"offload_dir": str(folder / "scratch"), "gradient_accumulation_steps": 3}
    model = train(folder, model=lambda: with_adapters(loaded(folder.parent / "base")), **JOB, **flags).model
    files = {file.name for copy in placing.host_copies(model) if copy.filed for file in copy.filed.files}
    return adapters(model), files


def scenarios(ranks, device):
    return {name: partial(on_ranks, *case) for name, case in CASES.items()}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    paddle.set_device("cpu")
    saved((folder := tmp_path_factory.mktemp("ranks")) / "base")
    return Job(__name__, 2, "npu", folder)


@pytest.mark.parametrize("name", CASES)
def test_ranks_train_as_one_and_copy_no_file(job, npu, tmp_path, name):
    def model():
        base, bits = with_adapters(loaded(job.folder / "base", hosted=False)), CASES[name][1]
        return round_in_place(base, bits) if bits else base

    found, files = zip(*job[name], strict=True)
    assert_as_one_rank(found, adapters(train(tmp_path, model=model, gradient_accumulation_steps=6, **JOB).model))
    assert files == ({str(job.folder / "base" / "model.safetensors")},) * 2
