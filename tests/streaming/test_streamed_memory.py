"""Device and host bytes with streamed weights, from before the model is built until after it is saved."""

import gc
import weakref
from functools import partial

import numpy as np
import paddle
import pytest
from safetensors.numpy import save_file

from tests import emulated_device as emu
from tests.support import (
    DEEP,
    SMALL,
    Calls,
    Tokens,
    assert_close,
    llama,
    make_trainer,
    parameter_count,
    train,
    weights,
)
from tests.support.host_bytes import JOB, built, host_bytes
from trainer_plugins import on_host
from trainer_plugins.compat.paddle import devices
from trainer_plugins.foundation import host_limits
from trainer_plugins.runtime.stash import Saved

pytestmark = pytest.mark.usefixtures("npu")
MIB = 2**20
SMALL_ROOM, LAYER_MIB = 16 * MIB, 1.51  # in that room, a decoder layer is too large to be one group


def peak(folder, size, tokens=(1, 4), config=(), with_build=True, **flags):
    emu.reset_peak()
    before = emu.live_bytes()
    trainer = make_trainer(
        folder, partial(built, size, **dict(config)), per_device_train_batch_size=tokens[0], **JOB | flags
    )
    trainer.train_dataset = Tokens(length=tokens[1])
    if not with_build:
        emu.reset_peak()
    trainer.train()
    trainer.evaluate()
    trainer.save_model()
    print(size["num_hidden_layers"], tokens, flags, (emu.peak_bytes() - before) / MIB)
    return (emu.peak_bytes() - before) / MIB


def test_weights_do_not_set_the_peak(tmp_path):
    with emu.capped(SMALL_ROOM):
        small, deep = peak(tmp_path, SMALL), peak(tmp_path, DEEP)
    assert deep <= 6
    assert deep - small <= 1.2


def test_with_room_the_peak_rises_by_less_than_three_layers(tmp_path):
    with emu.capped(SMALL_ROOM):
        split = peak(tmp_path, SMALL)
    assert split < peak(tmp_path, SMALL) < split + 3 * LAYER_MIB


@pytest.mark.parametrize("kind", ["none", "recompute", "reentrant"])
def test_nor_do_activations(tmp_path, kind):
    flags = {"recompute": kind != "none", "config": {"recompute_use_reentrant": kind == "reentrant"}}
    sizes = (SMALL, DEEP) if kind == "none" else (SMALL | {"num_hidden_layers": 3}, SMALL)
    with emu.capped(SMALL_ROOM):
        small, deep = (peak(tmp_path, size, (2, 128), offload_activations=True, **flags) for size in sizes)
    assert deep <= 18
    assert deep <= 1.1 * small if kind == "none" else deep - small < 0.25  # five layers' inputs are 0.6 MiB


def test_a_frozen_base_leaves_during_the_backward_pass(tmp_path):
    with emu.capped(SMALL_ROOM):
        assert peak(tmp_path, SMALL, (1, 16), {"lora": True}, offload_activations=True) <= 6


def test_a_tied_table_is_not_there_three_times(tmp_path):
    size = SMALL | {"vocab_size": 32768, "num_hidden_layers": 1}
    assert peak(tmp_path, size, config={"tie_word_embeddings": True}, with_build=False) <= 2.25 * 16


@pytest.mark.parametrize("kind", ["none", "recompute", "reentrant"])
def test_traffic(tmp_path, kind):
    last = {}
    probe = Calls(on_step_begin=lambda **_: emu.reset_counters(), on_step_end=lambda **_: last.update(emu.counters()))
    model = partial(built, SMALL, max_position_embeddings=8, recompute_use_reentrant=kind == "reentrant")  # no buffers
    count = parameter_count(train(tmp_path, model=model, callbacks=[probe], recompute=kind != "none", **JOB).model)
    print(kind, last["h2d_bytes"] / count, last["d2h_bytes"] / count)
    assert 3.8 < last["h2d_bytes"] / count <= 4.2
    assert 1.9 < last["d2h_bytes"] / count <= 2.1


