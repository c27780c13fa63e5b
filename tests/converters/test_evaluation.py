"""An evaluation gives stock's loss and predictions, without the logits ever being whole on the device."""

from functools import partial

import numpy as np
import paddle
import pytest
from paddlenlp.trl import SFTTrainer

import trainer_plugins
from tests import emulated_device as emu
from tests.support import TINY, array, assert_close, llama, make_trainer
from tests.support.orders import rows
from tests.support.pieces import watch_pieces
from trainer_plugins.planning import pieces

pytestmark = pytest.mark.usefixtures("lazy_device")
ACTIVATIONS = {"offload_activations": True}
WORDS, LENGTHS = 4096, [40, 64, 48]
wordy = partial(llama, TINY | {"vocab_size": WORDS, "num_hidden_layers": 1})


def trainer_of(folder, **flags):
    trainer = make_trainer(folder, wordy, per_device_eval_batch_size=1, max_steps=1, adam_epsilon=1e-3, **flags)
    trainer.eval_dataset, trainer.compute_metrics = rows(LENGTHS), lambda predictions: {}
    return trainer


def measured(action):
    emu.reset_peak()
    before = emu.live_bytes()
    return action(), emu.peak_bytes() - before


def test_predictions_gather_on_the_host(tmp_path, monkeypatch):
    seen, one_batch = watch_pieces(monkeypatch), 4 * WORDS * max(LENGTHS)
    stock, ours = trainer_of(tmp_path), trainer_of(tmp_path, **ACTIVATIONS)
    for _ in ("before training", "after it"):
        (expected, stock_peak), (found, peak) = (measured(partial(one.predict, rows(LENGTHS))) for one in (stock, ours))
        assert_close({"logits": np.maximum(found.predictions, -9)}, {"logits": np.maximum(expected.predictions, -9)})
        np.testing.assert_array_equal(found.predictions == -100, expected.predictions == -100)
        assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)
        assert peak < one_batch / 2 and stock_peak > 3 * one_batch
        assert "forward" not in vars(ours.model.lm_head) and set(seen) == {"pieces"}
        stock.train(), ours.train()


@pytest.mark.parametrize("half", ["bf16", "fp16"])
def test_predictions_in_half_precision(tmp_path, monkeypatch, half):
    seen, job = watch_pieces(monkeypatch, 16), {half: True, "fp16_opt_level": "O2"}
    found, expected = (trainer_of(tmp_path, **job, **flags).predict(rows([20, 30])) for flags in (ACTIVATIONS, {}))
    assert seen == ["pieces"] * 2 and found.predictions.dtype == expected.predictions.dtype
    np.testing.assert_array_equal(found.predictions[0, 20:], expected.predictions[0, 20:])
    assert (found.predictions == expected.predictions).mean() > 0.99


def test_during_training_with_streamed_weights_and_the_callback(tmp_path, monkeypatch):
    def losses(**settings):
        trainer = trainer_of(tmp_path, evaluation_strategy="steps", eval_steps=1, **settings)
        first = trainer.evaluate()["eval_loss"]
        trainer.train()
        trainer.evaluate()
        return [first, *(one["eval_loss"] for one in trainer.state.log_history if "eval_loss" in one)]

    seen, callback = watch_pieces(monkeypatch, 16), trainer_plugins.OffloadCallback(parameters=True, activations=True)
    np.testing.assert_allclose(losses(callbacks=[callback]), losses(), rtol=1e-5)
    assert seen == ["pieces"] * 3 * len(LENGTHS)


def test_preprocessing_gets_the_logits_on_the_device(tmp_path, monkeypatch):
    def predictions(**flags):
        trainer = trainer_of(tmp_path, **flags)
        trainer.preprocess_logits_for_metrics = preprocess
        return {"largest": trainer.predict(rows(LENGTHS)).predictions}

    def preprocess(logits, labels):
        assert logits.place.is_custom_place()
        return paddle.max(logits, axis=-1)

    seen = watch_pieces(monkeypatch, 16)
    assert_close(predictions(**ACTIVATIONS), predictions())
    assert seen == ["pieces", "whole"] * len(LENGTHS)


def test_the_sft_trainers_argmax(tmp_path, monkeypatch):
    class Tuning(trainer_plugins.TrainerMixin, SFTTrainer):
        do_generation = False

        def __init__(self, **settings):
            super(SFTTrainer, self).__init__(**settings)  # its own would want a tokenizer

    seen = watch_pieces(monkeypatch, 16)
    found, expected = (
        trainer_of(tmp_path, trainer_class=Tuning, **one).predict(rows(LENGTHS)) for one in (ACTIVATIONS, {})
    )
    np.testing.assert_array_equal(found.predictions, expected.predictions, strict=True)
    assert seen == ["pieces"] * len(LENGTHS)


def test_a_plain_loop_cuts_its_layers(monkeypatch, caplog):
    def weights(prepare):
        model = llama()
        optimizer = paddle.optimizer.Momentum(0.1, parameters=model.parameters())
        prepare(model, optimizer)
        model(**{name: paddle.to_tensor(row[None]) for name, row in rows([24])[0].items()})[0].backward()
        optimizer.step()
        return {name: array(value) for name, value in model.state_dict().items()}

    monkeypatch.setattr(pieces, "longest_whole", lambda *_: 20)
    monkeypatch.setattr(pieces, "layer_tokens", lambda *_: 7)
    assert_close(weights(partial(trainer_plugins.offload, activations=True)), weights(lambda *_: None))
    assert "LlamaMLP runs in pieces" in caplog.text
