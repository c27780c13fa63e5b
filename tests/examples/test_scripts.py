"""The scripts from their command lines to the saved model, on tiny models that are made here."""

import contextlib
import io
import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddlenlp.transformers import DistilBertConfig, DistilBertModel, LlamaConfig, LlamaForCausalLM
from paddlenlp.trl import DPOCriterion
from paddlenlp.utils.log import logger
from safetensors.numpy import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from toolkit.pairs import join
from toolkit.sequences import IGNORED, Encoder, pad
from toolkit.tasks import exchange

from tests.support.bases import saved_for_torch
from trainer_plugins.training.run import run_of

EXAMPLES = Path(__file__).parents[2] / "examples"
SAMPLES = EXAMPLES / "samples"
SIZES = {"vocab_size": 257, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
QUIET = ["--device=cpu", "--disable_tqdm=true", "--report_to=none"]
STOCK_IMPORT = "from paddlenlp.trainer import Trainer, TrainingArguments\n"
STOCK_FLAGS = [*QUIET, "--max_steps=4", "--learning_rate=1e-2"]
SAVING = ["--max_steps=6", "--save_steps=1", "--save_total_limit=6"]
CAUSAL = ["finetune_causal_lm.py", "llama", f"--train_file={SAMPLES / 'instructions.jsonl'}"]
JOBS = {
    "full": [*CAUSAL, "--offload_optimizer", "--per_device_train_batch_size=2"],
    "lora": [*CAUSAL, "--lora", "--offload_optimizer", "--flatten_param_grads"],
    "dpo": ["align_with_dpo.py", "llama", "--offload_auto", "--per_device_train_batch_size=2"],
    "classifier": ["classify_text.py", "distilbert", f"--train_file={SAMPLES / 'tickets.csv'}", "--offload_optimizer"],
}
WITHOUT_THE_PACKAGE = """
import json, runpy, sys
sys.modules["trainer_plugins"] = None  # importing it now fails
import paddle
from paddlenlp.peft import LoRAModel
from paddlenlp.transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from tokenizers import Tokenizer

root, *sys.argv = sys.argv[1:]
with paddle.utils.unique_name.guard():
    runpy.run_path(sys.argv[0], run_name="__main__")
loaded = {name: AutoModelForCausalLM.from_pretrained(f"{root}/{name}/model") for name in ("full", "lora")}
loaded["base"] = AutoModelForCausalLM.from_pretrained(f"{root}/llama")
base = AutoModelForCausalLM.from_pretrained(f"{root}/llama")
loaded["adapter"] = LoRAModel.from_pretrained(base, f"{root}/lora/adapter")
loaded["classifier"] = AutoModelForSequenceClassification.from_pretrained(f"{root}/classifier/model")
ids = paddle.to_tensor([Tokenizer.from_file(f"{root}/full/model/tokenizer.json").encode("u:Hello").ids])
results = {"classes": list(loaded["classifier"].config.id2label.values())}
for name, model in loaded.items():
    model.eval()
    results[name] = model(ids)[0].tolist()
with open(f"{root}/results.json", "w") as file:
    json.dump(results, file)
"""


def run(script, *flags):
    """Runs a script in this process, as if it were a new one. Returns its output and its globals."""
    output, level = io.StringIO(), logger.logger.level
    with pytest.MonkeyPatch.context() as patch, paddle.utils.unique_name.guard(), contextlib.redirect_stdout(output):
        patch.setattr(sys, "argv", [str(script), *map(str, flags)])
        patch.setattr(paddle.base.core, "set_num_threads", lambda _: None)  # it would outlast the test
        try:
            names = runpy.run_path(str(script), run_name="__main__")
        finally:
            logger.logger.setLevel(level)
    return output.getvalue(), names


def run_job(root, name, output, *flags):
    script, model, *job_flags = JOBS[name]
    common = [f"--model_name_or_path={root / model}", f"--output_dir={output}", "--learning_rate=1e-2", *QUIET]
    return run(EXAMPLES / script, *common, *job_flags, *flags)[0]


def weights(folder):
    return paddle.load(str(folder / "model_state.pdparams"), return_numpy=True)


def losses(output):
    return [float(value) for value in re.search(r"Held-out loss: (\S+) before, (\S+) after", output).groups()]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("examples")
    paddle.set_device("cpu")
    paddle.seed(0)
    LlamaForCausalLM(LlamaConfig(num_attention_heads=2, **SIZES)).save_pretrained(str(root / "llama"))
    DistilBertModel(DistilBertConfig(num_attention_heads=2, **SIZES)).save_pretrained(str(root / "distilbert"))
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    for folder in (root / "llama", root / "distilbert"):
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "chat_template": TEMPLATE}))
    return root


