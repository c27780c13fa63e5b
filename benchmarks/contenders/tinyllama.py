"""A model of TinyLlama's shapes with random bf16 weights, streamed from the disk."""

import resource
import tempfile
from functools import partial

import paddle

from tests import emulated_device as emu
from tests.support import make_trainer, parameter_count
from tests.support.caps import built

SIZE = {"vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
SIZE |= {"num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 2048}


def train(directory: str) -> dict[str, float]:
    paddle.set_device("npu")
    job = {"bf16": True, "fp16_opt_level": "O2", "max_steps": 2, "optimizer_bucket_mb": 32}
    flags = {"offload_parameters": True, "offload_activations": True, "offload_dir": directory}
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(folder, partial(built, SIZE, "bfloat16", True), **job, **flags)
        result = trainer.train()
    return {
        "parameters": parameter_count(trainer.model),
        "steps": result.global_step,
        "loss": result.training_loss,
        "device_bytes": emu.peak_bytes(),
        "process_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }
