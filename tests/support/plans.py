"""`plan`'s report, and a run on the emulated device with the flags that it prints."""

import json
import tracemalloc
from contextlib import nullcontext, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path

import numpy as np
import paddle
from paddlenlp import transformers
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer import PdArgumentParser

from tests import emulated_device as emu
from tests.support import Calls, Tokens, default_dtype, llama, make_trainer
from trainer_plugins import TrainingArguments, on_host
from trainer_plugins.__main__ import main


def plan(folder, config, *argv):
    """With no `config`, the folder has its own."""
    if config:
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
    if config.get("model_type") == "qwen2":
        return transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**config))
    return Classifier(transformers.BertConfig(**config)) if "model_type" in config else llama(config)


def built(base, flags, lora_rank):
    """As a script loads it under `run`."""
    dtype = "bfloat16" if flags.get("bf16") else "float32"
    with default_dtype(dtype), on_host() if flags.get("offload_parameters") else nullcontext():
        model = base()
        if lora_rank:
            settings = LoRAConfig(target_modules=[".*_proj"], r=lora_rank, dtype=dtype)
            model = LoRAModel(model, settings)
            model.mark_only_lora_as_trainable()
    return model


def planned_and_measured(config, name, argv, folder, base=None):
    """`base` makes the model, if `config` does not."""
    own = folder.with_name(f"{folder.name}-{paddle.distributed.get_rank()}") if config else folder
    report = plan(own, config, *argv, "--offload-dir", str(own / "state"))
    (row,) = (row for row in report["modes"] if row["name"] == name)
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
    # NumPy allocates every host buffer, all of them by the end of the first step, but for those that read files ahead.
    last = 2 if base else 1
    probe = Calls(on_step_end=lambda state, **_: tracemalloc.is_tracing() and state.global_step == last and look())
    model = partial(built, base or partial(model_of, config), flags, report["lora_rank"])
    trainer = make_trainer(own, model, [probe], max_steps=2, per_device_train_batch_size=report["batch_size"], **flags)
    trainer.train_dataset = Tokens(length=report["sequence_length"] or 4)
    emu.reset_peak()
    if not report["sequence_length"]:
        tracemalloc.start()
    try:
        trainer.train()
    finally:
        tracemalloc.stop()
    return row, found | {"device_bytes": emu.peak_bytes() - before}


def sized(hidden, inner, layers, heads, keys, **more):
    names = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
    return dict(zip(names, (hidden, inner, layers, heads, keys), strict=True)) | {"vocab_size": 151936, **more}


QWEN_7B = sized(3584, 18944, 28, 28, 4, model_type="qwen2", vocab_size=152064, max_position_embeddings=131072)
QWEN3_32B = sized(5120, 25600, 64, 64, 8, model_type="qwen3", head_dim=128)
LLAMA_70B = sized(8192, 28672, 80, 64, 8, vocab_size=128256, max_position_embeddings=8192)