@pytest.fixture(scope="module")
def outputs(root):
    return {name: run_job(root, name, root / name, *SAVING) for name in JOBS}


@pytest.fixture(scope="module")
def without_the_package(root, outputs):
    """One process, since each takes ten seconds to start: it runs the stock script, and loads what was saved."""
    script = [EXAMPLES / "stock_script.py", f"--output_dir={root / 'stock'}", *STOCK_FLAGS]
    command = [sys.executable, "-c", WITHOUT_THE_PACKAGE, root, *script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=root)
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads((root / "results.json").read_text())


@pytest.mark.parametrize("name", ["full", "lora", "dpo"])
def test_fine_tuning_lowers_the_held_out_loss(outputs, name):
    before, after = losses(outputs[name])
    assert after < before


def test_the_classifier_learns_classes_that_can_be_told_apart(root, tmp_path):
    rows = [f"{letter * length},{letter}\n" for letter in "xy" for length in range(3, 13)]
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(rows))
    output = run_job(root, "classifier", tmp_path, f"--train_file={tmp_path / 'a.csv'}", "--num_train_epochs=15")
    assert re.search(r"Held-out accuracy: 0\.\d+ before, 1\.000 after", output)


# The classifier has dropout and two steps an epoch, so it resumes within a later epoch and at the start of one.
@pytest.mark.parametrize(("name", "step"), [("full", 3), ("lora", 3), ("dpo", 3), ("classifier", 3), ("classifier", 4)])
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(root, outputs, name, step, tmp_path):
    run_job(root, name, tmp_path, *SAVING, f"--resume_from_checkpoint={root / name}/checkpoint-{step}")
    assert {path.name for path in tmp_path.glob("checkpoint-*")} == {f"checkpoint-{n}" for n in range(step + 1, 7)}
    np.testing.assert_equal(weights(tmp_path / "model"), weights(root / name / "model"))


@pytest.mark.parametrize(("name", "other", "word"), [("lora", "full", "without"), ("full", "lora", "with")])
def test_a_checkpoint_of_the_other_kind_is_refused(root, outputs, tmp_path, name, other, word):
    with pytest.raises(SystemExit, match=f"saved {word} --lora"):
        run_job(root, name, tmp_path, f"--resume_from_checkpoint={root / other}/checkpoint-3")


def test_lora_changes_the_projections_alone(root, outputs):
    base, merged = weights(root / "llama"), weights(root / "lora" / "model")
    assert merged.keys() == base.keys()
    assert {key for key in base if (base[key] != merged[key]).any()} == {key for key in base if "_proj" in key}


