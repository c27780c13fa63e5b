"""Ordinary recipes fetch each layer once a step, and train as under stock."""

import gc
import json
from collections import namedtuple
from collections.abc import Mapping
from functools import partial
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed import fleet
from paddlenlp.trainer import Trainer as StockTrainer
from paddlenlp.transformers import GPTTokenizer
from paddlenlp.trl import DPOTrainer

import trainer_plugins
from tests import emulated_device as emu
from tests.support import SMALL, TINY, Calls, default_dtype, llama, models, parameter_count
from tests.support.caps import growing
from tests.support.orders import LAYER_BY_LAYER, accumulated, assert_same_training, lora, rows
from tests.support.streaming import STREAMED, Block, Network, hosted
from trainer_plugins.planning.durations import Speeds
from trainer_plugins.training import auto_fit
from trainer_plugins.training.run import run_of

pytestmark = pytest.mark.usefixtures("lazy_device")
WEIGHTS = {"offload_parameters": True}
THREE = TINY | {"num_hidden_layers": 3}
UNEVEN = rows([24, 9, 17, 32, 12, 24, 30, 8, 16, 27, 5, 21])
EVEN = rows([24] * 24)
HALF = {"bf16": True, "fp16_opt_level": "O2"}


class Weighted(trainer_plugins.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False):
        labels = inputs.pop("labels")
        losses = nn.functional.cross_entropy(model(**inputs)[0], labels, reduction="none")
        return (losses.squeeze(-1) * (1 + labels % 3).astype("float32")).mean()

    def training_step(self, model, inputs):
        inputs["labels"][:, 0] = 1
        return 2 * super().training_step(model, inputs)


Scored = namedtuple("Scored", "loss weight")


class Configured(trainer_plugins.Trainer):
    def compute_loss(self, model, inputs):
        scored = Scored(model(**inputs)[0], (1 + self.state.global_step) / model.config.vocab_size)
        return scored.loss * scored.weight * self.args.gradient_accumulation_steps


