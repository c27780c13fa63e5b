"""The loss in pieces on two ranks, beside the same job without the flag."""

from functools import partial

import numpy as np
import paddle
import pytest
from paddlenlp.transformers import GPTConfig, GPTForCausalLM, GPTPretrainingCriterion

from tests.processes.jobs import Job
from tests.support import TINY, assert_close, make_trainer, weights
from tests.support.orders import rows
from tests.support.pieces import watch_pieces, without_key_biases

LEVEL_3 = {"auto_dp": True, "auto_dp_sharding_level": 3}
# Whether the trainer has the criterion, further flags, and the losses in pieces of its two steps.
CASES = {
    "DataParallel": (False, {}, 2),
    "DataParallel, outer criterion": (True, {}, 0),
    "level 3": (False, LEVEL_3, 2),
    "level 3, outer criterion": (True, LEVEL_3, 2),
}


def gpt():
    paddle.seed(7)
    config = GPTConfig(num_attention_heads=4, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **TINY)
    return without_key_biases(GPTForCausalLM(config))


def run(has_criterion, flags, folder):
    trainer = make_trainer(folder, gpt, max_steps=2, adam_epsilon=1e-3, per_device_eval_batch_size=1, **flags)
    trainer.train_dataset, trainer.compute_metrics = rows([12] * 4), lambda predictions: {}
    trainer.criterion = GPTPretrainingCriterion(trainer.model.config) if has_criterion else None
    with pytest.MonkeyPatch.context() as monkeypatch:
        seen = watch_pieces(monkeypatch)
        trainer.train()
        in_training = list(seen)
        logits = trainer.predict(rows([12, 9])).predictions
    return weights(trainer.model) | {"logits": np.maximum(logits, -9)}, in_training


def scenarios(ranks, device):
    ours = {
        name: partial(run, outer, flags | {"offload_activations": True}) for name, (outer, flags, _) in CASES.items()
    }
    return {"stock": partial(run, False, {}), **ours}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job(__name__, 2, "npu", tmp_path_factory.mktemp("pieces"), timeout=120)


@pytest.mark.parametrize("case", CASES)
def test_training_and_predictions_are_stocks(job, case):
    for (found, seen), (expected, _) in zip(job[case], job["stock"], strict=True):
        assert seen == ["pieces"] * CASES[case][2]
        assert_close(found, expected)
