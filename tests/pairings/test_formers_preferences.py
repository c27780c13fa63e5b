"""paddleformers' DPO on one card. The oracle is its stock trainer, with fleet's wrapper taken away by hand."""

from contextlib import nullcontext
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest

from tests.pairings import installed, runs
from tests.pairings.runs import assert_close, paddle, weights
from trainer_plugins import on_host
from trainer_plugins.streaming import placing

pytestmark = [installed.long, pytest.mark.skipif("paddleformers" not in installed.TRAINERS, reason="needs it")]
CONFIG = {"beta": 0.1, "label_smoothing": 0.0, "loss_type": "sigmoid", "pref_loss_ratio": 1.0, "sft_loss_ratio": 0.1}
CONFIG |= {"ref_model_update_steps": -1, "reference_free": False, "offset_alpha": 0.0}
CONFIG |= {"ignore_eos_token": False, "normalize_logps": False}
JOB = {"max_steps": 2, "adam_epsilon": 1e-3, "remove_unused_columns": False, "per_device_eval_batch_size": 1}
JOB |= {"evaluation_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}


def collate(rows):
    ids = np.stack([np.tile(row["input_ids"], 2) for row in rows])
    labels = np.where(np.arange(8) >= 2, np.roll(ids, -1, 1), -100)
    others = {"position_ids": np.arange(8)[None], "response_indexs": np.array([[0, 2, 5, 8]])}
    return {"input_ids": ids, "response_labels": labels, **others}


def trained(folder, flags, lora, resume=None):
    args = runs.make_trainer("paddleformers", folder, flags, **JOB).args
    stock = import_module("paddleformers.cli.train.dpo.dpo_trainer").DPOTrainer
    kind = type("Preferring", (runs.ours("paddleformers").TrainerMixin, stock), {}) if flags else stock
    with on_host() if flags else nullcontext():
        reference, model = None if lora else runs.llama("paddleformers"), runs.llama("paddleformers")
        model.config.dpo_config = config = SimpleNamespace(lora=lora, **CONFIG)
        if lora:
            peft = import_module("paddleformers.peft")
            model = peft.LoRAModel(model, peft.LoRAConfig(target_modules=[".*_proj"], r=2, dtype="float32"))
            model.mark_only_lora_as_trainable()
    data = {"train_dataset": paddle.io.Subset(runs.Tokens(), [0, 0]), "eval_dataset": [runs.Tokens()[1]]}
    trainer = kind(model, collate, ref_model=reference, dpo_config=config, args=args, **data)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    if flags and reference and "offload_parameters" in flags:
        assert placing.host_copies(reference)
    return weights(trainer) | {"held-out loss": np.array(trainer.evaluate()["eval_loss"])}


@pytest.mark.parametrize("lora", [False, True], ids=["reference", "LoRA"])
def test_it_trains_evaluates_saves_and_resumes(tmp_path, monkeypatch, lora):
    paddle.set_device("npu")
    runs.stock("paddleformers")
    # Its evaluation of any LoRA model names this class, which it imports only if paddlefleet is installed.
    monkeypatch.setattr("paddleformers.trainer.trainer.GPTModel", type("GPTModel", (), {}), raising=False)
    streamed = trained(tmp_path / "streamed", {"offload_parameters": True, "offload_activations": True}, lora)
    resumed = trained(tmp_path / "resumed", {"offload_auto": True}, lora, tmp_path / "streamed/checkpoint-1")
    monkeypatch.setattr(paddle.distributed.fleet, "distributed_model", lambda model: model)
    expected = trained(tmp_path / "stock", None, lora)
    assert_close(streamed, expected)
    assert_close(resumed, expected)
