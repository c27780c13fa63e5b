"""At level 3 a step gathers each layer once, and ranks may fall back to stock's order one by one."""

from functools import partial
from unittest import mock

import pytest

from tests.processes.jobs import Job
from tests.support import SMALL, TINY, assert_close, default_dtype, llama
from tests.support.orders import LAYER_BY_LAYER, accumulated, rows
from tests.support.streaming import STREAMED, Block, Network
from trainer_plugins.planning import pieces

LEVEL_3 = {"auto_dp": True, "auto_dp_sharding_level": 3}
DATA = rows([8, 9, 10, 11, 12, 13] * 8)
DATA[29] = rows([14])[0]
SEEN = []


class Noting(Block):
    """Only the rank that gets the one batch of 14 tokens finds this out."""

    def forward(self, hidden):
        SEEN.extend([1] * (hidden.shape[1] == 14))
        return super().forward(hidden)


CASES = {
    "tied and recomputed": (partial(llama, TINY, tie_word_embeddings=True), {"recompute": True}, LEVEL_3),
    "reentrant": (partial(llama, TINY, recompute_use_reentrant=True), {"recompute": True}, LEVEL_3 | STREAMED),
    "level 1": (llama, {}, LEVEL_3 | STREAMED | {"auto_dp_sharding_level": 1}),
    "one falls back": (partial(Network, Noting), {}, LEVEL_3),
}


def case(name, folder):
    model, common, own = CASES[name]
    found = accumulated(folder, model, DATA, gradient_accumulation_steps=3, max_steps=4, **common, **own)
    return found.values, found.said


def in_pieces(folder):
    sizes = {"longest_whole": lambda *_: 9, "layer_tokens": lambda *_: 4, "loss_tokens": lambda *_: 5}
    with mock.patch.multiple(pieces, **sizes):
        model, common, own = CASES["tied and recomputed"]
        job = {"gradient_accumulation_steps": 3, "max_steps": 4, "offload_activations": True}
        return accumulated(folder, model, DATA, **job, **common, **own).values


def sent(count, folder):
    def model():
        with default_dtype("bfloat16"):
            return llama(SMALL | {"num_hidden_layers": 4})

    job = {"bf16": True, "fp16_opt_level": "O2", "optimizer_bucket_mb": 0.25, "max_steps": 2, **LEVEL_3}
    found = accumulated(folder, model, rows([4] * 64), gradient_accumulation_steps=count, **job)
    return found.traffic[-1]["collective_bytes"]


def scenarios(ranks, device):
    found = {name: partial(case, name) for name in CASES} | {"in pieces": in_pieces}
    return found | {f"sent {count}": partial(sent, count) for count in (1, 8)}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job("tests.schedules.test_order_on_ranks", 4, "npu", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", CASES)
def test_ranks_train_as_one(job, npu, tmp_path, name):
    model, common, _ = CASES[name]
    expected = accumulated(tmp_path, model, DATA, gradient_accumulation_steps=12, max_steps=4, **common)
    for values, said in job[name]:
        assert_close(values, expected.values, 1e-4)
        assert LAYER_BY_LAYER in said[0]
        assert ("one after the other" in said[-1]) == (name == "one falls back")


def test_sharded_layers_in_pieces_of_tokens(job):
    for found, (whole, _) in zip(job["in pieces"], job["tied and recomputed"], strict=True):
        assert_close(found, whole)
        assert any((found[name] != whole[name]).any() for name in found)  # pieces add up in another order


def test_8_micro_batches_send_little_more_than_one(job):
    ratio = max(job["sent 8"]) / max(job["sent 1"])
    print(f"{ratio:.2f}")
    assert 0.9 < ratio <= 1.4
