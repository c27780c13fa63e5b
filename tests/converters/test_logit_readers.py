"""The loss runs in pieces wherever only stock code sees the logits. Other code gets stock's tensor."""

import logging
from functools import partial
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle.distributed import fleet
from paddlenlp.peft import LoRAConfig, LoRAModel, PrefixConfig, PrefixModelForCausalLM
from paddlenlp.transformers import GPTConfig, GPTForCausalLM, GPTPretrainingCriterion, LlamaPretrainingCriterion
from paddlenlp.trl import DPOTrainer, KTOTrainer

import trainer_plugins
from tests.support import TINY, llama
from tests.support.models import Tagger
from tests.support.orders import LAYER_BY_LAYER, accumulated, assert_same_training, rows
from tests.support.pieces import watch_pieces, without_key_biases
from tests.support.streaming import hosted

pytestmark = pytest.mark.usefixtures("lazy_device")
ONE_LAYER = TINY | {"num_hidden_layers": 1}
DATA, JOB = rows([12] * 4), {"max_steps": 2, "gradient_accumulation_steps": 2}
ACTIVATIONS = {"offload_activations": True}
STREAMED = ACTIVATIONS | {"offload_parameters": True}
small = partial(llama, ONE_LAYER)


def compare(folder, monkeypatch, caplog, model, flags, tolerance=1e-5, **job):
    expected, seen = accumulated(folder, model, DATA, **JOB | job), watch_pieces(monkeypatch)
    with caplog.at_level(logging.INFO):
        found = accumulated(folder, model, DATA, **JOB | job, **flags)
    assert_same_training(found, expected, tolerance)
    return seen, found


def with_adapters(dropout=0.0):
    model = small()
    head = paddle.nn.Linear(32, 64)  # `LoRAModel` adapts only this class
    model.lm_head = head
    model = LoRAModel(
        model, LoRAConfig(target_modules=["lm_head", ".*q_proj"], r=2, lora_dropout=dropout, dtype="float32")
    )
    model.mark_only_lora_as_trainable()
    return model


def with_prefix():
    config = PrefixConfig(
        num_prefix_tokens=2, num_attention_heads=4, num_hidden_layers=1, hidden_size=32, dtype="float32"
    )
    model = PrefixModelForCausalLM(
        small(), config, lambda pasts: [tuple(paddle.unstack(pasts.transpose([2, 0, 1, 3, 4])))]
    )
    model.mark_only_prefix_as_trainable()
    return model


def give_masks(trainer):
    trainer.train_dataset = [row | {"attention_mask": np.tril(np.ones((12, 12), "float32"))} for row in DATA]


def gpt():
    paddle.seed(7)
    config = GPTConfig(num_attention_heads=4, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **ONE_LAYER)
    return without_key_biases(GPTForCausalLM(config))


def give_criterion(trainer):
    trainer.criterion = GPTPretrainingCriterion(trainer.model.config)


@pytest.mark.parametrize(
    ("model", "job"),
    [(small, {}), (with_adapters, {}), (with_prefix, {"prepare": give_masks}), (gpt, {"prepare": give_criterion})],
    ids=["plain", "adapters", "prefix", "outer criterion"],
)
def test_stock_code_takes_pieces_layer_by_layer(tmp_path, monkeypatch, caplog, model, job):
    seen, found = compare(tmp_path, monkeypatch, caplog, model, STREAMED, **job)
    assert set(seen) == {"pieces"} and LAYER_BY_LAYER in found.said[-1]
    assert caplog.text.count("the loss run in pieces") == 1 and "computed whole" not in caplog.text


def read(logits):
    assert paddle.tanh(logits).shape[-1] == 64


def hooked(path):
    def build():
        model = small()
        dict(model.named_sublayers(include_self=True))[path].register_forward_post_hook(look)
        return model

    def look(layer, inputs, outputs):
        read(outputs[1] if path == "" else outputs if path == "lm_head" else inputs[0])

    return build


class Reading(trainer_plugins.Trainer):
    def compute_loss(self, model, inputs):
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True)
        read(outputs[1])
        return loss


class Differentiating(trainer_plugins.Trainer):
    def training_step(self, model, inputs):
        loss = self.compute_loss(model, self._prepare_inputs(inputs))
        self.penalty(loss, model)
        loss.backward()
        return loss.detach()

    def penalty(self, loss, model):
        return paddle.grad(loss * 2, loss, retain_graph=True)


