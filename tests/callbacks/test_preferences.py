"""DPO and KTO on one card, where their stock trainers cannot even be made. The oracle is a plain loop."""

from functools import partial

import paddle
import pytest
from paddle.distributed import fleet

from tests import emulated_device as emu
from tests.support import SMALL, Calls, assert_close, parameter_count, weights
from tests.support.preferences import hosted, plain_loop, policy, preferring, reference, result
from trainer_plugins.converters.token_losses import Logits
from trainer_plugins.planning import pieces
from trainer_plugins.streaming import placing

pytestmark = pytest.mark.usefixtures("npu")
STREAMED = {"offload_parameters": True, "offload_activations": True}
EVALUATING = {"evaluation_strategy": "steps", "eval_steps": 1}


@pytest.mark.parametrize("lora", [False, True], ids=["reference", "LoRA"])
@pytest.mark.parametrize("method", ["dpo", "kto"])
def test_streamed_with_evaluation_in_pieces(tmp_path, monkeypatch, method, lora):
    seen, in_pieces = [], Logits._in_pieces
    monkeypatch.setattr(pieces, "loss_tokens", lambda *_: 9)
    monkeypatch.setattr(Logits, "_in_pieces", lambda *args, **kwargs: seen.append(1) or in_pieces(*args, **kwargs))
    trainer = preferring(tmp_path, method, lora=lora, gradient_accumulation_steps=2, **STREAMED, **EVALUATING)
    trainer.evaluate()
    assert len(seen) == 4  # two batches, each for the policy and the reference
    found = result(trainer)
    assert_close(found, plain_loop(method, lora, micro_batches=2))
    if not lora:
        streamed = {id(copy.tensor) for copy in placing.host_copies(trainer.ref_model)}
        assert streamed >= {id(param) for param in trainer.ref_model.parameters() if param.ndim > 1}
    with pytest.raises(AssertionError):  # a run that learned nothing would be told apart
        assert_close(found | weights(policy(lora=lora)), found)


@pytest.mark.parametrize("flag", ["offload_optimizer", "flatten_param_grads", "offload_activations", "auto_dp"])
def test_any_flag_will_do_for_the_stock_trainer(tmp_path, flag):
    assert_close(result(preferring(tmp_path, "dpo", mixin=False, **{flag: True})), plain_loop("dpo"))


def test_with_no_flag_fleet_is_still_asked(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(fleet, "distributed_model", lambda model: asked.append(model) or model)
    trainer = preferring(tmp_path, "dpo")
    preferring(tmp_path, "dpo", offload_optimizer=True)
    assert asked == [trainer.ref_model]


@pytest.mark.parametrize(("method", "lora"), [("dpo", False), ("kto", True)])
def test_auto_on_a_card_smaller_than_one_model_saves_and_resumes(gapless_device, tmp_path, method, lora):
    size = SMALL | {"vocab_size": 64, "num_hidden_layers": 3}
    room = parameter_count(policy(size)) * 4 * 9 // 10
    models = {"model": partial(hosted, policy, size), "second": partial(hosted, reference, size), "lora": lora}
    job = {"offload_auto": True, "optimizer_bucket_mb": 32, "save_strategy": "steps", "save_steps": 1, **EVALUATING}
    found = []
    for name, resume in (("unbroken", None), ("resumed", tmp_path / "unbroken/checkpoint-1")):
        with emu.capped(emu.release_cache() + room):
            found.append(result(preferring(tmp_path / name, method, **models, **job), resume))
    expected = plain_loop(method, lora, size=size)
    for one in found:
        assert_close(one, expected)
    assert_close(found[1], found[0], 0)
    assert not (tmp_path / "resumed/checkpoint-1").exists()


def test_a_reference_that_follows_the_policy(tmp_path, monkeypatch):
    run = partial(preferring, tmp_path, "dpo", config={"ref_model_update_steps": 1})
    found = result(run(**STREAMED))
    monkeypatch.setattr(fleet, "distributed_model", lambda model: model)
    assert_close(found, result(run(mixin=False)))


def test_in_half_precision_the_reference_is_cast_and_evaluation_casts_nothing(tmp_path):
    """Stock's `evaluate` leaves a model alone once it is in fleet's wrapper, which on one card it never is."""

    def note(model, **_):
        types.append(model.lm_head.weight.dtype)

    types = []
    trainer = preferring(tmp_path, "dpo", callbacks=[Calls(on_evaluate=note)], fp16_opt_level="O2", **STREAMED)
    assert trainer.ref_model.lm_head.weight.dtype == paddle.bfloat16
    trainer.evaluate()
    assert types == [paddle.float32]
