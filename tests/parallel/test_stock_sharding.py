"""A job's `--sharding` with our flags, beside the same job under fleet. DPO and KTO share these ranks."""

import logging
import os
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import paddle
import pytest
from paddle.distributed import fleet

import trainer_plugins
from tests.processes.jobs import Job
from tests.support import Calls, assert_close, llama, make_trainer, train, weights
from tests.support.preferences import SIZE, hosted, policy, preferring, reference, result
from trainer_plugins.foundation.log import logger
from trainer_plugins.training.run import run_of

JOB = {"model": partial(llama, SIZE), "max_steps": 3, "adam_epsilon": 1e-4, "gradient_accumulation_steps": 2}
SAVING = {"save_strategy": "steps", "save_steps": 2}
UNIFIED = {"unified_checkpoint": True}
FLAT = {"flatten_param_grads": True}
CASES = {  # with the level, and whether the state is offloaded
    "stage2": ({"sharding": "stage2", **FLAT, **SAVING}, 2, False),
    "stage3 offload": ({"sharding": "stage3 offload", **FLAT}, 3, True),
    "auto": ({"sharding": "stage3", "sharding_parallel_degree": 2, "offload_auto": True}, 3, None),
    "streamed": ({"sharding": "stage2", "offload_parameters": True}, 2, True),
    "stage1": ({"sharding": "stage1", "auto_dp": True}, 1, False),
    "own level": ({"sharding": "stage2", "auto_dp": True, "auto_dp_sharding_level": 3}, 3, False),
    "eight cards": ({"sharding": "stage2", "sharding_parallel_degree": 8, "auto_dp": True}, 2, False),
    "tuned": (
        {"sharding": "stage2", "sharding_parallel_config": "enable_stage2_overlap enable_release_grads", **FLAT},
        2,
        False,
    ),
    "no groups": ({"sharding": "stage2 offload", "sharding_parallel_degree": 1, "auto_dp": True}, 0, False),
}


def trained(flags, folder, resume=None):
    lines = []
    logger.addHandler(handler := logging.Handler())
    handler.emit = lambda record: lines.append(record.getMessage())
    trainer = make_trainer(folder, **JOB | flags)
    placements = []
    note = lambda optimizer, **_: placements.append((run := run_of(optimizer)) and run.placement)  # noqa: E731
    trainer.add_callback(Calls(on_step_end=note))
    trainer.train(resume_from_checkpoint=resume and str(folder.parent / resume))
    logger.removeHandler(handler)
    said = next((line for line in lines if line.startswith("--sharding")), None)
    facts = {"placement": placements[-1], "said": said, "releases": trainer.args.release_grads}
    return SimpleNamespace(weights=weights(trainer.model), **facts)


def error_of(action, folder):
    with pytest.raises(ValueError) as caught:
        action(folder)
    return str(caught.value)


def preferred(method, flags, folder):
    """Only the first rank has the right reference, which fleet's wrapper gives to the other."""
    second = reference if paddle.distributed.get_rank() == 0 else partial(llama, SIZE, seed=9)
    models = {"model": partial(hosted, policy), "second": partial(hosted, second)} if flags else {"second": second}
    return result(preferring(folder, method, mixin=bool(flags), **models, **{"sharding": "stage2"} | flags))


def scenarios(ranks, device):
    if not (stock := os.environ.get("STOCK_FOLDER")):
        found = {"stage2": partial(trained, {"sharding": "stage2", **SAVING})}
        found["late"] = partial(
            error_of, partial(train, sharding="stage2", callbacks=[trainer_plugins.OffloadCallback()])
        )
        found["unified"] = partial(trained, {"sharding": "stage2", **SAVING, **UNIFIED})
        found["dpo under stage1"] = partial(preferred, "dpo", {"sharding": "stage1", "offload_auto": True})
        return found | {method: partial(preferred, method, {}) for method in ("dpo", "kto")}
    found = {name: partial(trained, flags) for name, (flags, *_) in CASES.items()}
    found["groups"] = lambda _: fleet.get_hybrid_communicate_group().get_data_parallel_world_size()
    found["resumed"] = partial(trained, {"sharding": "stage3", **FLAT}, resume="stage2/checkpoint-2")
    unified = Path(stock, "unified/checkpoint-2")
    found["from unified"] = partial(trained, {"sharding": "stage3", **FLAT, **UNIFIED}, resume=unified)
    found["kto with no stage"] = partial(preferred, "kto", {"sharding": "", "auto_dp": True})
    parts = Path(stock, "stage2/checkpoint-2")
    found["parts"] = partial(error_of, partial(trained, {"sharding": "stage2", **FLAT}, resume=parts))
    for kind in ("tensor", "pipeline"):
        found[kind] = partial(error_of, partial(train, sharding="stage2", **FLAT, **{f"{kind}_parallel_degree": 2}))
    return found | {method: partial(preferred, method, {"offload_parameters": True}) for method in ("dpo", "kto")}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return Job("tests.parallel.test_stock_sharding", 2, "npu", tmp_path_factory.mktemp("stock"), timeout=200)