class OwnCriterion(LlamaPretrainingCriterion):
    def forward(self, logits, labels):
        return super().forward(paddle.tanh(logits), labels)


def with_own_criterion():
    model = small()
    model.criterion = OwnCriterion(model.config)
    return model


READERS = {
    "Reading.compute_loss may read them": (small, {"trainer_class": Reading}),
    "training_step uses paddle.grad": (small, {"trainer_class": Differentiating}),
    "LlamaForCausalLM runs your code": (hooked(""), {}),
    "LlamaLMHead runs your code": (hooked("lm_head"), {}),
    "the criterion's CrossEntropyLoss": (hooked("criterion.loss_func"), {}),
    "the criterion's OwnCriterion": (with_own_criterion, {}),
    "the output layer has dropout": (partial(with_adapters, 0.3), {}),
}


@pytest.mark.parametrize("cause", READERS)
def test_other_code_gets_the_logits_and_hears_the_cost(tmp_path, monkeypatch, caplog, cause):
    model, job = READERS[cause]
    assert compare(tmp_path, monkeypatch, caplog, model, ACTIVATIONS, max_steps=1, **job)[0] == []
    (line,) = [line for line in caplog.messages if "computed whole" in line]
    assert cause in line and "7.50 KiB" in line and "trainer_plugins.loss_in_pieces" in line


def test_a_hook_further_down_may_call_the_output_layer(tmp_path, monkeypatch, caplog):
    def build():
        model = small()
        model.llama.norm.register_forward_post_hook(lambda _, __, hidden: read(model.lm_head(hidden)))
        return model

    assert set(compare(tmp_path, monkeypatch, caplog, build, STREAMED, max_steps=1)[0]) == {"pieces"}


def test_other_models_hear_nothing_of_logits(tmp_path, monkeypatch, caplog):
    compare(tmp_path, monkeypatch, caplog, Tagger, ACTIVATIONS, max_steps=1)
    assert "--offload_activations" in caplog.text and "logits" not in caplog.text


def preferences(batch):
    ids, position = np.stack([row["input_ids"] for row in batch]), np.arange(12)
    first, second = (np.roll(ids, -1, 1) * (position // 4 == part) for part in (1, 2))
    return {
        "input_ids": ids,
        "position_ids": np.tile(position, (len(ids), 1)),
        "attention_mask": np.ones_like(ids),
        "response_indexs": np.array([[row, 4, 8, 12, ids[row, 0] % 2] for row in range(len(ids))]),
        **{"chosen_labels": first, "rejected_labels": second, "response_labels": first, "response_kl_labels": second},
    }


@pytest.mark.parametrize(("stock", "with_lora"), [(DPOTrainer, False), (DPOTrainer, True), (KTOTrainer, False)])
def test_preferences(tmp_path, monkeypatch, caplog, stock, with_lora):
    monkeypatch.setattr(fleet, "distributed_model", lambda model: model)  # on one rank it takes only pipelines
    config = SimpleNamespace(
        beta=0.1, label_smoothing=0.0, loss_type="sigmoid", pref_loss_ratio=1.0, sft_loss_ratio=0.1
    )
    vars(config).update(ref_model_update_steps=-1, reference_free=False, lora=with_lora)
    vars(config).update(desirable_weight=1.0, undesirable_weight=1.0)

    class Preferring(trainer_plugins.TrainerMixin, stock):
        def __init__(self, model, args, **others):
            build = partial(llama, ONE_LAYER, seed=8)
            reference = None if with_lora else (hosted(build) if args.offload_parameters else build)()
            own = {"dpo_config" if stock is DPOTrainer else "kto_config": config}
            super().__init__(model, preferences, ref_model=reference, args=args, **own, **others)

    job = {"trainer_class": Preferring, "remove_unused_columns": False, "per_device_train_batch_size": 2}
    seen, found = compare(tmp_path, monkeypatch, caplog, with_adapters if with_lora else small, STREAMED, **job)
    assert set(seen) == {"pieces"} and len(seen) >= (2 if with_lora else 4)
    assert ("which are off for the reference" in caplog.text) == with_lora
    if not with_lora:
        assert all(param.grad is None for param in found.trainer.ref_model.parameters())
