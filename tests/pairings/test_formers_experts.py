"""paddleformers' mixtures of experts train as under its stock trainer, and only the chosen experts come up."""

from importlib import import_module

import pytest

from tests import emulated_device as emu
from tests.pairings import installed, runs
from tests.pairings.runs import assert_close, paddle, weights

pytestmark = pytest.mark.skipif(
    "paddleformers" not in installed.TRAINERS or "npu" not in installed.DEVICES, reason="needs it, and the device"
)
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2, "pad_token_id": 0}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 8}
GPT_OSS = {"num_local_experts": 32, "num_experts": 32, "num_experts_per_tok": 2, "sliding_window": None}
GPT_OSS |= {"layer_types": ["full_attention"] * 2}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
JOB = {"max_steps": 3, "adam_epsilon": 1e-3, "learning_rate": 1e-2, "gradient_accumulation_steps": 2}
STACKS_BYTES = 2 * 32 * 3 * 32 * 128 * 4


@pytest.fixture
def npu():
    paddle.set_device("npu")
    yield
    paddle.set_device("cpu")


def gpt_oss(**options):
    runs.stock("paddleformers")
    kind = import_module("paddleformers.transformers.gpt_oss.modeling").GptOssForCausalLM
    config = kind.config_class(**SIZES | HEADS | GPT_OSS | options)
    vars(config).update(GPT_OSS | options, fuse_rms_norm=False)  # the CPU has no kernel for it
    paddle.utils.unique_name.switch()
    paddle.seed(7)
    return kind(config)


@pytest.mark.usefixtures("npu")
@pytest.mark.parametrize("options", [{}, RECOMPUTE], ids=["plain", "recomputed"])
def test_gpt_oss(tmp_path, options):
    class Counting(runs.stock("paddleformers").TrainerCallback):
        def on_step_end(self, *_, **__):
            sent.append(emu.counters()["h2d_bytes"])

    sent, flags = [], {"offload_parameters": True, "offload_activations": True, "optimizer_bucket_mb": 0.25}
    ours = runs.train("paddleformers", tmp_path, flags, model=gpt_oss(**options), callbacks=[Counting()], **JOB)
    assert_close(weights(ours), weights(runs.train("paddleformers", tmp_path, model=gpt_oss(**options), **JOB)))
    share = (sent[-1] - sent[-2]) / ((2 + bool(options)) * STACKS_BYTES)
    print("bytes up over those of the whole stacks:", share)
    assert share <= 0.6  # a step's 8 tokens choose at most half of the experts
