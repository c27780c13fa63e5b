"""Under `--offload_auto`, passes without gradients keep the weights that they have brought to the device."""

from functools import partial

import paddle
import pytest

from tests import emulated_device as emu
from tests.support import Calls, make_trainer, parameter_count
from tests.support.caps import built, rows
from tests.support.jumps import MIB, SIZE

pytestmark = pytest.mark.usefixtures("gapless_device")
DEEPER = SIZE | {"num_hidden_layers": 8, "max_position_embeddings": 32, "eos_token_id": -1}  # 6.1 MiB of weights
TOKENS = 16


def sample(model):
    prompt = paddle.to_tensor([[5, 6, 7]])
    options = {"attention_mask": paddle.ones_like(prompt), "use_cache": True, "decode_strategy": "greedy_search"}
    return model.generate(prompt, max_new_tokens=TOKENS, **options)[0].tolist()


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
            found.append(uploads(model, lambda: pytest.approx(trainer.evaluate()["eval_loss"], rel=1e-5)))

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
    return [getattr(result, "expected", result) for result in run(tmp_path_factory.mktemp("stock"))[0]]


def test_a_model_that_fits_goes_up_about_once(stock, tmp_path):
    with emu.capped(emu.release_cache() + 10 * MIB):
        results, times = run(tmp_path, offload_auto=True)
    print("Uploads of the weights in 16 passes:", times)
    assert list(results) == stock
    assert stock[-1] != stock[-2]
    assert max(times) <= 3


def test_one_that_does_not_keeps_a_fixed_share(stock, tmp_path):
    with emu.capped(emu.release_cache() + 5 * MIB):
        results, times = run(tmp_path, offload_auto=True)
    print("Uploads of the weights in 16 passes:", times)
    assert list(results) == stock
    assert 3 < max(times) <= 0.6 * TOKENS