@pytest.mark.parametrize(
    ("flags", "limit"),
    [({}, 16.5), ({"lora": True}, 2.2), ({"disk": True}, 2.5), ({"disk": True, "gradient_accumulation_steps": 2}, 4.5)],
    ids=str,
)
def test_host_bytes(tmp_path, flags, limit):
    directory = {"offload_dir": str(tmp_path), "optimizer_bucket_mb": 0.125} if "disk" in flags else {}
    loading, training = host_bytes(tmp_path, **{name: flags[name] for name in flags.keys() - {"disk"}}, **directory)
    assert 2 <= loading <= 2.2
    assert limit - 0.55 <= training <= limit


def test_a_layer_that_exceeds_the_device(tmp_path):
    size = SMALL | {"vocab_size": 2**16, "num_hidden_layers": 1}
    trainer = make_trainer(tmp_path, partial(built, size), **JOB)
    with emu.capped(40 * MIB), pytest.raises(MemoryError, match=r"llama\.embed_tokens\.weight alone needs 64\.00 MiB"):
        trainer.train()
    with emu.capped(0), pytest.raises(MemoryError, match=r"Embedding alone needs 1\.00 GiB"), on_host():
        paddle.nn.Embedding(2**18, 2**10)


def test_a_model_that_is_not_offloaded_and_does_not_fit(tmp_path):
    trainer = make_trainer(tmp_path, partial(built, SMALL | {"vocab_size": 2**18, "num_hidden_layers": 1}))
    with emu.capped(0), pytest.raises(MemoryError, match="Add --offload_parameters"):
        trainer.train()


def test_too_little_host_memory(tmp_path, monkeypatch):
    trainer = make_trainer(tmp_path, partial(built, SMALL), **JOB)
    monkeypatch.setattr(host_limits, "memory", lambda: host_limits.Memory(2**40, 2**17))
    with pytest.raises(MemoryError, match=r"need 100\.\d+ MiB of host memory, and 12\.\d+ MiB is available"):
        trainer.train()
    with pytest.raises(MemoryError, match=r"needs 256\.00 KiB of host memory, and 128\.00 KiB"):
        built(SMALL)


@pytest.mark.parametrize("flag", ["offload_parameters", "offload_activations", "offload_auto"])
def test_neither_a_step_nor_a_run_leaves_anything_behind(tmp_path, flag):
    def count_saves(**_):
        saves.append(sum(type(found) is Saved for found in gc.get_objects()))

    saves = []
    gc.collect()
    before = emu.live_bytes()
    job = {"max_steps": 3, "optimizer_bucket_mb": 1, "callbacks": [Calls(on_step_end=count_saves)], flag: True}
    trainer = train(tmp_path, model=partial(llama, SMALL | {"num_hidden_layers": 2}), **job)
    weight = weakref.ref(trainer.model.lm_head)
    del trainer
    gc.collect()
    assert saves[-1] <= saves[0]
    assert weight() is None
    assert emu.live_bytes() - before < 4096


@pytest.mark.parametrize("source", ["torch", "paddle.load"])
def test_a_weight_file_never_lies_whole_on_the_device(tmp_path, source):
    with devices.using("cpu"):
        original = llama(SMALL | {"num_hidden_layers": 3}, architectures=["LlamaForCausalLM"])
    expected = weights(original)
    original.config.save_pretrained(str(tmp_path))
    paddle.save(original.state_dict(), str(tmp_path / "own"))
    as_torch = {
        name.replace("llama.", "model."): np.ascontiguousarray(values if "embed" in name else values.T)
        for name, values in expected.items()
    }
    save_file(as_torch, tmp_path / "model.safetensors", {"format": "pt"})
    gc.collect()
    emu.reset_peak()
    before = emu.live_bytes()
    with on_host():
        if source == "torch":
            model = type(original).from_pretrained(str(tmp_path), convert_from_torch=True, dtype="float32")
        else:
            model = llama(SMALL | {"num_hidden_layers": 3}, seed=1)
            model.set_state_dict(paddle.load(str(tmp_path / "own")))
    assert emu.peak_bytes() - before < parameter_count(model)
    assert_close(weights(model), expected, 0)
