"""`plan`'s figures beside those of the real trainer on the emulated device, with the flags that it prints."""

import json
import tracemalloc
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddlenlp import transformers
from paddlenlp.trainer import PdArgumentParser

from tests import emulated_device as emu
from tests.parallel.jobs import Job
from tests.support import SMALL, TINY, Calls, llama, make_trainer, parameter_count
from trainer_plugins import TrainingArguments
from trainer_plugins.__main__ import main
from trainer_plugins.commands import shapes

HEADS = {"num_attention_heads": 4, "max_position_embeddings": 256}
PLAIN = SMALL | HEADS | {"num_hidden_layers": 4}
TIED = PLAIN | {"vocab_size": 2048, "num_hidden_layers": 2, "num_key_value_heads": 2, "tie_word_embeddings": True}
ENCODER = PLAIN | {"model_type": "bert", "vocab_size": 4096, "type_vocab_size": 2, "num_labels": 64}
BUCKET = ("--bucket-mb", "0.25")


def plan(folder, config, *argv):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **config}))
    with redirect_stdout(StringIO()) as out:
        code = main(["plan", str(folder), "--json", "--device-memory", "1GB", *argv])
    report = json.loads(out.getvalue())
    assert code == (0 if report["fastest"] else 1)
    return report


class Classifier(transformers.BertForSequenceClassification):
    def forward(self, input_ids, labels):
        return super().forward(input_ids, labels=labels[:, 0])


def model_of(config):
    return Classifier(transformers.BertConfig(**config)) if "model_type" in config else llama(config)


def planned_and_measured(config, name, argv, folder):
    own = folder.with_name(f"{folder.name}-{paddle.distributed.get_rank()}")
    modes = plan(own, config, *argv, "--offload-dir", str(own / "state"))["modes"]
    (row,) = (row for row in modes if row["name"] == name)
    parsed = PdArgumentParser(TrainingArguments).parse_args(["--output_dir", "unused", *row["flags"]])
    flags = {"optimizer_bucket_mb": 32} | {f[2:]: getattr(parsed, f[2:]) for f in row["flags"] if f.startswith("--")}
    found = {}

    def look(**_):
        traces = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
        found["host_bytes"] = sum(trace.size for trace in traces.traces)
        files = [file for file in Path("/proc/self/fd").iterdir() if str(own / "state") in str(file.resolve())]
        found["disk_bytes"] = sum({file.stat().st_ino: file.stat().st_size for file in files}.values())
        tracemalloc.stop()

    emu.reset_peak()
    before = emu.live_bytes()
    # NumPy allocates every host buffer, all of them by the end of the first step.
    probe = Calls(on_step_end=lambda **_: tracemalloc.is_tracing() and look())
    trainer = make_trainer(own, lambda: model_of(config), [probe], max_steps=2, **flags)
    emu.reset_peak()
    tracemalloc.start()
    try:
        trainer.train()
    finally:
        tracemalloc.stop()
    return row, found | {"device_bytes": emu.peak_bytes() - before}


def assert_within_five_percent(row, found, ranks=1):
    print(row, found)
    assert row["device_bytes"] == pytest.approx(found["device_bytes"], rel=0.05)
    assert row["disk_bytes"] == pytest.approx(ranks * found["disk_bytes"], rel=0.05)
    if row["host_bytes"]:
        assert row["host_bytes"] == pytest.approx(ranks * found["host_bytes"], rel=0.05)


@pytest.mark.parametrize(
    ("config", "name", "argv"),
    [
        (PLAIN, "stock", ()),
        (PLAIN, "offload 0.5", BUCKET),
        (PLAIN, "offload + gradients", (*BUCKET, "--accumulation", "2")),
        (PLAIN, "offload + gradients + directory", BUCKET),
        (TIED, "flatten", ()),
        (TIED, "offload", ("--dtype", "fp32")),
        (TIED, "offload + gradients", BUCKET),
        (ENCODER, "stock", ()),
        (ENCODER, "offload", BUCKET),
        (ENCODER, "offload + gradients", BUCKET),
        (ENCODER, "offload + gradients", (*BUCKET, "--accumulation", "2")),
        (ENCODER | {"vocab_size": 64}, "offload + gradients", BUCKET),
    ],
)
def test_one_rank(npu, tmp_path, config, name, argv):
    assert_within_five_percent(*planned_and_measured(config, name, argv, tmp_path / "run"))


