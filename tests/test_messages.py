"""What a person reads on the console."""

import logging
import re
from functools import partial

import pytest
from paddlenlp.utils.log import logger

from tests import emulated_device as emu
from tests.auto.caps import rows
from tests.support import SMALL, Calls, llama, make_trainer, train
from trainer_plugins.compat import devices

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


@pytest.mark.parametrize(
    ("flags", "length", "remedy"),
    [
        ({}, 4, "Try --offload_optimizer next, or --offload_auto"),
        ({"offload_optimizer": True}, 4, "Try --offload_gradients next"),
        ({"offload_gradients": True}, 256, "Try --recompute next"),
    ],
)
def test_a_full_device_is_explained(tmp_path, flags, length, remedy):
    trainer = make_trainer(tmp_path, partial(llama, SMALL), optimizer_bucket_mb=1, **flags)
    trainer.train_dataset = rows([length] * 4)
    with emu.capped(0):
        cap = devices.reserved_bytes() + (4 if length == 4 else 40) * 2**20
    with emu.capped(cap), pytest.raises(MemoryError, match=rf"holds 25\.\d+ MiB of weights.*{remedy}"):
        trainer.train()
