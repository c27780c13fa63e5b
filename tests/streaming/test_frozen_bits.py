"""`--offload_frozen_bits`. The oracle is the stock trainer on a base that a plain implementation has rounded."""

import tracemalloc
from functools import partial

import numpy as np
import paddle
import pytest

import trainer_plugins
from tests import emulated_device as emu
from tests.support import (
    DEEP,
    Calls,
    array,
    assert_close,
    default_dtype,
    llama,
    make_trainer,
    parameter_count,
    train,
    weights,
)
from tests.support.bases import BASE, loaded, round_in_place, rounded, saved, saved_for_torch, with_adapters
from tests.support.streaming import Block, Network, hosted
from trainer_plugins import OffloadCallback

JOB = {"adam_epsilon": 1e-3, "max_steps": 3, "learning_rate": 1e-2}
HALF = {"bf16": True, "fp16_opt_level": "O2"}
UP = "model.llama.layers.0.mlp.up_proj.weight"


def adapted(dtype="float32"):
    with default_dtype(dtype):
        return with_adapters(llama(BASE))


def adapters(trainer):
    return {name: value for name, value in weights(trainer.model).items() if "lora" in name}


def base(model):
    return {name: value for name, value in weights(model).items() if "lora" not in name}


def on_rounded(folder, bits, model=adapted, **job):
    return train(folder, model=lambda: round_in_place(model(), bits), **JOB | job)


@pytest.mark.parametrize("bits", [8, 4])
def test_on_the_cpu(tmp_path, bits):
    ours = train(tmp_path, model=adapted, offload_frozen_bits=bits, **JOB)
    assert_close(adapters(ours), adapters(on_rounded(tmp_path, bits)))
    with pytest.raises(AssertionError):
        assert_close(adapters(ours), adapters(train(tmp_path, model=adapted, **JOB)), 1e-4)


@pytest.mark.usefixtures("lazy_device")
@pytest.mark.parametrize(
    ("bits", "job", "flags"),
    [
        (8, {}, {}),
        (4, {}, {}),
        (4, {"gradient_accumulation_steps": 4, "recompute": True}, {"offload_activations": True}),
        (8, {"gradient_accumulation_steps": 4}, {"offload_dir": "scratch", "optimizer_bucket_mb": 1}),
        (4, {"recompute": True}, {"offload_dir": "scratch", "flatten_param_grads": True}),
        (4, {}, {"offload_ratio": 0.5}),
        (8, {}, {"offload_ratio": 0.0}),
        (4, {"gradient_accumulation_steps": 2}, {"offload_auto": True}),
    ],
)
def test_the_passes_see_the_rounded_base_and_all_other_code_the_original(tmp_path, monkeypatch, bits, job, flags):
    monkeypatch.chdir(tmp_path)
    ours = train(tmp_path, model=hosted(adapted), offload_frozen_bits=bits, **JOB, **job, **flags)
    stock = on_rounded(tmp_path, bits, **job)
    assert_close(adapters(ours), adapters(stock))
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-6)
    assert_close(base(ours.model), base(adapted()), 0)


@pytest.mark.usefixtures("npu")
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("dtype", "job"), [("bfloat16", HALF), ("float16", {"fp16": True, "fp16_opt_level": "O2"})])
def test_half_precision_expands_to_the_same_bits(tmp_path, dtype, job, bits):
    model = partial(adapted, dtype)
    ours = train(tmp_path, model=model, callbacks=[OffloadCallback(frozen_bits=bits)], **JOB | job | {"max_steps": 1})
    stock, ids = round_in_place(model(), bits), paddle.to_tensor([[1, 2, 3]])
    stock.set_state_dict(ours.model.get_trainable_state_dict())
    with paddle.amp.auto_cast(level="O2", dtype=dtype):
        np.testing.assert_array_equal(array(ours.model(ids)[0]), array(stock(ids)[0]))


