"""A base that is already quantised streams as it is. The oracle is the stock trainer."""

from functools import partial

import pytest

from tests import emulated_device as emu
from tests.support import SMALL, Calls, assert_close, llama, train, weights
from tests.support.bases import BASE, loaded, round_in_place, with_adapters
from tests.support.quantised import saved_in_int8, with_block_linears, without_cuda
from tests.support.streaming import hosted

JOB = {"adam_epsilon": 1e-3, "max_steps": 3, "learning_rate": 1e-2}
HALF = {"bf16": True, "fp16_opt_level": "O2"}
MLP = ("gate_proj", "up_proj", "down_proj")
PLACES = [{}, {"offload_dir": "scratch"}]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def mixed(size=BASE):
    """Its MLPs are quantised, and its attention is not."""
    return with_adapters(with_block_linears(llama(size, max_position_embeddings=8), MLP), [".*q_proj.*"])


def with_norms_trained(model):
    """PaddleNLP's adapters for its quantised layers need a CUDA extension."""
    for name, param in model.named_parameters():
        param.stop_gradient = "norm" not in name
    return model


@pytest.mark.usefixtures("lazy_device")
@pytest.mark.parametrize("flags", [*PLACES, {"gradient_accumulation_steps": 2, "recompute": True}])
def test_codes_and_scales_give_stocks_result(tmp_path, flags):
    ours = train(tmp_path, model=hosted(mixed), offload_parameters=True, **JOB, **flags)
    job = {name: value for name, value in flags.items() if name != "offload_dir"}
    assert_close(weights(ours.model), weights(train(tmp_path, model=mixed, **JOB, **job).model))


@pytest.mark.usefixtures("npu")
@pytest.mark.parametrize("flags", PLACES)
def test_only_the_stored_bytes_move(tmp_path, flags):
    sent = []
    calls = [Calls(on_step_end=lambda **_: sent.append(emu.counters()["h2d_bytes"]))]
    model = hosted(partial(mixed, SMALL | {"vocab_size": 64}))
    ours = train(tmp_path, model=model, callbacks=calls, offload_parameters=True, optimizer_bucket_mb=1, **JOB, **flags)
    stored = sum(values.nbytes for values in weights(ours.model).values())
    assert stored < sent[-1] - sent[-2] <= 2 * stored  # a forward and a backward pass


@pytest.mark.usefixtures("npu")
@pytest.mark.parametrize("flags", PLACES)
def test_frozen_bits_round_neither_codes_nor_scales(tmp_path, flags):
    ours = train(tmp_path, model=hosted(mixed), offload_frozen_bits=4, **JOB, **flags)
    stock = train(tmp_path, model=lambda: round_in_place(mixed(), 4), **JOB)
    found, expected = ({k: v for k, v in weights(one.model).items() if "proj.weight" not in k} for one in (ours, stock))
    assert_close(found, expected)


@pytest.mark.usefixtures("npu")
@pytest.mark.parametrize(("shard", "flags"), [("1GB", {}), ("40KB", {"offload_dir": "scratch"})])
def test_paddlenlps_own_format_loads_on_the_host_and_trains(tmp_path, shard, flags):
    folder, held = saved_in_int8(tmp_path / "base", BASE, shard=shard), []

    def model(hosted):
        before = emu.live_bytes()
        base = loaded(folder, hosted=hosted, dtype="bfloat16")
        held.append(emu.live_bytes() - before)
        return with_norms_trained(base)

    with without_cuda():
        ours = train(tmp_path, model=partial(model, True), offload_parameters=True, **JOB, **HALF, **flags)
        stock = train(tmp_path, model=partial(model, False), **JOB, **HALF)
    assert held[0] < 0.2 * held[1]
    found, expected = weights(ours.model), weights(stock.model)
    assert_close(found, expected, 3e-2)
    assert_close(*({k: v for k, v in one.items() if "norm" not in k} for one in (found, expected)), 0)


@pytest.mark.usefixtures("npu")
def test_frozen_bits_are_refused_where_all_is_quantised(tmp_path):
    folder = saved_in_int8(tmp_path / "base", BASE)
    with pytest.raises(ValueError, match="this model has none"):
        train(tmp_path, model=lambda: with_norms_trained(loaded(folder)), offload_frozen_bits=4, **HALF)
