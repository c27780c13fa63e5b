"""`--auto_dp` on several ranks beside the stock trainer on one, which accumulates the same micro-batches."""

from collections import Counter
from contextlib import nullcontext
from functools import cache, partial

import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed.auto_parallel.api import dtensor_from_local
from paddlenlp.trainer import Trainer as StockTrainer

from tests import emulated_device as emu
from tests.processes.jobs import Job
from tests.support import (
    LAYERS_AHEAD,
    SMALL,
    TINY,
    Calls,
    assert_as_one_rank,
    assert_close,
    llama,
    make_trainer,
    models,
    outcome,
    parameter_count,
    partly_frozen,
    train,
)
from trainer_plugins import AutoDPCallback, OffloadCallback, in_auto_dp_mode

LEVELS = range(4)
BF16 = {"bf16": True, "fp16_opt_level": "O2"}
SAVING = {"save_strategy": "steps", "save_steps": 2}
BEST = {
    **SAVING,
    "evaluation_strategy": "steps",
    "eval_steps": 2,
    "load_best_model_at_end": True,
    "greater_is_better": True,
}
# The flags of both runs, the flags of ours alone, and the tolerance.
CASES = {
    "plain": ({}, {"trainer_class": StockTrainer}, 1e-4),
    "experts": ({"model": models.Experts, "max_steps": 6}, {"offload_optimizer": True}, 1e-4),
    "groups": ({"optimizer": models.grouped_momentum}, {"auto_dp_exclude_layer": ["LlamaRMSNorm", "lm_head"]}, 1e-4),
    "released experts": ({"model": models.Experts, "release_grads": True, "gradient_accumulation_steps": 2}, {}, 1e-4),
    "recompute": (
        {
            "model": partial(partly_frozen, recompute_use_reentrant=True),
            "recompute": True,
            "gradient_accumulation_steps": 2,
        },
        {"offload_optimizer": True, "offload_update": "device", "flatten_param_grads": True},
        1e-4,
    ),
    "best model": (BEST, {"trainer_class": StockTrainer, "flatten_param_grads": True}, 1e-4),
    "host gradients": (
        {"model": models.Experts, "gradient_accumulation_steps": 2, "optimizer": models.grouped_momentum},
        {"offload_optimizer": True, "offload_gradients": True, "offload_ratio": 0.5},
        1e-4,
    ),
    "disk": (
        {**SAVING, "unified_checkpoint": True, "fp16": True, "scale_loss": 256.0},
        {"offload_optimizer": True, "offload_gradients": True, "offload_dir": True, "flatten_param_grads": True},
        2e-2,
    ),
    "to_static": ({"model": models.Tagger, "to_static": True}, {"offload_optimizer": True}, 1e-4),
    "lamb": ({"optimizer": models.lamb}, {"offload_optimizer": True}, 1e-4),
    "custom clip": ({"optimizer": models.custom_clipped}, {}, 1e-4),
    "shared gradient": ({"model": models.SharedGradient, "optimizer": models.momentum}, {}, 1e-4),
    "lora": ({"model": models.lora}, {}, 1e-4),
    "master gradients": ({**BF16, "amp_master_grad": True}, {"offload_optimizer": True}, 3e-2),
    "fp16 master gradients": (
        {"fp16": True, "fp16_opt_level": "O2", "scale_loss": 256.0, "adam_epsilon": 1e-2, "max_grad_norm": 0},
        {"amp_master_grad": True},
        2e-2,
    ),
    "overflow of master gradients": (
        {"fp16": True, "fp16_opt_level": "O2", "scale_loss": 2.0**36, "max_steps": 2},
        {"amp_master_grad": True, "offload_gradients": True},
        0,
    ),
    "overflow": ({"fp16": True, "scale_loss": 2.0**36, "max_steps": 3}, {}, 0),
    "fp16": ({"fp16": True, "scale_loss": 256.0, "optimizer": models.grouped_momentum}, {}, 1e-2),
}
JOBS = {(2, "npu"): list(CASES), (3, "cpu"): ["plain", "experts", "groups"], (4, "npu"): ["experts"]}


def parallel_run(case, level, folder, resume=None, **more):
    common, own, _ = CASES[case]
    modes = []
    probe = Calls(on_step_end=lambda **_: modes.append(in_auto_dp_mode()))
    flags = {"auto_dp": True, "auto_dp_sharding_level": level, **common, **own, **more}
    flags["offload_dir"] = str(folder) if "offload_dir" in flags else None
    # Paddle's own `all_gather_object`, which a save calls, reads too early when every stream is lazy.
    with nullcontext() if paddle.get_device() == "cpu" else emu.lazy(1 if "save_steps" in flags else 2):
        trainer = train(folder, resume, callbacks=[probe], **flags)
    assert all(modes)
    assert not in_auto_dp_mode()
    return outcome(trainer)


