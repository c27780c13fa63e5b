"""Progress bars, with no delay so that short work shows them."""

import re
from functools import partial

import pytest

from tests import emulated_device as emu
from tests.support import make_trainer
from tests.support.bases import loaded, saved, with_adapters
from trainer_plugins.foundation import progress
from trainer_plugins.memory import host_memory

pytestmark = pytest.mark.usefixtures("npu")


def shown(capsys):
    """The last state of each of our bars, which count bytes."""
    return dict(re.findall(r"([A-Z][a-z' ]+): +(\S[^\r\n]*B/s)", capsys.readouterr().err))


@pytest.fixture
def job(tmp_path, monkeypatch):
    def run(resume=None, **flags):
        model = partial(loaded, folder)
        settings = {"max_steps": 1, "save_strategy": "steps", "save_steps": 1, "disable_tqdm": False} | flags
        adapted = (lambda: with_adapters(model())) if "offload_frozen_bits" in flags else model
        make_trainer(tmp_path / "out", adapted, offload_parameters=True, **settings).train(resume)

    folder = saved(tmp_path / "base")
    monkeypatch.setattr(host_memory, "_pins", [host_memory.Pins(emu.PageLocks(), 1 << 30)])
    return run


def test_each_kind_of_work_has_a_bar(job, capsys, monkeypatch):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    job()
    bars = shown(capsys)
    assert progress.BUILDING in bars
    assert [bars[title][:4] for title in (progress.LOADING, progress.PINNING, progress.SAVING)] == ["100%"] * 3
    job(resume=True, max_steps=2)
    assert {progress.RESUMING, progress.LOADING_STATE} <= shown(capsys).keys()
    job(offload_frozen_bits=4, save_strategy="no")
    assert shown(capsys)[progress.QUANTISING].startswith("100%")


@pytest.mark.parametrize(("delay", "rank", "is_disabled"), [(3600, 0, False), (0, 1, False), (0, 0, True)])
def test_none_for_short_work_on_further_ranks_or_if_disabled(job, capsys, monkeypatch, delay, rank, is_disabled):
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
    monkeypatch.setenv("PADDLE_RANK_IN_NODE", str(rank))
    job(disable_tqdm=is_disabled)
    assert not shown(capsys)
