"""Frozen bases: saved in files, wrapped in LoRA, and rounded by a plain implementation of the format."""

import json
from pathlib import Path

import numpy as np
import paddle
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.transformers import LlamaForCausalLM

from tests.support import array, default_dtype, llama
from trainer_plugins import on_host
from trainer_plugins.checkpoint import safetensors_files
from trainer_plugins.foundation import dtypes
from trainer_plugins.planning.rounding import BLOCK, LEVEL_UNIT, LEVELS

BASE = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 88, "num_hidden_layers": 3}


def saved(folder, size=BASE, dtype="float32", shard="1GB", **config):
    with default_dtype(dtype):
        llama(size, **config).save_pretrained(str(folder), safe_serialization=True, max_shard_size=shard)
    return Path(folder)


def saved_for_torch(folder, dtype="float32", **config):
    """With Hugging Face's names, and its linear weights transposed."""
    with default_dtype(dtype):
        model = llama(BASE, **config)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(str(folder))
    turned = {
        key.replace("llama.", "model."): value.T.contiguous() if value.ndim == 2 and "embed" not in key else value
        for key, value in model.state_dict().items()
    }
    safetensors_files.write(Path(folder) / "model.safetensors", turned, bfloat16="BF16", label="pt")
    assert json.loads((Path(folder) / "config.json").read_text())
    return Path(folder)


def loaded(folder, *, hosted=True, kind=LlamaForCausalLM, **options):
    paddle.seed(11)
    if not hosted:
        return kind.from_pretrained(str(folder), **options)
    with on_host():
        return kind.from_pretrained(str(folder), **options)


def with_adapters(model, targets=(".*q_proj.*", ".*down_proj.*"), rank=2):
    dtype = str(model.parameters()[0].dtype).removeprefix("paddle.")
    paddle.seed(5)
    with default_dtype(dtype):
        wrapped = LoRAModel(model, LoRAConfig(target_modules=list(targets), r=rank, dtype=dtype))
    wrapped.mark_only_lora_as_trainable()
    return wrapped


def rounded(values, dtype, bits):
    """What float32 `values` of a weight expand to."""
    blocks = np.concatenate([values.ravel(), np.zeros(-values.size % BLOCK, np.float32)]).reshape(-1, BLOCK)
    lowest, highest = blocks.min(1, keepdims=True), blocks.max(1, keepdims=True)
    extremes = np.where(highest > -lowest, highest, lowest)
    scales = dtypes.rounded(extremes / (-128 if bits == 8 else 1), dtype).astype(np.float32)
    with np.errstate(divide="ignore", invalid="ignore"):
        if bits == 8:
            levels = np.clip(np.rint(blocks.astype(np.float64) * (1 / scales)), -128, 127)
        else:
            fractions = np.rint(blocks.astype(np.float64) * (8192 / scales)) / 8192
            choices = np.array(LEVELS) / LEVEL_UNIT
            levels = choices[np.abs(np.nan_to_num(fractions)[..., None] - choices).argmin(-1)]
    expanded = dtypes.rounded(np.nan_to_num(levels).astype(np.float32) * scales, dtype)
    return expanded.ravel()[: values.size].reshape(values.shape).astype(np.float32)


def round_in_place(model, bits):
    """Gives a plain Llama the weights that its passes see under `--offload_frozen_bits`."""
    for name, param in model.named_parameters():
        if ".layers." in name and name.endswith("proj.weight") and param.stop_gradient:
            dtype = str(param.dtype).removeprefix("paddle.")
            param.set_value(paddle.to_tensor(rounded(array(param).astype(np.float32), dtype, bits)).astype(dtype))
    return model
