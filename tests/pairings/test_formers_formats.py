"""paddleformers' formats, loaded, saved and resumed with streamed weights: stock's values, in little device memory."""

import runpy
import shutil
import sys
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import trainer_plugins
from tests import emulated_device as emu
from tests.pairings import installed, runs
from tests.pairings.runs import arrays, assert_close, outcome, paddle, weights
from trainer_plugins.__main__ import main
from trainer_plugins.streaming import placing

pytestmark = pytest.mark.skipif(
    "paddleformers" not in installed.TRAINERS or "npu" not in installed.DEVICES, reason="needs it, on the device"
)
# With this bucket each weight comes up alone. Groups of whole layers would hide a writer that stages them.
STREAMED = {"offload_parameters": True, "offload_activations": True, "optimizer_bucket_mb": 0.004}
SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 4}
BYTES = 4 * 7 * 128 * 128 * 4  # of the layers' weights, in fp32
UNIFIED = runs.FORMATS["paddleformers"]["unified"]
SAVING = {"save_strategy": "steps", "save_steps": 1, "max_steps": 2, "adam_epsilon": 1e-4}
BF16 = {"bf16": True, "fp16_opt_level": "O2", "amp_master_grad": True}


def models():
    runs.stock("paddleformers")
    import paddleformers.transformers

    return paddleformers.transformers