@pytest.mark.parametrize("flags", [["--offload_frozen_bits=4"], ["--offload_parameters", "--offload_dir=scratch"]])
def test_lora_on_a_base_that_stays_in_its_hugging_face_files(npu, root, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    folder = saved_for_torch(tmp_path / "base", vocab_size=257, num_hidden_layers=1)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(root / "llama" / name, folder)
    files = {file: file.read_bytes() for file in folder.iterdir()}
    job = f"--model_name_or_path={folder}", "--device=npu", "--max_steps=6", "--held_out_sequences=1"
    before, after = losses(run_job(root, "lora", tmp_path / "out", *job, *flags))
    assert after < before
    assert {file: file.read_bytes() for file in folder.iterdir()} == files
    original = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    np.testing.assert_array_equal(weights(tmp_path / "out" / "model")["llama.embed_tokens.weight"], original)


def test_the_saved_models_load_without_the_package(without_the_package):
    results = without_the_package
    assert results["classes"] == ["account", "billing", "delivery"]
    assert len(results["classifier"]) == 3
    np.testing.assert_allclose(results["lora"], results["adapter"], atol=1e-5)
    for name in ("full", "lora"):
        assert not np.allclose(results[name], results["base"], atol=1e-3)


@pytest.mark.parametrize("flags", [[], ["--offload_optimizer", "--flatten_param_grads"]])
def test_a_stock_script_needs_only_its_import_changed(root, without_the_package, tmp_path, flags):
    source = (EXAMPLES / "stock_script.py").read_text()
    assert source.count(STOCK_IMPORT) == 1
    script = tmp_path / "changed.py"
    script.write_text(source.replace(STOCK_IMPORT, "from trainer_plugins import Trainer, TrainingArguments\n"))
    _, names = run(script, f"--output_dir={tmp_path}", *STOCK_FLAGS, *flags)
    assert (run_of(names["trainer"].optimizer) is not None) == bool(flags)
    stock, changed = weights(root / "stock"), weights(tmp_path)
    assert changed.keys() == stock.keys()
    for key in stock:
        np.testing.assert_allclose(changed[key], stock[key], rtol=0, atol=1e-5 if flags else 0)


def test_the_loss_is_on_each_answer_alone(root):
    encoder = Encoder(root / "llama", 64)
    batch = pad(encoder.answers(exchange("Hi", "Hello") + exchange("Bye", "So long")))
    texts = [encoder.tokenizer.decode(row[row != IGNORED].tolist(), False) for row in batch["labels"]]
    assert texts == ["Hello</s>", "So long</s>"]
    inputs, labels = batch["input_ids"][1], batch["labels"][1]
    assert encoder.tokenizer.decode(inputs.tolist(), False) == "u:Hi</s>a:Hello</s>u:Bye</s>a:So long"
    assert labels[-8:-1].tolist() == inputs[-7:].tolist()


def test_two_answers_in_one_row_score_as_each_would_alone(root):
    paddle.set_device("cpu")
    model = LlamaForCausalLM(LlamaConfig(num_attention_heads=2, initializer_range=0.5, **SIZES))
    encoder, rows = Encoder(root / "llama", 64), [("Hi", "Hello", "Go away now"), ("Goodbye", "So long", "No")]
    pairs = [[encoder.answers(exchange(prompt, answer))[0] for answer in answers] for prompt, *answers in rows]
    batch = {key: paddle.to_tensor(value) for key, value in join(pairs).items()}
    labels = [batch.pop(key) for key in ("chosen_labels", "rejected_labels", "response_indexs")]
    criterion = DPOCriterion(model.config, SimpleNamespace(sft_loss_ratio=0))
    found = paddle.stack(criterion.dpo_logps(model(**batch), *labels)[:2], 1).numpy()

    def alone(example):
        logits = model(paddle.to_tensor([example["input_ids"]]))[0][0]
        return -paddle.nn.functional.cross_entropy(logits, paddle.to_tensor(example["labels"]), reduction="sum").item()

    np.testing.assert_allclose(found, [list(map(alone, pair)) for pair in pairs], rtol=1e-5)


def test_dpo_with_lora_starts_as_its_own_reference(npu, root, tmp_path):
    before, after = losses(run_job(root, "dpo", tmp_path, "--lora", "--device=npu", "--max_steps=4"))
    assert after < before == round(np.log(2), 3)
    assert (tmp_path / "adapter/lora_config.json").exists()


@pytest.mark.parametrize(
    ("script", "model", "flags"),
    [
        ("finetune_causal_lm.py", "llama", ["--sequence_length=32", "--held_out_sequences=4"]),
        ("finetune_causal_lm.py", "llama", ["--python_docs=answers"]),
        ("finetune_causal_lm.py", "llama", [f"--train_file={SAMPLES / 'notes.txt'}", "--sequence_length=16"]),
        ("classify_text.py", "distilbert", []),
        ("train_on_two_ranks.py", None, []),
    ],
)
def test_the_other_data_trains(root, tmp_path, script, model, flags):
    flags = [*flags, f"--model_name_or_path={root / model}"] if model else flags
    output, _ = run(EXAMPLES / script, f"--output_dir={tmp_path}", "--max_steps=3", "--learning_rate=3e-2", *flags)
    before, after = losses(output)
    assert np.isfinite(after) and after != before


@pytest.mark.parametrize(
    ("flag", "message"), [("--train_file=missing.csv", "Cannot read missing.csv"), ("--sequence_length=4", "Raise it")]
)
@pytest.mark.parametrize("name", ["full", "dpo"])
def test_bad_data_ends_with_a_message(root, tmp_path, name, flag, message):
    with pytest.raises(SystemExit, match=message):
        run_job(root, name, tmp_path, flag)
