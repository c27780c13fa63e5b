"""What a person reads on the console."""

import logging
import re
import weakref
from functools import partial

import pytest
from paddlenlp.utils.log import logger

from tests import emulated_device as emu
from tests.processes.jobs import Job
from tests.support import SMALL, Calls, llama, make_trainer, train
from tests.support.caps import rows

pytestmark = pytest.mark.usefixtures("npu")


@pytest.mark.parametrize("disable_tqdm", [True, False])
def test_the_console_has_the_stall_and_the_peak(tmp_path, caplog, monkeypatch, disable_tqdm):
    monkeypatch.setattr(logger.logger, "propagate", True)
    logged = {}
    probe = Calls(on_log=lambda logs, **_: logged.update(logs))
    with caplog.at_level(logging.INFO):
        train(tmp_path, offload_optimizer=True, logging_steps=1, disable_tqdm=disable_tqdm, callbacks=[probe])
    line = next(record.message for record in caplog.records if record.message.startswith("loss: "))
    assert re.findall(r"offload_\w+|device_peak", line) == ["offload_stall", "device_peak"]
    assert "offload_transfer_seconds" in logged
    assert "0 bytes" not in caplog.text


@pytest.mark.parametrize("flag", ["offload_optimizer", "offload_parameters"])
@pytest.mark.parametrize("message", ["Stop.", "(Worded like Paddle's own)"])
def test_the_user_s_error_comes_through_whatever_their_code_holds(tmp_path, flag, message):
    def model():
        network = llama()
        network.llama.norm.notes = awkward
        return network

    def fail(**_):
        held = awkward
        raise LookupError(message if held else None)

    awkward = [weakref.proxy(set())]
    awkward.append(awkward)
    with pytest.raises(LookupError, match=re.escape(message)):
        train(tmp_path, model=model, callbacks=[Calls(on_step_end=fail)], **{flag: True})


REMEDIES = {
    "Try --offload_optimizer next, or --offload_auto": ({}, 4),
    "Try --offload_gradients next": ({"offload_optimizer": True}, 4),
    "Try --recompute next": ({"offload_gradients": True}, 256),
}


def message_of_a_full_device(flags, length, folder):
    emu.release_cache()
    trainer = make_trainer(folder, partial(llama, SMALL), optimizer_bucket_mb=1, **flags)
    trainer.train_dataset = rows([length] * 4)
    with emu.capped(emu.release_cache() + (4 if length == 4 else 40) * 2**20), pytest.raises(MemoryError) as raised:
        trainer.train()
    return str(raised.value)


def scenarios(ranks, device):
    return {remedy: partial(message_of_a_full_device, *job) for remedy, job in REMEDIES.items()}


def test_a_full_device_is_explained(tmp_path):
    job = Job("tests.training.test_messages", 1, "npu", tmp_path)  # here, other tests' tensors and gaps would count too
    for remedy in REMEDIES:
        assert re.search(rf"holds 25\.\d+ MiB of weights.*{remedy}", job[remedy][0])
