"""Models that save only a part of themselves resume, and end on their best checkpoint, as under the stock trainer."""

from contextlib import nullcontext
from functools import partial
from tempfile import TemporaryDirectory

import paddle
import pytest
from paddlenlp.peft import (
    LoKrConfig,
    LoKrModel,
    LoRAConfig,
    LoRAModel,
    PrefixConfig,
    PrefixModelForCausalLM,
    VeRAConfig,
    VeRAModel,
)
from paddlenlp.peft.prefix import qwen_postprocess_past_key_value
from paddlenlp.trainer import Trainer
from paddlenlp.transformers import Qwen2Config, Qwen2ForCausalLM

import trainer_plugins
from tests.support import TINY, assert_close, llama, make_trainer, outcome, train, weights

TARGETS = {"target_modules": [".*q_proj"], "dtype": "float32"}
JOB = {"max_steps": 2, "learning_rate": 1e-2, "adam_epsilon": 1e-4, "save_strategy": "steps", "save_steps": 1}
JOB |= {"evaluation_strategy": "steps", "eval_steps": 1, "remove_unused_columns": False, "label_names": ["labels"]}
BEST = {"load_best_model_at_end": True, "metric_for_best_model": "step", "greater_is_better": False}


def prefix():
    paddle.seed(7)
    base = Qwen2ForCausalLM(Qwen2Config(num_attention_heads=2, num_key_value_heads=2, **TINY))
    config = PrefixConfig(num_prefix_tokens=2, num_attention_heads=2, num_hidden_layers=2, hidden_size=32)
    model = PrefixModelForCausalLM(base, config, qwen_postprocess_past_key_value)
    model.mark_only_prefix_as_trainable()
    model.can_generate = lambda: False  # the stock writer of unified checkpoints asks, and it has no answer
    return model


def lora():
    model = LoRAModel(llama(), LoRAConfig(r=2, **TARGETS))
    model.mark_only_lora_as_trainable()
    return model


def vera():
    model = VeRAModel(llama(), VeRAConfig(r=2, vera_alpha=2, **TARGETS))
    model.mark_only_vera_as_trainable(notfreezeB=True)
    return model


def lokr():
    base = llama()
    with TemporaryDirectory() as folder:
        base.config.save_pretrained(folder)
        model = LoKrModel(base, LoKrConfig(lokr_dim=2, base_model_name_or_path=folder, **TARGETS))
    model.mark_only_lokr_as_trainable()
    return model


class Renaming(paddle.nn.Layer):
    """Like LoRA-GA, which needs CUDA, it saves other keys or shapes than its parameters have."""

    def __init__(self):
        super().__init__()
        self.inner = llama()

    def forward(self, **inputs):
        return self.inner(**inputs)

    def state_dict(self, *args, **kwargs):
        return {f"saved.{key}": value for key, value in self.inner.state_dict().items()}

    def get_trainable_state_dict(self):
        return self.inner.state_dict()

    def set_state_dict(self, state_dict):
        self.inner.set_state_dict({key.removeprefix("saved."): value for key, value in state_dict.items()})


def trained(folder, build, flags, resume=None, **settings):
    """Without `flags` it is the stock trainer that runs."""

    def model():
        with trainer_plugins.on_host() if "offload_parameters" in flags else nullcontext():
            return build()

    trainer = make_trainer(folder, model, trainer_class=None if flags else Trainer, **JOB | flags | settings)
    trainer.train_dataset = trainer.eval_dataset = [
        {"input_ids": [row, 2, 3, 4], "labels": [2, 3, 4, row], "attention_mask": [1] * 4} for row in (5, 6)
    ]
    trainer.compute_metrics = lambda _: {"step": trainer.state.global_step}
    trainer.train(resume and str(resume))
    return weights(trainer.model)


@pytest.mark.parametrize(
    ("build", "unified"),
    [(prefix, False), (prefix, True), (lora, False), (lora, True), (vera, False), (lokr, False), (Renaming, False)],
)
def test_resuming_and_the_best_model(npu, tmp_path, build, unified):
    run = partial(trained, build=build, unified_checkpoint=unified)
    last, best = run(tmp_path / "stock", flags={}), run(tmp_path / "best", flags={}, **BEST)
    for name in ("offload_optimizer", "offload_parameters"):
        assert_close(run(tmp_path / name, flags={name: True}, **BEST), best)
        assert_close(run(tmp_path / "resumed", flags={name: True}, resume=tmp_path / "stock/checkpoint-1"), last)
    assert_close(run(tmp_path / "resumed", flags={}, resume=tmp_path / name / "checkpoint-1"), last)


def test_a_trainers_own_way_to_resume_is_not_bypassed(tmp_path):
    """`run` puts our mixin above the script's class."""

    class Forgetful(Trainer):
        def _load_optimizer_and_scheduler(self, checkpoint):
            pass

    class Mixed(trainer_plugins.TrainerMixin, Forgetful):
        pass

    train(tmp_path, save_strategy="steps", save_steps=2, max_steps=2)
    run = partial(train, tmp_path / "resumed", resume=tmp_path / "checkpoint-2")
    assert_close(outcome(run(trainer_class=Mixed, offload_optimizer=True)), outcome(run(trainer_class=Forgetful)))
