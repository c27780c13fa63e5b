"""A job that is sent SIGTERM: `python -m tests.support.preempted SCENARIO FOLDER DEVICE`."""

import ctypes
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import paddle
import paddlenlp.trainer

from tests.support import Calls, llama, make_trainer, weights

SAVES = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1, "max_steps": 6}
SHARDED = {"auto_dp": True, "auto_dp_sharding_level": 3, "offload_parameters": True, "gradient_accumulation_steps": 3}


def in_step(number, action):
    return Calls(on_step_begin=lambda state, **_: state.global_step == number - 1 and action())


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def from_outside(script):
    return subprocess.Popen(["bash", "-c", script], start_new_session=True)


def job(folder, *callbacks, **flags):
    return make_trainer(folder, callbacks=callbacks, **{"offload_optimizer": True, **SAVES, **flags})


def group_with_workers(folder):
    """Under the stock trainer, with the one flag that leaves the step alone."""
    os.setsid()
    flags = {"offload_optimizer": False, "offload_activations": True, "dataloader_num_workers": 1, "save_steps": 50}
    strike = in_step(1, lambda: (from_outside(f"kill -TERM -- -{os.getpid()}").wait(), time.sleep(0.3)))
    listing = in_step(1, lambda: print("workers:", *(one.pid for one in multiprocessing.active_children())))
    trainer = job(folder, listing, strike, trainer_class=paddlenlp.trainer.Trainer, **flags)
    trainer.data_collator = paddle.io.dataloader.collate.default_collate_fn  # the stock one can crash a worker
    trainer.train()


def on_a_thread(folder):
    trainer = job(folder, in_step(3, terminate))
    thread = threading.Thread(target=trainer.train)
    thread.start()
    thread.join()


def under_the_launcher(folder):
    """The test, which is its parent, signals it once it has begun a step."""

    def wait():
        (folder / "begun").touch()
        while not (folder / "sent").exists():
            time.sleep(0.02)

    job(folder, in_step(3, wait)).train()


def twice_in_a_save(folder):
    """The second signal comes while C code holds Python's interpreter lock."""
    trainer = job(folder, in_step(3, terminate))
    save_model = trainer.save_model

    def stuck(*args, **kwargs):
        save_model(*args, **kwargs)
        if trainer.state.global_step == 3:
            from_outside(f"sleep 0.2; kill -TERM {os.getpid()}")
            lock = ctypes.create_string_buffer(64)
            for _ in range(2):
                ctypes.PyDLL(None).pthread_mutex_lock(lock)

    trainer.save_model = stuck
    trainer.train()


def in_the_background(folder):
    job(folder, in_step(3, terminate), unified_checkpoint=True, unified_checkpoint_config="async_save").train()


def no_saves(folder):
    job(folder, in_step(3, terminate), save_strategy="no").train()


def after_an_exception(folder):
    with suppress(ZeroDivisionError):
        job(folder, in_step(3, lambda: 1 / 0), trainer_class=paddlenlp.trainer.Trainer).train()
    terminate()
    time.sleep(20)


def one_of_two_ranks(folder):
    rank = paddle.distributed.get_rank()
    model = lambda: llama(attention_dropout=0.1)  # noqa: E731
    if (folder / "run").exists():
        (trainer := job(folder / "run", model=model, **SHARDED)).train(resume_from_checkpoint=True)
        (folder / f"resumed{rank}").write_bytes(pickle.dumps(weights(trainer.model)))
    else:
        (trainer := job(folder / "whole", model=model, **SHARDED)).train()
        (folder / f"whole{rank}").write_bytes(pickle.dumps(weights(trainer.model)))
        job(folder / "run", in_step(3, lambda: rank == 1 and terminate()), model=model, **SHARDED).train()


if __name__ == "__main__":
    scenario, folder, device = sys.argv[1:]
    paddle.set_device(device if device == "cpu" else f"{device}:{paddle.distributed.get_rank()}")
    globals()[scenario](Path(folder))
