"""Under `--offload_auto`, passes without gradients keep the weights that they have brought to the device."""

from functools import partial

import paddle
import pytest

from tests import emulated_device as emu
from tests.processes.jobs import alone
from tests.support import Calls, make_trainer, parameter_count
from tests.support.caps import built, rows
from tests.support.jumps import MIB, SIZE

DEEPER = SIZE | {"num_hidden_layers": 8, "max_position_embeddings": 32, "eos_token_id": -1}  # 6.1 MiB of weights
TOKENS = 16


def sample(model):
    prompt = paddle.to_tensor([[5, 6, 7]])
    options = {"attention_mask": paddle.ones_like(prompt), "use_cache": True, "decode_strategy": "greedy_search"}
    return model.generate(prompt, max_new_tokens=TOKENS, **options)[0][0].tolist()


def uploads(model, work):
    """How many times over the weights go up."""
    emu.reset_counters()
    result = work()
    return result, emu.counters()["h2d_bytes"] / (4 * parameter_count(model))


def run(folder, **flags):
    """It samples after the second step, evaluates after the third, and edits a weight and samples after training."""

    def after_step(state, model, **_):
        if state.global_step == 2:
            found.append(uploads(model, partial(sample, model)))
        if state.global_step == 3:
            found.append(uploads(model, lambda: [trainer.evaluate()["eval_loss"]]))

    found, job = [], {"adam_epsilon": 1e-4, "optimizer_bucket_mb": 0.125, "per_device_eval_batch_size": 1}
    trainer = make_trainer(folder, partial(built, DEEPER, "float32", bool(flags)), **job, **flags)
    trainer.add_callback(Calls(on_step_end=after_step))
    trainer.eval_dataset, model = rows([8] * TOKENS, batch=1), trainer.model
    found.append(uploads(model, partial(sample, model)))
    trainer.train()
    found.append(uploads(model, partial(sample, model)))
    model.lm_head.weight.set_value(-model.lm_head.weight)
    found.append(uploads(model, partial(sample, model)))
    return list(zip(*found, strict=True))


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    paddle.set_device("npu")
    return run(tmp_path_factory.mktemp("stock"))[0]


def within(cap, folder):
    with emu.capped(cap * MIB):
        return run(folder, offload_auto=True)


def times_over(stock, cap, folder):
    results, times = alone(partial(within, cap), folder / "job")
    print("Uploads of the weights in 16 passes:", times)
    assert list(results) == [pytest.approx(one, rel=1e-5) for one in stock]
    assert stock[-1] != stock[-2]
    return max(times)


def test_a_model_that_fits_goes_up_about_once(stock, tmp_path):
    assert times_over(stock, 10, tmp_path) <= 3


def test_one_that_does_not_keeps_a_fixed_share(stock, tmp_path):
    assert 3 < times_over(stock, 5, tmp_path) <= 0.6 * TOKENS