@pytest.fixture(scope="module")
def ours(stock, tmp_path_factory):
    """A job of its own, since a process can set up fleet only once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOCK_FOLDER", str(stock.folder))
        return Job("tests.parallel.test_stock_sharding", 2, "npu", tmp_path_factory.mktemp("ours"), timeout=200)


def test_with_no_flag_fleet_shards(stock):
    assert [(rank.placement, rank.said) for rank in stock["stage2"]] == [(None, None)] * 2
    assert (stock.folder / "stage2/checkpoint-2/optimizer.shard01.pdopt").exists()


@pytest.mark.parametrize("case", CASES)
def test_a_stage_runs_at_its_level_with_stocks_result(stock, ours, case):
    flags, level, offloads = CASES[case]
    for found, expected in zip(ours[case], stock["stage2"], strict=True):
        assert_close(found.weights, expected.weights)
        assert found.placement.level == level
        assert offloads in (None, found.placement.offload is not None)
        outcome = f"runs as --auto_dp --auto_dp_sharding_level {level}" if level else "has no effect"
        assert found.said.startswith(f"--sharding {flags['sharding']} {outcome}")
        assert found.releases == (case == "tuned")


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("stage3 offload", "--offload_optimizer"),
        ("own level", "goes before the stage"),
        ("eight cards", "all 2 ranks, not groups of 8"),
        ("tuned", "not used: enable_stage2_overlap."),
    ],
)
def test_the_log_says_what_differs(ours, case, words):
    assert words in ours[case][0].said and words not in ours["stage2"][0].said


def test_a_recipe_can_still_ask_fleet_for_its_groups(ours):
    assert ours["groups"] == [2, 2]


def test_checkpoints_are_whole_and_resume_at_another_stage(stock, ours):
    assert (ours.folder / "stage2/checkpoint-2/optimizer.pdopt").exists()
    assert_close(ours["resumed"][1].weights, stock["stage2"][1].weights)


def test_a_unified_checkpoint_of_fleets_sharding_resumes(stock, ours):
    assert_close(ours["from unified"][1].weights, stock["stage2"][1].weights)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("parts", "a file for each rank, such as optimizer.shard00.pdopt"),
        ("tensor", "cannot be combined with --tensor_parallel_degree"),
        ("pipeline", "cannot be combined with --pipeline_parallel_degree"),
    ],
)
def test_refusals(ours, case, words):
    assert [words in message for message in ours[case]] == [True, True]


def test_a_callback_alone_comes_too_late(stock):
    assert ["is given when the arguments are made" in message for message in stock["late"]] == [True, True]


@pytest.mark.parametrize("method", ["dpo", "kto"])
def test_preferences_on_two_ranks(stock, ours, method):
    for found, expected in zip(ours[method], stock[method], strict=True):
        assert_close(found, expected)


def test_under_fleets_stage1_models_from_the_host_move_to_the_device(stock):
    assert_close(stock["dpo under stage1"][1], stock["dpo"][1])


def test_kto_where_nothing_else_has_started_fleet(stock, tmp_path, monkeypatch):
    monkeypatch.setenv("STOCK_FOLDER", str(stock.folder))
    job = Job("tests.parallel.test_stock_sharding", 2, "npu", tmp_path, "kto with no stage", timeout=100)
    assert_close(job["kto with no stage"][1], stock["kto"][1])


def test_dpo_on_one_card_equals_two_stock_ranks(npu, stock, tmp_path):
    """KTO does not: on several ranks its trainer takes the baseline of all their rows, and clips it."""
    found = result(preferring(tmp_path, "dpo", offload_parameters=True, gradient_accumulation_steps=2))
    assert_close(found, stock["dpo"][0])


@pytest.mark.parametrize("flag", ["auto_dp", "flatten_param_grads"])
def test_on_one_card_it_has_no_effect(tmp_path, caplog, flag):
    args = trainer_plugins.TrainingArguments(str(tmp_path), device="cpu", sharding="stage3 offload", **{flag: True})
    assert (args.sharding, args.auto_dp_sharding_level, args.offload_optimizer) == ([], 0, False)
    assert args.auto_dp == (flag == "auto_dp")
    assert "--sharding stage3 offload has no effect on one card" in caplog.text
