"""paddleformers' families take their loss in pieces, and train as under its stock trainer."""

from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest

from tests.pairings import installed, runs
from tests.pairings.runs import assert_close, paddle, weights
from trainer_plugins.converters.token_losses import Logits
from trainer_plugins.planning import pieces

pytestmark = pytest.mark.skipif("paddleformers" not in installed.TRAINERS, reason="needs it")
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 44, "num_hidden_layers": 1, "pad_token_id": 0}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 8}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
NO_LAYERS = {"num_hidden_layers": 0}  # the CPU lacks kernels for its experts
NO_WINDOW = {"layer_types": ["full_attention"], "sliding_window": None}  # its mask does not run with this Paddle
JOB = {"max_steps": 2, "adam_epsilon": 1e-3, "learning_rate": 1e-2}
ACTIVATIONS = {"offload_activations": True}
CASES = {
    "Ernie4_5": {"use_bias": True},
    "Gemma3": NO_WINDOW,
    "GptOss": NO_LAYERS,
    "Llama": {"tie_word_embeddings": True},
    "Llama, recomputed": RECOMPUTE,
    "Llama, in slices": {"loss_subbatch_sequence_length": 2},
    "Llama, filtered": {"use_filtered_label_loss": True},
    "Phi3": {},
}


@pytest.fixture
def seen(monkeypatch):
    """Gets "_in_pieces" for each loss in pieces, and "whole" for lazy logits made whole."""

    def note(name, original):
        monkeypatch.setattr(Logits, name, lambda *args, **kwargs: found.append(name) or original(*args, **kwargs))

    found = []
    monkeypatch.setattr(pieces, "loss_tokens", lambda *_: 3)
    note("_in_pieces", Logits._in_pieces)
    note("whole", Logits.whole)
    return found


def build(family, seed=7, **options):
    runs.stock("paddleformers")
    models = import_module("paddleformers.transformers")
    kind = getattr(models, f"{family}ForCausalLM")
    config = kind.config_class(**SIZES | HEADS | options)
    vars(config).update(options, fuse_rms_norm=False)  # the CPU has no kernel for it
    paddle.utils.unique_name.switch()
    paddle.seed(seed)
    return kind(config)


def trained(folder, flags, family, **options):
    return weights(runs.train("paddleformers", folder, flags, model=build(family, **options), **JOB))


@pytest.mark.parametrize("case", CASES)
def test_a_family_trains_as_stock(tmp_path, seen, case):
    found, expected = (trained(tmp_path, one, case.split(",")[0], **CASES[case]) for one in (ACTIVATIONS, None))
    assert seen == ["_in_pieces"] * 2
    assert_close(found, expected)


@pytest.mark.parametrize("options", [{"final_logit_softcapping": 2.0}, {"use_fused_head_and_loss_fn": True}])
def test_what_is_left_as_it_is(tmp_path, seen, caplog, options):
    assert_close(*(trained(tmp_path, flags, "Gemma3", **NO_WINDOW, **options) for flags in (ACTIVATIONS, None)))
    assert not seen and ("computed whole" in caplog.text) == ("final_logit_softcapping" in options)


def test_predictions(tmp_path, seen):
    def predict(flags):
        trainer = runs.make_trainer("paddleformers", tmp_path, flags, model=build("Llama"))
        trainer.compute_metrics = lambda predictions: {}
        found = trainer.predict(trainer.eval_dataset)
        return {"logits": found.predictions, "loss": np.array(found.metrics["test_loss"])}

    assert_close(predict(ACTIVATIONS), predict(None))
    assert seen == ["_in_pieces"]


def test_dpo(tmp_path, seen, monkeypatch):
    def collate(batch):
        ids = np.stack([np.tile(row["input_ids"], 2) for row in batch])
        labels = np.where(np.arange(8) >= 2, np.roll(ids, -1, 1), -100)
        others = {"position_ids": np.arange(8)[None], "response_indexs": np.array([[0, 2, 5, 8]])}
        return {"input_ids": ids, "response_labels": labels, **others}

    def train(flags):
        model, reference = build("Llama"), build("Llama", seed=8)
        model.config.dpo_config = config
        args = runs.make_trainer("paddleformers", tmp_path, flags, remove_unused_columns=False, **JOB).args
        kind = type("Preferring", (runs.ours("paddleformers").TrainerMixin, stock), {}) if flags else stock
        data = paddle.io.Subset(runs.Tokens(), [0, 0])
        trainer = kind(model, collate, ref_model=reference, dpo_config=config, args=args, train_dataset=data)
        trainer.train()
        return weights(trainer)

    stock = import_module("paddleformers.cli.train.dpo.dpo_trainer").DPOTrainer
    monkeypatch.setattr(stock, "_wrap_ref_model", lambda self, model: model)  # fleet has not been started
    monkeypatch.setattr(stock, "_wrap_model", lambda self, model, training=True: model)
    config = SimpleNamespace(
        beta=0.1, label_smoothing=0.0, loss_type="sigmoid", pref_loss_ratio=1.0, sft_loss_ratio=0.1
    )
    vars(config).update(ref_model_update_steps=-1, reference_free=False, lora=False, offset_alpha=0.0)
    vars(config).update(ignore_eos_token=False, normalize_logps=False)
    assert_close(train(ACTIVATIONS), train(None))
    assert seen == ["_in_pieces"] * 4