RANKED = ["level 0", "level 1", "level 2", "level 3", "level 3 + offload + gradients"]


def scenarios(ranks, device):
    return {name: partial(planned_and_measured, PLAIN, name, (*BUCKET, "--ranks", str(ranks))) for name in RANKED}


def test_two_ranks(tmp_path):
    job = Job("tests.commands.test_plan", 2, "npu", tmp_path, timeout=180)
    for name in RANKED:
        for row, found in job[name]:
            assert_within_five_percent(row, found, ranks=2)


GROUPED = TINY | HEADS | {"num_key_value_heads": 2}
BERT = TINY | HEADS | {"type_vocab_size": 2, "num_labels": 3}


@pytest.mark.parametrize(
    ("family", "task", "config"),
    [
        ("Llama", "CausalLM", GROUPED),
        ("Llama", "CausalLM", GROUPED | {"tie_word_embeddings": True}),
        ("Mistral", "CausalLM", GROUPED),
        ("Qwen2", "CausalLM", GROUPED),
        ("Qwen2", "CausalLM", GROUPED | {"tie_word_embeddings": True}),
        ("Bert", "SequenceClassification", BERT),
        ("Roberta", "SequenceClassification", BERT),
        ("Ernie", "SequenceClassification", BERT | {"use_task_id": True, "task_type_vocab_size": 3}),
        ("DistilBert", "SequenceClassification", TINY | HEADS),
    ],
)
def test_shapes_are_those_of_the_real_model(family, task, config):
    model = getattr(transformers, f"{family}For{task}")(getattr(transformers, f"{family}Config")(**config))
    shape = shapes.of({"model_type": family.lower(), **config})
    assert shape.parameters == parameter_count(model)
    assert sorted(shape.sizes) == sorted(int(np.prod(param.shape)) for param in model.parameters())


def test_the_choice_follows_the_limits(tmp_path):
    def choice(*argv):
        return (plan(tmp_path, PLAIN, *BUCKET, *argv)["fastest"] or {}).get("name")

    assert choice() == "flatten"
    assert choice("--device-memory", "20MB") == choice("--reserve", "980MB") == "offload"
    assert choice("--device-memory", "10MB") == "offload + gradients"
    assert choice("--device-memory", "20MB", "--host-memory", "10MB") == "offload + directory"
    assert choice("--device-memory", "40MB", "--ranks", "2") == "level 1"
    assert choice("--device-memory", "5MB") is None


def test_the_text_has_the_flags_and_what_is_left_out(tmp_path, capsys):
    file = tmp_path / "saved on Windows.json"
    file.write_text(json.dumps({"model_type": "mistral", **PLAIN}), encoding="utf-8-sig")
    assert main(["plan", str(file), "--device-memory", "20 mib"]) == 0
    text = capsys.readouterr().out
    assert "\n  --bf16 --fp16_opt_level O2 --offload_optimizer\n" in text
    assert "- activations" in text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "Cannot read"),
        ("{", "is not JSON"),
        ("[]", "no JSON object"),
        ('{"model_type": "mixtral"}', "model_type is 'mixtral'"),
        ('{"model_type": "llama"}', "hidden_size is missing"),
        ('{"model_type": "bert", "hidden_size": -1}', "hidden_size is -1"),
        ('{"model_type": "llama", "quantization_config": {"quant_method": "gptq"}}', "quantized"),
    ],
)
def test_a_bad_configuration(tmp_path, capsys, text, cause):
    if text:
        (tmp_path / "config.json").write_text(text)
    assert main(["plan", str(tmp_path), "--device-memory", "1GB"]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("argv", [("--device-memory", "24"), ("--ranks", "0"), ("--bucket-mb", "nan")])
def test_a_bad_option(capsys, argv):
    with pytest.raises(SystemExit):
        main(["plan", ".", "--device-memory", "1GB", *argv])
    assert f"{argv[1]!r} is not a" in capsys.readouterr().err