def second_train(level, folder, **flags):
    trainer = train(folder, auto_dp_sharding_level=level, model=models.Experts, lr_scheduler_type="constant", **flags)
    trainer.train()
    return outcome(trainer)


def different_first_weights(folder):
    def model():
        network = llama()
        network.lm_head.weight.set_value(network.lm_head.weight + paddle.distributed.get_rank())
        return network

    return outcome(train(folder, model=model, callbacks=[AutoDPCallback(2), OffloadCallback()]))


def measured(level, folder, size=SMALL, **flags):
    emu.reset_peak()
    before, last, before_step = emu.live_bytes(), {}, Counter()
    probe = Calls(
        on_step_begin=lambda **_: (emu.reset_counters(), before_step.clear()),
        on_optimizer_begin=lambda **_: before_step.update(emu.counters()),
        on_step_end=lambda **_: last.update(emu.counters()),
    )
    settings = {"auto_dp": True, "auto_dp_sharding_level": level, "optimizer_bucket_mb": 0.25, "max_steps": 2, **BF16}
    trainer = make_trainer(folder, lambda: llama(size), [probe], **settings | flags)
    emu.reset_peak()
    trainer.train()
    count = parameter_count(trainer.model)
    return {
        "peak": (emu.peak_bytes() - before) / count,
        "sent": last["collective_bytes"] / count,
        "calls": last["collectives"],
        "reads": last["d2h_copies"],
        "sent in the step": (last["collective_bytes"] - before_step["collective_bytes"]) / count,
    }


def refusal(folder, **settings):
    with pytest.raises(ValueError, match=r".") as error:
        train(folder, auto_dp=True, **settings)
    return str(error.value)


def by_rank(*values):
    return values[paddle.distributed.get_rank()]


class Distributed(paddle.nn.Layer):
    def __init__(self, placed):
        super().__init__()
        weight = self.create_parameter([4])
        self.weight = dist.shard_tensor(weight, *self.place()) if placed else weight

    def place(self):
        return dist.ProcessMesh([0, 1], dim_names=["dp"]), [dist.Replicate()]

    def forward(self, input_ids, labels):
        return (dtensor_from_local(input_ids.astype("float32"), *self.place()) * self.weight).sum(), labels


REFUSALS = {
    "no such layer": lambda: {"auto_dp_exclude_layer": by_rank(["lm_head"], ["decoder"])},
    "models differ": lambda: {"model": lambda: llama(TINY | {"num_hidden_layers": by_rank(1, 2)})},
    "options differ": lambda: {"auto_dp_sharding_level": by_rank(1, 3)},
    "Remove one of them": lambda: {"tensor_parallel_degree": 2},
    "has or makes distributed tensors": lambda: {"model": partial(Distributed, placed=True)},
    "DataParallel crashes": lambda: {"model": partial(Distributed, placed=False)},
}


def scenarios(ranks, device):
    if ranks == 2:  # as the trainer would for unified checkpoints, if that scenario came first
        paddle.distributed.fleet.init(is_collective=True)
    found = {f"{case} {level}": partial(parallel_run, case, level) for case in JOBS[ranks, device] for level in LEVELS}
    if device == "npu":
        found |= {f"measured {level}": partial(measured, level) for level in LEVELS}
    if ranks == 2:
        found["first weights"] = different_first_weights
        found |= {f"second train {level}": partial(second_train, level, auto_dp=True) for level in (1, 3)}
        found |= {
            f"large bucket {level}": partial(
                measured, level, optimizer_bucket_mb=32, recompute=True, gradient_accumulation_steps=2
            )
            for level in range(3)
        }
        found |= {
            f"host gradients peak {level}": partial(measured, level, offload_optimizer=True, offload_gradients=True)
            for level in range(3)
        }
        found |= {
            f"shallow {level}": partial(measured, level, size=SMALL | {"num_hidden_layers": 1}) for level in (2, 3)
        }
        found["saving 3"] = partial(measured, 3, **SAVING)
        found["checkpoint"] = partial(parallel_run, "plain", 3, **SAVING, **THREE_BY_TWO)
        found |= {name: lambda folder, name=name: refusal(folder, **REFUSALS[name]()) for name in REFUSALS}
    if ranks == 3:
        found["resumed"] = lambda folder: parallel_run(
            "plain", 1, folder, folder.parent / "checkpoint-2", trainer_class=None, gradient_accumulation_steps=2
        )
    return found


THREE_BY_TWO = {"gradient_accumulation_steps": 3}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    @cache
    def job(ranks, device):
        folder = tmp_path_factory.mktemp("ranks")
        if ranks == 3:
            (folder / "checkpoint-2").symlink_to(job(2, "npu").folder / "checkpoint" / "checkpoint-2")
        return Job("tests.parallel.test_auto_dp", ranks, device, folder)

    return job