def save_model(folder, family="Llama", **config):
    settings = getattr(models(), f"{family}Config")(num_attention_heads=4, num_key_value_heads=2, **SIZES, **config)
    settings.fuse_rms_norm, settings.architectures = False, [f"{family}ForCausalLM"]
    paddle.set_device("cpu")
    paddle.seed(7)
    getattr(models(), f"{family}ForCausalLM")(settings).save_pretrained(str(folder), max_shard_size="1MB")
    return str(folder)


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(autouse=True)
def device(pretrained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paddle.set_device("npu")
    yield
    paddle.set_device("cpu")


@contextmanager
def in_little_memory(limit=BYTES / 3):
    emu.reset_peak()
    before = emu.live_bytes()
    yield
    assert 0 < emu.peak_bytes() - before < limit


def load(folder, *, on_host=False, lora=False, dtype="float32", **options):
    from paddleformers.peft import LoRAConfig, LoRAModel

    paddle.utils.unique_name.switch()
    paddle.seed(3)
    with trainer_plugins.on_host() if on_host else nullcontext():
        model = models().AutoModelForCausalLM.from_pretrained(str(folder), dtype=dtype, **options)
        if lora:
            model = LoRAModel(model, LoRAConfig(target_modules=[".*q_proj"], r=2, dtype=dtype))
            model.mark_only_lora_as_trainable()
    return model


def train(pretrained, folder, flags=None, resume=None, lora=False, **settings):
    dtype = "bfloat16" if settings.get("bf16") else "float32"
    model = load(pretrained, on_host=flags is not None, lora=lora, dtype=dtype)
    if resume and flags is None:
        runs.start_fleet()
    return runs.train("paddleformers", folder, flags, resume, model=model, **SAVING | settings)


def stock_reading(folder):
    """What Paddle itself reads from the files of a checkpoint or a model."""
    from safetensors.numpy import load_file

    found = {}
    for file in Path(folder).rglob("*.distcp"):
        found |= paddle.load(str(file), return_numpy=True)
    for file in Path(folder).glob("*.safetensors"):
        found |= {f"{file.name[:5]}/{key}": array for key, array in load_file(file).items()}
    return found


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("form", ["flex_checkpoint", "unified_checkpoint"])
def test_from_pretrained_on_the_host(pretrained, form, dtype):
    with in_little_memory():
        model = load(pretrained, on_host=True, dtype=dtype, load_checkpoint_format=form)
    in_files = {id(copy.tensor) for copy in placing.host_copies(model) if copy.filed}
    assert in_files == {id(param) for param in model.parameters() if param.ndim > 1}
    expected = load(pretrained, dtype=dtype, load_checkpoint_format=form)
    assert_close(arrays(model.state_dict()), arrays(expected.state_dict()), 0)


def test_adapters_train_on_a_base_in_files_and_on_a_rounded_one(pretrained):
    def adapters(flags):
        return {
            key: value for key, value in weights(train(pretrained, "out", flags, lora=True)).items() if "lora" in key
        }

    exact = adapters(None)
    assert_close(adapters(STREAMED | {"offload_dir": "scratch"}), exact)
    rounded = adapters(STREAMED | {"offload_frozen_bits": 8})
    assert_close(rounded, adapters(STREAMED | {"offload_frozen_bits": 8, "offload_dir": "scratch"}), 0)
    assert_close(rounded, exact, 0.2)  # Adam's first steps magnify a small change of a gradient
    with pytest.raises(AssertionError):
        assert_close(rounded, exact)


@pytest.mark.parametrize("form", ["flex_checkpoint", "unified_checkpoint"])
def test_save_pretrained_with_no_trainer(pretrained, form):
    model = load(pretrained, on_host=True)
    with in_little_memory():
        model.save_pretrained("ours", save_checkpoint_format=form)
    load(pretrained).save_pretrained("stock", save_checkpoint_format=form)
    assert_close(stock_reading("ours"), stock_reading("stock"), 0)


def test_weights_that_are_joined_and_tied_as_they_load(tmp_path):
    folder = save_model(tmp_path / "ernie", "Ernie4_5", tie_word_embeddings=True)
    paddle.set_device("npu")
    with in_little_memory():
        model = load(folder, on_host=True)
    assert any("qkv_proj" in key for key in model.state_dict())
    assert_close(arrays(model.state_dict()), arrays(load(folder).state_dict()), 0)


@pytest.mark.parametrize(
    ("settings", "lora"), [({}, False), ({}, True), (UNIFIED, False)], ids=["flex", "flex LoRA", "unified"]
)
def test_checkpoints_pass_both_ways_in_little_memory(pretrained, settings, lora):
    run = partial(train, pretrained, lora=lora, **settings)
    stock = run("stock")
    stock.save_model("stock/final", last_fc_to_hf=True)
    with in_little_memory():
        run("ours", STREAMED).save_model("ours/final", last_fc_to_hf=True)
    for part in ("checkpoint-1", "final"):
        assert_close(stock_reading(f"ours/{part}"), stock_reading(f"stock/{part}"))
    with in_little_memory():
        resumed = run("resumed", STREAMED, resume="stock/checkpoint-1", save_strategy="no")
    for found in (resumed, run("resumed", resume="ours/checkpoint-1", save_strategy="no")):
        assert_close(outcome(found), outcome(stock))


@pytest.mark.parametrize("flags", [{}, {"offload_dir": "scratch"}], ids=["in RAM", "on disk"])
def test_master_weights_are_saved_and_resumed(flags):
    """The stock trainer cannot resume bf16 on one rank, so the oracles are its files and the run that went on."""
    untied = save_model("base", tie_word_embeddings=False)  # stock adds a tied table's gradients in bf16, we in fp32
    paddle.set_device("npu")
    run = partial(train, untied, max_grad_norm=0, **BF16)
    run("stock")
    with in_little_memory():
        whole = run("ours", STREAMED | flags)
    found, expected = (stock_reading(f"{name}/checkpoint-1") for name in ("ours", "stock"))
    assert any(key.endswith(".w_0") for key in expected)
    assert_close(*({key: a for key, a in one.items() if a.dtype == np.float32} for one in (found, expected)))
    with in_little_memory():
        resumed = run("resumed", STREAMED | flags, resume="ours/checkpoint-1")
    assert_close(outcome(resumed), outcome(whole), 0)
    assert_close(stock_reading("resumed/checkpoint-2"), stock_reading("ours/checkpoint-2"), 0)


def test_the_stock_class_saves_and_resumes_streamed_weights(pretrained):
    stock = train(pretrained, "stock", save_hf_steps=2)
    with in_little_memory():
        train(pretrained, "ours", STREAMED, plain=True, save_hf_steps=2).save_model("final")
    assert_close(stock_reading("final"), weights(stock))
    assert_close(stock_reading("ours/hf_checkpoint-2"), stock_reading("stock/hf_checkpoint-2"))
    runs.start_fleet()
    assert_close(outcome(train(pretrained, "resumed", STREAMED, "ours/checkpoint-1", plain=True)), outcome(stock))


def test_adapters_load_into_a_streamed_model_outside_on_host(pretrained):
    from paddleformers.peft import LoRAModel

    stock = train(pretrained, "stock", lora=True, save_strategy="no")
    stock.save_model("adapters", last_fc_to_hf=True)
    with in_little_memory():
        model = LoRAModel.from_pretrained(load(pretrained, on_host=True), "adapters")
    assert_close(arrays(model.state_dict()), weights(stock), 0)


def test_the_best_unified_checkpoint_is_loaded_in_little_memory(pretrained):
    best = {"evaluation_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "greater_is_better": True}
    run = partial(train, pretrained, metric_for_best_model="loss", **best, **UNIFIED)
    with in_little_memory():
        found = run("ours", STREAMED)
    assert found.state.best_model_checkpoint == "ours/checkpoint-1"
    assert_close(weights(found), weights(run("stock")))


def test_the_sft_trainer_from_loading_to_the_final_save(pretrained, monkeypatch):
    """Through `run --offload_auto`, with less room than the weights need."""
    script = [str(Path(__file__).parent / "scripts/formers_sft.py"), pretrained, "--device=npu", "--report_to=none"]
    script += ["--max_steps=2", "--save_steps=2", "--per_device_train_batch_size=1", "--gradient_accumulation_steps=2"]
    script += ["--learning_rate=1e-3", "--adam_epsilon=1e-4", "--amp_master_grad=false"]
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    with in_little_memory(BYTES):
        room = emu.live_bytes() + BYTES * 3 // 4  # earlier tests' tensors count against it
        flags = ["--offload_auto", f"--offload_device_memory={room}", "--optimizer_bucket_mb=0.03"]
        assert main(["run", *script, "--output_dir=ours", *flags]) == 0
    sys.argv = [*script, "--output_dir=stock"]
    runpy.run_path(script[0], run_name="__main__")
    assert_close(stock_reading("ours"), stock_reading("stock"))  # the checkpoint and the final model
    assert_close(arrays(load("ours").state_dict()), arrays(load("stock").state_dict()))


def test_a_new_optimizer_on_resume(pretrained):
    train(pretrained, "stock")
    run = partial(train, pretrained, resume="stock/checkpoint-1", ignore_load_lr_and_optim=True, save_strategy="no")
    assert_close(outcome(run("ours", STREAMED)), outcome(run("other")))


def test_rules_of_renaming_on_resume(pretrained):
    """They leave resuming to the stock method, which reads through our loader."""
    swap = [f"model.layers.{a}.mlp.up_proj.weight -> swapped.{a}" for a in (0, 1)]
    swap += [f"swapped.{a} -> model.layers.{1 - a}.mlp.up_proj.weight" for a in (0, 1)]
    train(pretrained, "stock", max_steps=1)
    runs.start_fleet()
    found = []
    for flags in (STREAMED, None):
        model = load(pretrained, on_host=flags is not None)
        trainer = runs.make_trainer("paddleformers", "resumed", flags, model=model, max_steps=2, adam_epsilon=1e-4)
        trainer.args.aoa_config = {"aoa_statements": swap}
        trainer.args.aoa_config_master_weight = {"aoa_statements": []}  # fp32 has none that the rules could name
        trainer.train("stock/checkpoint-1")
        found.append(outcome(trainer))
    assert_close(*found)


def test_a_damaged_or_foreign_checkpoint_is_refused(pretrained):
    train(pretrained, "stock", max_steps=1)
    with pytest.raises(ValueError, match="belongs to another model"):
        runs.train("paddleformers", "ours", STREAMED, resume="stock/checkpoint-1")
    shutil.copytree("stock/checkpoint-1", "damaged")
    file = Path("damaged/optimizer_state/0_0.distcp")
    file.write_bytes(file.read_bytes()[:-1000])
    with pytest.raises(ValueError, match=r"0_0\.distcp is truncated"):
        train(pretrained, "ours", STREAMED, resume="damaged")