@pytest.mark.usefixtures("npu")
def test_a_plain_loop_and_layers_of_the_users_own(tmp_path):
    def run(prepare):
        model = Network()
        for param in model.blocks.parameters():
            param.stop_gradient = param.ndim > 1
        optimizer = paddle.optimizer.SGD(0.5, parameters=[p for p in model.parameters() if not p.stop_gradient])
        prepare(model, optimizer)
        for _ in range(3):
            model(ids := paddle.to_tensor([[1, 2, 3]]), ids)[0].backward()
            optimizer.step()
            optimizer.clear_grad()
        return {name: value for name, value in weights(model).items() if "blocks" not in name or "bias" in name}

    def by_hand(model, _):
        for param in [param for param in model.blocks.parameters() if param.ndim > 1][:-1]:
            param.set_value(rounded(array(param), "float32", 4))

    assert_close(run(partial(trainer_plugins.offload, frozen_bits=4)), run(by_hand))


@pytest.mark.usefixtures("npu")
@pytest.mark.parametrize("accumulation", [1, 4])
def test_code_that_reads_and_keeps_a_weight_between_passes_changes_nothing(tmp_path, accumulation):
    seen, kept = [], []

    class Reading(trainer_plugins.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            loss = super().compute_loss(model, inputs, *args, **kwargs)
            seen.append(array(model.model.llama.layers[2].mlp.up_proj.weight))
            return loss

    def keep(model, **_):
        kept.append(model.model.llama.layers[0].mlp.up_proj.weight)
        np.testing.assert_array_equal(paddle.assign(kept[0]).numpy(), original[UP])

    original, job = base(adapted()), {"gradient_accumulation_steps": accumulation}
    callbacks = [Calls(on_step_end=keep)]
    ours = train(
        tmp_path, model=adapted, callbacks=callbacks, trainer_class=Reading, offload_frozen_bits=4, **JOB, **job
    )
    assert_close(adapters(ours), adapters(on_rounded(tmp_path, 4, **job)))
    np.testing.assert_array_equal(seen, [original[UP.replace(".0.", ".2.")]] * 3 * accumulation)


@pytest.mark.usefixtures("npu")
@pytest.mark.parametrize("flags", [{}, {"offload_dir": "scratch"}])
def test_a_merge_and_a_save_use_the_originals(tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    folder, options = saved_for_torch(tmp_path / "base"), {"convert_from_torch": True}
    ours = train(
        tmp_path, model=lambda: with_adapters(loaded(folder, **options)), offload_frozen_bits=4, **JOB, **flags
    )
    stock = with_adapters(loaded(folder, hosted=False, **options))
    stock.set_state_dict(ours.model.get_trainable_state_dict())
    before = base(stock.model)
    ours.model.merge()
    stock.merge()
    ours.model.restore_original_model().save_pretrained("merged", safe_serialization=True)
    expected = base(stock.model)
    assert_close(weights(loaded("merged", hosted=False)), expected, 0)
    assert not np.array_equal(expected[name := "llama.layers.0.mlp.down_proj.weight"], before[name])


@pytest.mark.usefixtures("npu")
def test_resuming_gives_the_same_run(tmp_path):
    folder, job = saved(tmp_path / "base"), JOB | {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}
    run = partial(train, model=lambda: with_adapters(loaded(folder)), offload_frozen_bits=4, **job)
    whole = run(tmp_path / "whole")
    assert_close(
        weights(run(tmp_path / "rest", resume=tmp_path / "whole" / "checkpoint-2").model), weights(whole.model), 0
    )


def half_frozen():
    model = llama(BASE)
    for param in model.llama.layers[:2].parameters():
        param.stop_gradient = True
    return model


@pytest.mark.usefixtures("npu")
@pytest.mark.parametrize("unified", [False, True])
def test_checkpoints_of_a_partly_frozen_model_have_the_originals(tmp_path, unified):
    job = JOB | {"save_strategy": "steps", "save_steps": 2, "unified_checkpoint": unified, "offload_frozen_bits": 8}
    whole = train(tmp_path / "whole", model=half_frozen, **job)
    stored, name = weights(loaded(tmp_path / "whole" / "checkpoint-2", hosted=False)), UP.removeprefix("model.")
    np.testing.assert_array_equal(stored[name], weights(half_frozen())[name])
    rest = train(tmp_path / "rest", model=half_frozen, resume=tmp_path / "whole" / "checkpoint-2", **job)
    assert_close(weights(rest.model), weights(whole.model), 0)


@pytest.mark.usefixtures("npu")
def test_a_weight_that_is_unfrozen_goes_on_from_its_original(tmp_path):
    name = UP.removeprefix("model.")
    original = weights(half_frozen())[name]

    def thaw(is_stock, state, model, **_):
        if state.global_step == 1:
            weight = model.llama.layers[0].mlp.up_proj.weight
            weight.stop_gradient = False
            if is_stock:
                weight.set_value(original)

    def optimizer(model, schedule):
        return paddle.optimizer.AdamW(schedule, parameters=model.parameters(), epsilon=1e-3)

    calls = [Calls(on_step_end=partial(thaw, False))]
    ours = train(tmp_path, model=half_frozen, optimizer=optimizer, callbacks=calls, offload_frozen_bits=4, **JOB)
    stock = on_rounded(
        tmp_path, 4, half_frozen, optimizer=optimizer, callbacks=[Calls(on_step_end=partial(thaw, True))]
    )
    assert_close({name: weights(ours.model)[name]}, {name: weights(stock.model)[name]})


@pytest.mark.usefixtures("npu")
@pytest.mark.parametrize(("bits", "up", "host"), [(8, 1.2, 1.15), (4, 0.7, 0.65)])
def test_bytes_of_a_frozen_parameter(tmp_path, bits, up, host):
    folder, sent = saved(tmp_path / "base", DEEP, "bfloat16"), []

    def note(**_):
        sent.append(emu.counters()["h2d_bytes"])
        traces = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
        held.append(sum(trace.size for trace in traces.traces))

    held, flags = [], {"offload_frozen_bits": bits, "optimizer_bucket_mb": 0.25, **HALF, **JOB}
    tracemalloc.start()
    try:
        trainer = make_trainer(
            tmp_path,
            lambda: with_adapters(loaded(folder, dtype="bfloat16"), [".*q_proj.*"]),
            [Calls(on_step_end=note)],
            **flags,
        )
        note()
        trainer.train()
    finally:
        tracemalloc.stop()
    count = parameter_count(trainer.model)
    print(bits, found := ((sent[-1] - sent[-2]) / 2 / count, max(held) / count))
    assert found[0] <= up
    assert found[1] <= host


@pytest.mark.usefixtures("gapless_device")
def test_auto_keeps_codes_on_a_device_that_the_exact_base_would_not_fit(tmp_path):
    def model():
        with default_dtype("bfloat16"):
            return with_adapters(llama(DEEP, max_position_embeddings=8))

    sent = []
    calls = [Calls(on_step_end=lambda **_: sent.append(emu.counters()["h2d_bytes"]))]
    with emu.capped(emu.release_cache() + 36 * 2**20):  # the weights take 49 MiB
        train(tmp_path, model=hosted(model), callbacks=calls, offload_auto=True, offload_frozen_bits=4, **HALF, **JOB)
    assert sent[-1] - sent[-2] < 2**20


@pytest.mark.parametrize("bits", [0, 2, 16, 4.0, True, "4"])
def test_other_bits_are_refused(bits):
    with pytest.raises(ValueError, match="is 8 or 4"):
        OffloadCallback(frozen_bits=bits)


def test_a_model_with_nothing_frozen_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"this model has none\. Train adapters"):
        train(tmp_path, offload_frozen_bits=4)


@pytest.mark.usefixtures("npu")
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_weight_that_is_not_finite_is_named(tmp_path, bad):
    trainer = make_trainer(tmp_path, adapted, offload_frozen_bits=8)
    trainer.model.model.llama.layers[0].mlp.up_proj.weight[5, 7] = bad
    with pytest.raises(ValueError, match=f"{UP} holds NaN or infinity"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.usefixtures("npu")
def test_a_pass_that_writes_to_a_rounded_weight_stops(tmp_path):
    class Decaying(Block):
        def forward(self, hidden):
            self.first.weight.scale_(0.5)
            return super().forward(hidden)

    def model():
        network = Network(Decaying)
        network.blocks[0].first.weight.stop_gradient = True
        return network

    with pytest.raises(RuntimeError, match="only had the rounded values"):
        train(tmp_path, model=model, offload_frozen_bits=8)