@pytest.mark.parametrize(("ranks", "device", "case"), [(*key, case) for key, cases in JOBS.items() for case in cases])
def test_ranks_train_as_one(job, tmp_path, ranks, device, case):
    paddle.set_device(device)
    common, _, tolerance = CASES[case]
    steps = {"gradient_accumulation_steps": ranks * common.get("gradient_accumulation_steps", 1)}
    expected = outcome(train(tmp_path, trainer_class=StockTrainer, **common | steps))
    for level in LEVELS:
        print("level", level)
        assert_as_one_rank(job(ranks, device)[f"{case} {level}"], expected, tolerance)


def test_the_first_weights_come_from_rank_0(job, npu, tmp_path):
    assert_as_one_rank(job(2, "npu")["first weights"], outcome(train(tmp_path, gradient_accumulation_steps=2)))


@pytest.mark.parametrize("level", [1, 3])
def test_a_second_train(job, npu, tmp_path, level):
    assert_as_one_rank(job(2, "npu")[f"second train {level}"], second_train(0, tmp_path, gradient_accumulation_steps=2))


def test_a_checkpoint_of_two_ranks_resumes_on_three_and_on_one(job, npu, tmp_path):
    expected = outcome(train(tmp_path, gradient_accumulation_steps=6))
    assert_as_one_rank(job(2, "npu")["checkpoint"], expected)
    assert_as_one_rank(job(3, "cpu")["resumed"], expected)
    saved = job(2, "npu").folder / "checkpoint" / "checkpoint-2"
    assert_close(
        outcome(train(tmp_path, saved, trainer_class=StockTrainer, gradient_accumulation_steps=6)), expected, 1e-4
    )


@pytest.mark.parametrize(("level", "limit"), enumerate([16.8, 10.8, 9.8, 8.8]))
def test_memory_and_traffic(job, level, limit):
    for ranks in (2, 4):
        formula = [16, 4 + 12 / ranks, 2 + 14 / ranks, max(16 / ranks, 2 + 12 / ranks)][level]
        one_all_reduce = 2 * 2 * (ranks - 1) / ranks
        for figures in job(ranks, "npu")[f"measured {level}"]:
            print(ranks, level, figures)
            most = (limit if ranks == 2 else formula + 0.8) + LAYERS_AHEAD * (level == 3)
            assert formula <= figures["peak"] <= most
            assert figures["sent"] == pytest.approx(one_all_reduce * (1.5 if level == 3 else 1), rel=0.02)


@pytest.mark.parametrize("level", range(3))
def test_offloaded_gradients_leave_the_device_on_several_ranks_too(job, level):
    assert max(figures["peak"] for figures in job(2, "npu")[f"host gradients peak {level}"]) <= 2.6


@pytest.mark.parametrize("level", [2, 3])
def test_reads_from_the_device_do_not_grow_with_depth(job, level):
    assert job(2, "npu")[f"measured {level}"][0]["reads"] == job(2, "npu")[f"shallow {level}"][0]["reads"]


@pytest.mark.parametrize(("level", "weights"), enumerate([0, 1, 1, 0]))
def test_gradients_are_reduced_during_the_backward_pass(job, level, weights):
    assert job(2, "npu")[f"measured {level}"][0]["sent in the step"] == pytest.approx(weights, abs=0.01)


def test_saving_gathers_into_host_memory(job):
    assert max(figures["peak"] for figures in job(2, "npu")["saving 3"]) <= 8.8 + LAYERS_AHEAD


@pytest.mark.parametrize("level", range(3))
def test_collectives_follow_buckets_and_gradients_are_reduced_once(job, level):
    """The model has 75 tensors and fits one bucket. Under recompute the trainer would reduce them itself."""
    figures = job(2, "npu")[f"large bucket {level}"][0]
    assert figures["calls"] <= 12
    assert figures["sent"] == pytest.approx(3 if level == 2 else 2, rel=0.02)


@pytest.mark.parametrize("cause", REFUSALS)
def test_bad_input_is_an_error_on_every_rank(job, cause):
    assert all(cause in message for message in job(2, "npu")[cause])


def test_with_one_rank_it_changes_nothing_and_says_so(tmp_path, caplog):
    trainer = train(tmp_path, auto_dp=True, auto_dp_sharding_level=3)
    assert_close(outcome(trainer), outcome(train(tmp_path)), 0)
    assert "there is one rank, so nothing changes" in caplog.text


@pytest.mark.parametrize("level", [-1, 4, 1.5, "two", True])
def test_a_level_outside_0_to_3(level):
    with pytest.raises(ValueError, match="must be 0, 1, 2 or 3"):
        AutoDPCallback(level)
