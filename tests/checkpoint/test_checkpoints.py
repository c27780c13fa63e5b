"""Checkpoints are the stock trainer's, in both directions."""

import paddle
import pytest
from paddlenlp.trainer import Trainer as StockTrainer

from tests.support import TINY, assert_close, llama, loops, make_trainer, models, outcome, state, train
from trainer_plugins import OffloadCallback, Trainer

SAVING = {"save_strategy": "steps", "save_steps": 2}
MODES = {
    "offload": {"offload_optimizer": True, "offload_update": "device"},
    "flatten": {"flatten_param_grads": True},
    "disk": {"offload_optimizer": True, "offload_gradients": True},
}


@pytest.mark.parametrize("unified", [False, True], ids=["plain", "unified"])
@pytest.mark.parametrize("precision", [{}, {"fp16": True, "fp16_opt_level": "O2"}], ids=["fp32", "fp16"])
def test_resuming_in_both_directions(npu, tmp_path, unified, precision):
    common = {"unified_checkpoint": unified, **SAVING, **precision}
    expected = outcome(train(tmp_path / "stock", **common))

    def check(trainer):
        # After resuming from a unified checkpoint, stock also lists the fp32 weights among the master weights.
        found = outcome(trainer)
        assert_close({name: found[name] for name in expected}, expected, 2e-2 if precision else 1e-5)

    for name, mode in MODES.items():
        mode = mode | {"offload_dir": str(tmp_path)} if name == "disk" else mode
        train(tmp_path / name, **mode, **common)
        assert files(tmp_path / name / "checkpoint-2") == files(tmp_path / "stock" / "checkpoint-2")
        check(train(tmp_path / "out", tmp_path / name / "checkpoint-2", trainer_class=StockTrainer, **common))
        for kind in (Trainer, StockTrainer):
            check(train(tmp_path / "out", tmp_path / "stock" / "checkpoint-2", trainer_class=kind, **mode, **common))


def files(folder):
    return {file.name for file in folder.iterdir()}


@pytest.mark.parametrize("kind", [Trainer, StockTrainer])
@pytest.mark.parametrize("change", [{"intermediate_size": 20}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}])
def test_a_checkpoint_of_another_model_is_refused(npu, tmp_path, kind, change):
    train(tmp_path, model=lambda: llama(TINY | change), max_steps=2, **SAVING)
    trainer = make_trainer(tmp_path, trainer_class=kind, offload_optimizer=True)
    with pytest.raises(ValueError, match="another model"):
        trainer.train(str(tmp_path / "checkpoint-2"))
    assert trainer.state.global_step in (0, 2)


def test_set_state_dict_in_the_middle_of_training(npu):
    def run(callbacks):
        saved = {}

        def rewind(step, params, optimizer):
            if step == 0:
                saved.update({name: value.clone() for name, value in optimizer.state_dict().items()})
            if step == 2:
                optimizer.set_state_dict(saved)

        return loops.run(lambda p: paddle.optimizer.AdamW(0.1, parameters=p), callbacks, between=rewind)

    assert_close(run([OffloadCallback(bucket_mb=0.001)]), run([]))


def test_a_refused_state_dict_changes_nothing(npu):
    params = loops.parameters()
    optimizer = paddle.optimizer.AdamW(parameters=params)
    loops.begin(optimizer, [OffloadCallback()])
    loops.backward(params, 0)
    optimizer.step()
    before = state(optimizer)
    with pytest.raises(ValueError, match=r"p0_moment1_0 has shape \[2\]"):
        optimizer.set_state_dict({**optimizer.state_dict(), "p0_moment1_0": paddle.zeros([2])})
    assert_close(state(optimizer), before, 0)


@pytest.mark.parametrize("model", [models.lora, models.Experts])
def test_adapters_and_late_experts_resume(npu, tmp_path, model):
    expected = outcome(train(tmp_path, model=model, max_steps=5, save_strategy="steps", save_steps=1))
    for step in (1, 2):
        resumed = train(tmp_path / "out", tmp_path / f"checkpoint-{step}", model=model, max_steps=5, **MODES["offload"])
        if model is models.lora:
            assert_close(outcome(resumed), expected)
        else:  # in stock training too, a resumed expert is idle until its next gradient
            assert outcome(resumed).keys() == expected.keys()


def test_adapters_do_not_resume_from_a_full_checkpoint(tmp_path):
    train(tmp_path, max_steps=2, **SAVING)
    with pytest.raises(ValueError, match="another model"):
        train(tmp_path, tmp_path / "checkpoint-2", model=models.lora, offload_optimizer=True)