class Routed(nn.Layer):
    """Each micro-batch uses experts of its own, in an order of its own."""

    def __init__(self):
        super().__init__()
        self.experts = nn.LayerList(nn.Linear(64, 64) for _ in range(5))

    def forward(self, hidden):
        length = hidden.shape[1]
        return hidden + sum(self.experts[number % 5](hidden).tanh() for number in (length, length // 4))


RECIPES = {
    "plain": (partial(llama, THREE), {}),
    "the stock trainer": (partial(llama, THREE), {"trainer_class": StockTrainer}),
    "recompute": (partial(llama, THREE), {"recompute": True}),
    "reentrant": (partial(llama, THREE, recompute_use_reentrant=True), {"recompute": True}),
    "tied": (partial(llama, THREE, tie_word_embeddings=True), {}),
    "lora with dropout": (partial(lora, THREE, 0.3), {}),
    "lora with dropout, recomputed": (partial(lora, THREE, 0.3), {"recompute": True}),
    "lora with dropout, reentrant": (partial(lora, THREE, 0.3, recompute_use_reentrant=True), {"recompute": True}),
    "subclass": (partial(llama, THREE), {"trainer_class": Weighted}),
    "subclass that reads its settings": (partial(llama, THREE), {"trainer_class": Configured}),
    "experts": (partial(Network, Routed, 3), {}),
    "weights read outside their layers": (models.Experts, {}),
    "evaluation": (partial(llama, THREE), {"evaluation_strategy": "steps", "eval_steps": 1}),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipes_train_as_under_stock(tmp_path, recipe):
    model, common = RECIPES[recipe]
    expected = accumulated(tmp_path, model, UNEVEN, **common)
    for flags in (WEIGHTS, STREAMED | {"optimizer_bucket_mb": 1}, STREAMED | {"offload_ratio": 0.5}):
        found = accumulated(tmp_path, model, UNEVEN, **common, **flags)
        assert_same_training(found, expected)
        assert len(found.said) == 1 and LAYER_BY_LAYER in found.said[0]


@pytest.mark.parametrize("recipe", ["reentrant", "tied", "lora with dropout, recomputed", "subclass", "experts"])
def test_more_micro_batches_fetch_no_more_weights(tmp_path, recipe):
    model, common = RECIPES[recipe]
    data, job = rows([4, 5, 6, 7, 8] * 10), {"optimizer_bucket_mb": 0.008, **WEIGHTS, **common}
    few, many = (accumulated(tmp_path, model, data, gradient_accumulation_steps=count, **job) for count in (5, 15))
    rows_of_tokens = 10 * 8 * (64 * 4 + 64)
    for direction in ("h2d_bytes", "d2h_bytes"):
        assert many.traffic[-1][direction] <= few.traffic[-1][direction] + rows_of_tokens


@pytest.mark.parametrize("recompute", [False, True])
def test_bytes_a_parameter_in_a_step_of_8_micro_batches(tmp_path, recompute):
    def model():
        with default_dtype("bfloat16"):
            return llama(SMALL)

    job = {"gradient_accumulation_steps": 8, "max_steps": 2, "optimizer_bucket_mb": 0.25, "recompute": recompute}
    found = accumulated(tmp_path, model, rows([4] * 16), **HALF, **WEIGHTS, **job)
    up, down = (found.traffic[1][name] / parameter_count(found.trainer.model) for name in ("h2d_bytes", "d2h_bytes"))
    print(f"up {up:.2f}, down {down:.2f}")
    assert 3.8 < up <= 4.6
    assert 3.8 < down <= 4.4


def test_half_precision_gradients_add_up_in_fp32(tmp_path):
    def gradient(**flags):
        def note(model, **_):
            seen.append(np.array(model.head.weight.grad.astype("float32")))

        seen, job = [], {"gradient_accumulation_steps": 64, "max_steps": 2, "learning_rate": 0, **HALF, **flags}
        accumulated(tmp_path, Network, rows([4]) * 128, [Calls(on_optimizer_begin=note)], **job)
        return seen[1]

    exact = gradient(gradient_accumulation_steps=1)  # all micro-batches are alike, and 64 is a power of two
    np.testing.assert_array_equal(gradient(**WEIGHTS), exact)
    assert not np.array_equal(gradient(), exact)


@pytest.mark.parametrize("master", [False, True])
def test_fp16_skips_the_steps_that_stock_order_skips(tmp_path, master):
    job = {"fp16": True, "fp16_opt_level": "O2", "amp_master_grad": master, "scale_loss": 2.0**21, "max_steps": 10}
    found, in_order = (
        accumulated(tmp_path, llama, EVEN, callbacks, **job, **WEIGHTS)
        for callbacks in ((), [Calls(on_substep_end=lambda **_: None)])
    )
    assert LAYER_BY_LAYER in found.said[-1] and "on_substep_end" in in_order.said[-1]
    assert_same_training(found, in_order, 1e-6)
    assert 2.0**10 < float(found.trainer.scaler._scale) == float(in_order.trainer.scaler._scale) < 2.0**21


def test_a_step_leaves_nothing_on_the_device_for_the_garbage_collector(tmp_path):
    def load_ahead(trainer):
        batches = list(trainer.get_train_dataloader())
        trainer.get_train_dataloader = lambda: batches

    live = []
    watch = Calls(on_step_end=lambda **_: live.append(emu.live_bytes()))
    gc.disable()
    try:
        found = accumulated(tmp_path, llama, EVEN, [watch], load_ahead, max_steps=5, **STREAMED)
    finally:
        gc.enable()
    assert LAYER_BY_LAYER in found.said[-1]
    assert live[4] == live[2]


class ReadOnly(Mapping):
    def __init__(self, items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


def test_batches_that_cannot_be_copied_keep_stock_order(tmp_path):
    def prepare(trainer):
        load = trainer.get_train_dataloader
        trainer.get_train_dataloader = lambda: list(map(ReadOnly, load()))

    found = accumulated(tmp_path, llama, UNEVEN, prepare=prepare, **WEIGHTS)
    assert_same_training(found, accumulated(tmp_path, llama, UNEVEN, prepare=prepare))
    assert "a batch holds a ReadOnly" in found.said[-1]


class Padded(trainer_plugins.Trainer):
    def compute_loss(self, model, inputs):
        return model(**inputs)[0] * (inputs["labels"] != self.tokenizer.pad_token_id).astype("float32").mean()


def test_the_loader_may_fill_the_cache_of_a_tokenizer_that_the_loss_reads(tmp_path):
    def prepare(trainer):
        def collate(batch):
            tokenizer.tokenize(str(100 + len(tokenizer.cache)))
            return stock_collate(batch)

        stock_collate, tokenizer = trainer.data_collator, GPTTokenizer(tmp_path / "vocab", tmp_path / "merges")
        trainer.tokenizer, trainer.data_collator = tokenizer, collate

    (tmp_path / "vocab").write_text(json.dumps({word: n for n, word in enumerate([*"0123456789", "<|endoftext|>"])}))
    (tmp_path / "merges").write_text("")
    job = {"trainer_class": Padded, "prepare": prepare}
    found = accumulated(tmp_path, llama, EVEN, **job, **WEIGHTS)
    assert_same_training(found, accumulated(tmp_path, llama, EVEN, **job))
    assert LAYER_BY_LAYER in found.said[-1], found.said
    assert len(found.trainer.tokenizer.cache) >= 12


class Stream(paddle.io.IterableDataset):
    def __iter__(self):
        return iter(UNEVEN[:7])


@pytest.mark.parametrize("data", [UNEVEN[:3], UNEVEN[:7], Stream()], ids=["short", "leftover", "unannounced"])
def test_epochs_that_end_within_a_step(tmp_path, data):
    job = {"max_steps": 4, "logging_strategy": "epoch", "evaluation_strategy": "epoch"}
    found = accumulated(tmp_path, llama, data, **job, **WEIGHTS)
    assert_same_training(found, accumulated(tmp_path, llama, data, **job))
    assert LAYER_BY_LAYER in found.said[-1]


def test_a_resumed_run_ends_as_the_whole_one(tmp_path):
    model, job = partial(lora, THREE, 0.3), {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, **WEIGHTS}

    def resume(trainer):
        trainer.train = partial(trainer.train, str(tmp_path / "checkpoint-2"))

    whole = accumulated(tmp_path, model, EVEN, **job)
    resumed = accumulated(tmp_path, model, EVEN, prepare=resume, **job)
    assert_same_training(resumed._replace(losses=resumed.losses[:2]), whole._replace(losses=whole.losses[2:4]), 1e-6)


def preferences(batch):
    ids, position = np.stack([row["input_ids"][:12] for row in batch]), np.arange(12)
    return {
        "input_ids": ids,
        "position_ids": np.tile(position, (len(ids), 1)),
        "chosen_labels": np.roll(ids, -1, 1) * ((position >= 4) & (position < 8)),
        "rejected_labels": np.roll(ids, -1, 1) * (position >= 8),
        "response_indexs": np.array([[row, 4, 8, 12] for row in range(len(ids))]),
    }


@pytest.mark.parametrize("with_lora", [False, True])
def test_dpo(tmp_path, monkeypatch, with_lora):
    monkeypatch.setattr(fleet, "distributed_model", lambda model: model)  # on one rank it takes only pipelines
    config = SimpleNamespace(
        beta=0.1, label_smoothing=0.0, loss_type="sigmoid", pref_loss_ratio=1.0, sft_loss_ratio=0.0
    )
    vars(config).update(ref_model_update_steps=-1, reference_free=False, lora=with_lora)

    class Preferring(trainer_plugins.TrainerMixin, DPOTrainer):
        def __init__(self, model, args, **others):
            build = hosted(llama) if args.offload_parameters else llama
            super().__init__(
                model, preferences, None, None if with_lora else build(), config, True, args=args, **others
            )

    job = {"trainer_class": Preferring, "remove_unused_columns": False, "learning_rate": 1e-2}
    model = partial(lora, TINY, 0.3) if with_lora else llama
    found, expected = (accumulated(tmp_path, model, EVEN, **job, **flags) for flags in (WEIGHTS, {}))
    assert_same_training(found, expected, 1e-4)
    assert LAYER_BY_LAYER in found.said[-1]
    more = accumulated(tmp_path, model, EVEN, gradient_accumulation_steps=8, **job, **WEIGHTS)
    assert more.traffic[-1]["h2d_bytes"] < 1.1 * found.traffic[-1]["h2d_bytes"]


class Wide(Block):
    """It saves 3 MiB for its backward pass, beside 1 MiB of weights."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 2048), nn.Linear(2048, 64)


@pytest.mark.parametrize(
    ("tokens", "room", "words"),
    [(64, 256, "layer by layer: "), (64, 18, "host memory"), (768, 110, "at a time"), (768, 60, "no room for two")],
)
def test_rounds_follow_the_room(tmp_path, gapless_device, tokens, room, words):
    model, data = partial(Network, Wide, 6), rows([tokens] * 12)
    job = {"gradient_accumulation_steps": 4, "optimizer_bucket_mb": 0.5}
    expected = accumulated(tmp_path, model, data, **job)._replace(trainer=SimpleNamespace(state=None))
    with emu.capped(emu.release_cache() + room * 2**20):
        found = accumulated(tmp_path, model, data, **job, **WEIGHTS)
    expected.trainer.state = found.trainer.state
    assert_same_training(found, expected)
    assert any(words in line for line in found.said), found.said
    assert not any(step["failed_allocations"] for step in found.traffic)


def test_auto_chooses_again_once_rounds_are_ruled_out(tmp_path, gapless_device, monkeypatch):
    def note(optimizer, **_):
        run = run_of(optimizer)
        seen.append((run.is_being_measured, run.placement.offload.parameters))
        if len(seen) == 2:
            watch.on_substep_end = lambda *_, **__: None

    seen, watch = [], Calls(on_optimizer_begin=note)
    monkeypatch.setattr(auto_fit, "SPEEDS", Speeds(flops=130e12 * 8 / 2048))
    job = {"gradient_accumulation_steps": 8, "offload_device_memory": "32MiB", "callbacks": [watch]}
    growing(tmp_path, "bfloat16", SMALL | {"num_hidden_layers": 4}, (4,) * 40, **job)
    assert seen == [(True, True), (False, True), (False, True), (False, False), (False, False)]
