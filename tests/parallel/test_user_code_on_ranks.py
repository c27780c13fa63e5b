"""On two ranks, the user's code gives what it gives under the stock trainer's `DataParallel`, or the run stops."""

import os
import time
from functools import partial

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddlenlp.peft import LoRAConfig, LoRAModel

import trainer_plugins
from tests import emulated_device as emu
from tests.processes.jobs import Job
from tests.support import (
    LAYERS_AHEAD,
    SMALL,
    Calls,
    assert_close,
    llama,
    make_trainer,
    outcome,
    parameter_count,
    train,
    user_code,
    weights,
)
from trainer_plugins.parallel import schedule

LEVELS = range(4)
SEEDS = range(12)
READS = ["read gradients", "read weights", "read a state dict", "read attributes", "read state", "deep copy"]


def at(level, **more):
    return {"auto_dp": True, "auto_dp_sharding_level": level, **more}


def beside_stock(run, folder, levels=LEVELS, **own):
    return [run(folder / "stock"), *(run(folder / str(level), **at(level, **own)) for level in levels)]


def random_script(seed, folder):
    local = seed % 3 == 2
    script, own = user_code.random_script(seed, local), {"offload_gradients": seed % 2 == 1}
    print(script)
    run = partial(user_code.run, script, release_grads=seed % 4 == 0)
    return beside_stock(run, folder, range(2) if local else LEVELS, **own)


def on_rank(rank, action):
    return lambda *args: user_code.ACTIONS[action](*args) if dist.get_rank() == rank else None


def reads_on_one_rank(folder):
    """The other rank meanwhile enters a collective of its own."""

    def collective(*_):
        dist.all_reduce(paddle.ones([3]))

    script = [
        (event, on_rank(rank, action))
        for rank, event in enumerate(["on_optimizer_begin", "on_save"])
        for action in READS
    ]
    return beside_stock(partial(user_code.run, [*script, ("on_optimizer_begin", collective)]), folder)


def stopped(level, script, folder):
    with pytest.raises(RuntimeError) as error:
        user_code.run(script, folder, **at(level))
    return str(error.value)


def nobody_answers(folder):
    def read_or_sleep(model, optimizer):
        return time.sleep(2) if dist.get_rank() else user_code.ACTIONS["read weights"](model, optimizer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schedule, "PATIENCE_OF_RANK_0", 0.5)
        return stopped(3, [("on_step_end", read_or_sleep)], folder)


def late_in_a_pass(folder):
    def arm(model, optimizer):
        os.environ["PADDLE_PG_TIMEOUT"] = "2000"
        if dist.get_rank():
            model.sublayers()[-1].register_forward_pre_hook(lambda *_: time.sleep(4))

    try:
        return stopped(3, [("on_step_end", arm)], folder)
    finally:
        os.environ.pop("PADDLE_PG_TIMEOUT", None)


def dead_before_a_collective(folder):
    def die_or_wait(model, optimizer):
        return os._exit(0) if dist.get_rank() else dist.barrier()

    return stopped(1, [("on_step_end", die_or_wait)], folder)


STOPS = {
    "linear_0.w_0: it was changed on some only 1": (1, [("on_step_end", on_rank(0, "set a weight"))]),
    "linear_0.w_0: it was changed on some only 3": (3, [("on_step_end", on_rank(1, "set a weight"))]),
    "the gradient of linear_0.w_0: it was changed 1": (1, [("on_optimizer_begin", on_rank(0, "replace a gradient"))]),
    "the gradient of linear_0.w_0: it was changed 2": (2, [("on_optimizer_begin", on_rank(0, "replace a gradient"))]),
    "moment1_0: it was changed on some only 1": (1, [("on_step_end", on_rank(0, "zero moments"))]),
    "linear_0.w_0 was changed under no_sync 2": (2, [("on_substep_end", "replace a gradient")]),
    "was changed under no_sync 3": (3, [("on_substep_end", "clip gradients")]),
    "cleared on some ranks only 0": (0, [("on_optimizer_begin", on_rank(0, "clear the optimizer"))]),
    "trainer_plugins.whole 3": (3, [("on_step_end", lambda model, _: [paddle.tanh(p) for p in model.parameters()])]),
}


class Penalty(trainer_plugins.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False):
        return model(**inputs)[0] + 0.1 * sum((param * param).sum() for param in model.parameters())


def pissa():
    config = LoRAConfig(target_modules=[".*q_proj.*"], r=2, lora_alpha=2, pissa=True, dtype="float32")
    model = LoRAModel(llama(), config)
    model.mark_only_lora_as_trainable()
    return model


def trained(folder, **flags):
    return outcome(train(folder, **{"adam_epsilon": 1e-4, **flags}))


def merges(folder, **flags):
    def merge(model, **_):
        model.merge()
        seen.update(weights(model))
        model.unmerge()

    seen = {}
    train(folder, model=pissa, callbacks=[Calls(on_step_end=merge)], adam_epsilon=1e-4, **flags)
    return seen


def keeps_views(folder, **flags):
    """An alias that is taken once follows the weights and the state through every step."""
    kept, seen = [], []

    def look(model, optimizer, **_):
        kept[:] = kept or [model.head.weight.detach(), model.hidden.weight[2], user_code.moments(optimizer)[1].detach()]
        seen.append([user_code.length([value]) for value in kept])

    train(folder, model=user_code.Network, callbacks=[Calls(on_step_end=look)], learning_rate=0.1, **flags)
    return {"norms": np.array(seen)}


def new_optimizer(folder, **flags):
    def switch(model, state, **_):
        if state.global_step == 2:
            trainer.optimizer = paddle.optimizer.Momentum(0.1, parameters=model.parameters())

    trainer = make_trainer(folder, user_code.Network, [Calls(on_step_end=switch)], **flags)
    trainer.train()
    return outcome(trainer)


