"""paddleformers' models accumulate layer by layer, and train as under its stock trainer."""

import logging
from importlib import import_module

import pytest

from tests.pairings import installed, runs
from tests.pairings.runs import assert_close, paddle, weights

pytestmark = pytest.mark.skipif(
    "paddleformers" not in installed.TRAINERS or "npu" not in installed.DEVICES, reason="needs it, on the device"
)
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 44, "num_hidden_layers": 2}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
RECIPES = {
    "Llama": ("Llama", {}, False),
    "Llama, recomputed": ("Llama", RECOMPUTE, False),
    "Llama with LoRA": ("Llama", {}, True),
    "Ernie": ("Ernie4_5", {}, False),
}


@pytest.fixture(autouse=True)
def device():
    paddle.set_device("npu")
    yield
    paddle.set_device("cpu")


def build(family, options, with_lora):
    runs.stock("paddleformers")
    models, peft = import_module("paddleformers.transformers"), import_module("paddleformers.peft")
    config = getattr(models, f"{family}Config")(num_attention_heads=4, num_key_value_heads=2, **SIZES, **options)
    config.fuse_rms_norm = False  # the device has no kernel for it
    paddle.utils.unique_name.switch()
    paddle.seed(7)
    model = getattr(models, f"{family}ForCausalLM")(config)
    if with_lora:
        settings = peft.LoRAConfig(target_modules=[".*o_proj"], r=2, lora_dropout=0.3, dtype="float32")
        model = peft.LoRAModel(model, settings)
        model.mark_only_lora_as_trainable()
    return model


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipes_run_layer_by_layer(tmp_path, recipe):
    def train(flags):
        job = {"gradient_accumulation_steps": 4, "max_steps": 3, "adam_epsilon": 1e-3}
        return weights(runs.train("paddleformers", tmp_path, flags, model=build(*RECIPES[recipe]), **job))

    expected, said, listener = train(None), [], logging.Handler()
    listener.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("trainer_plugins").addHandler(listener)
    try:
        assert_close(train({"offload_parameters": True}), expected)
    finally:
        logging.getLogger("trainer_plugins").removeHandler(listener)
    (line,) = [line for line in said if "micro-batches" in line]
    assert "run layer by layer" in line, line