def best_after_a_stop(folder, **flags):
    def look(model, **_):
        model.state_dict()
        dist.all_reduce(paddle.ones([64]))

    stop = Calls(on_save=look, on_epoch_end=lambda control, **_: setattr(control, "should_training_stop", True))
    steps = {"evaluation_strategy": "steps", "eval_steps": 4, "save_strategy": "steps", "save_steps": 4}
    best = {"load_best_model_at_end": True, "greater_is_better": True, "per_device_train_batch_size": 3}
    return trained(folder, model=user_code.Network, callbacks=[stop], max_steps=50, **steps, **best, **flags)


def peak_while_touching(folder):
    def touch(model, **_):
        for param in model.parameters():
            param.grad.scale_(0.5)
            param.set_value(param * 0.99)
        for value in model.state_dict().values():
            paddle.abs(value)

    emu.reset_peak()
    before, flags = emu.live_bytes(), at(3, bf16=True, fp16_opt_level="O2", optimizer_bucket_mb=0.25, max_steps=2)
    trainer = make_trainer(folder, lambda: llama(SMALL), [Calls(on_optimizer_begin=paddle.no_grad()(touch))], **flags)
    emu.reset_peak()
    trainer.train()
    return (emu.peak_bytes() - before) / parameter_count(trainer.model)


AS_STOCK = {
    **{f"seed {seed}": partial(random_script, seed) for seed in SEEDS},
    "each action": partial(
        beside_stock,
        partial(user_code.run, [("on_optimizer_begin", name) for name in user_code.ACTIONS if "clear the" not in name]),
    ),
    "reads on one rank": reads_on_one_rank,
    "penalty": partial(beside_stock, partial(trained, trainer_class=Penalty, model=user_code.Network)),
    "pissa": partial(beside_stock, merges, levels=[3]),
    "views": partial(beside_stock, keeps_views),
    "new optimizer": partial(beside_stock, new_optimizer),
    "best after a stop": partial(beside_stock, best_after_a_stop, levels=[3]),
}


BF16_MASTER = {"bf16": True, "fp16_opt_level": "O2", "amp_master_grad": True}
KEPT = {  # when they are taken, their forms, the settings, and whether a read may raise
    "past the step": ("on_optimizer_begin", ("handle", "detached", "view"), {}, False),
    "released": ("on_optimizer_begin", ("handle", "detached", "view"), {"release_grads": True}, False),
    "cleared": ("on_step_end", ("handle", "detached", "view"), {}, False),
    "master": ("on_optimizer_begin", ("handle", "detached"), BF16_MASTER, True),
    "through a pass": ("on_substep_end", ("handle", "detached"), {}, True),
}


def keeps_gradients(name, folder):
    takes, forms, settings, _ = KEPT[name]
    run = partial(user_code.keeps_gradients, takes=takes, reads=["on_optimizer_begin", "on_step_end"], forms=forms)
    modes = [{}, at(1), at(2), at(0, offload_gradients=True), {"flatten_param_grads": True}]
    return [run(folder, **settings, **flags) for flags in modes]


def keeps_a_view_through_a_pass(level, folder):
    with pytest.raises(RuntimeError) as error:
        user_code.keeps_gradients(folder, "on_substep_end", [], ["view"], **at(level))
    return str(error.value)


def scenarios(ranks, device):
    stops = {cause: partial(stopped, *STOPS[cause]) for cause in STOPS}
    kept = {f"kept {name}": partial(keeps_gradients, name) for name in KEPT}
    stops |= {f"kept view {level}": partial(keeps_a_view_through_a_pass, level) for level in (1, 2)}
    losses = {"nobody answers": nobody_answers, "late": late_in_a_pass, "dead": dead_before_a_collective}
    return {"peak": peak_while_touching, **AS_STOCK, **kept, **stops, **losses}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job("tests.parallel.test_user_code_on_ranks", 2, "npu", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", AS_STOCK)
def test_the_result_is_that_of_stock(job, name):
    for expected, *results in job[name]:
        for found in results:
            assert_close(found, expected, 1e-4)


@pytest.mark.parametrize("cause", STOPS)
def test_what_cannot_be_kept_stops_every_rank(job, cause):
    assert all(cause[:-2] in message for message in job[cause]), job[cause]


@pytest.mark.parametrize("name", KEPT)
def test_a_kept_gradient_has_stocks_value_or_raises(job, name):
    tolerance, may_raise = 3e-2 if name == "master" else 1e-4, KEPT[name][-1]
    for (expected, readings), *results in job[f"kept {name}"]:
        for found, own in results:
            compared = ~np.isnan(own) | (not may_raise)
            np.testing.assert_allclose(own[compared], readings[compared], tolerance)
            assert_close(found, expected, tolerance)


@pytest.mark.parametrize("level", [1, 2])
def test_a_view_that_cannot_follow_stops_the_run(job, level):
    assert all("a view of the gradient of embedding_0.w_0" in message for message in job[f"kept view {level}"])


def test_a_touch_that_nobody_answers_does_not_hang(job):
    first, second = job["nobody answers"]
    assert "Rank 0 touched embedding_0.w_0" in first
    assert all("rank 1 did not answer in 0.5 s" in message for message in (first, second))


def test_a_rank_that_is_late_in_a_pass_stops_both(job):
    assert all("rank 1 did not answer in 2 s" in message for message in job["late"]), job["late"]


def test_no_rank_enters_a_collective_to_wait_for_a_dead_one(job):
    assert "rank 1 has ended" in job.of_first_rank("dead")


def test_touched_tensors_leave_the_device_again(job):
    assert max(job["peak"]) <= 8.8 + LAYERS_AHEAD
