"""A frozen Llama that is read from its safetensors files, on the emulated device."""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from benchmarks.shapes import Shape
from tests import emulated_device as emu
from trainer_plugins.foundation import dtypes

WIDTH, INNER, KEYS, WORDS = 2048, 5632, 256, 8192  # TinyLlama's layers, of 84 MiB each
_LAYER = {"self_attn.q_proj": (WIDTH, WIDTH), "self_attn.o_proj": (WIDTH, WIDTH)}
_LAYER |= {"self_attn.k_proj": (WIDTH, KEYS), "self_attn.v_proj": (WIDTH, KEYS)}
_LAYER |= {"mlp.gate_proj": (WIDTH, INNER), "mlp.up_proj": (WIDTH, INNER), "mlp.down_proj": (INNER, WIDTH)}
_LAYER |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}


def write(folder: Path, layers: int) -> int:
    """Random bf16 weights, a file for each layer. Returns their bytes."""
    random = np.random.default_rng(0)
    noise = random.normal(0, 0.02, 2 * WORDS * WIDTH).astype(dtypes.numeric("bfloat16")).view(np.uint16)
    shards = [{f"llama.layers.{number}.{name}": shape for name, shape in _LAYER.items()} for number in range(layers)]
    shards.append({"llama.embed_tokens": (WORDS, WIDTH), "lm_head": (WIDTH, WORDS), "llama.norm": (WIDTH,)})
    places = {}
    for number, shapes in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        arrays = {
            f"{key}.weight": noise[random.integers(WORDS * WIDTH) :][: np.prod(shape)].reshape(shape)
            for key, shape in shapes.items()
        }
        save_file(arrays, folder / name, {"format": "np"})
        places |= dict.fromkeys(arrays, name)
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    config = {"model_type": "llama", "vocab_size": WORDS, "hidden_size": WIDTH, "intermediate_size": INNER}
    config |= {"num_hidden_layers": layers, "num_attention_heads": 32, "num_key_value_heads": 4, "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 64}))
    index = {"metadata": {"total_size": size}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    os.sync()
    drop_from_the_cache(folder)
    return size


def drop_from_the_cache(folder: Path) -> None:
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _adapted(folder: str) -> Any:
    from tests.support.bases import loaded, with_adapters

    return with_adapters(loaded(folder, dtype="bfloat16"), [".*q_proj.*"])


def _use_the_device() -> None:
    if "paddle" not in sys.modules:
        os.environ.update(emu.environment())
    import paddle

    paddle.set_device("npu")


def train(folder: str, group: str) -> dict[str, float]:
    """Two steps of LoRA, within the limit of a control group."""
    Path(group, "cgroup.procs").write_text(str(os.getpid()))
    _use_the_device()
    from tests.support import make_trainer
    from tests.support.ram import peak_ram

    def run() -> None:
        job = {"bf16": True, "fp16_opt_level": "O2", "max_steps": 2, "optimizer_bucket_mb": 32}
        flags = {"offload_parameters": True, "offload_dir": folder}
        with tempfile.TemporaryDirectory() as output:
            results.append(make_trainer(output, lambda: _adapted(folder), **job, **flags).train())

    results: list[Any] = []
    ram = peak_ram(run)
    return {"steps": results[0].global_step, "loss": results[0].training_loss, "ram": ram, "device": emu.peak_bytes()}


class Streamed:
    """A forward pass whose layers compute nothing, so that it only reads and uploads. The system caches none of it."""

    def __init__(self, _: list[Shape], folder: str) -> None:
        _use_the_device()
        import paddle

        import trainer_plugins
        from trainer_plugins.groups import housing

        housing.CACHED_SHARE = 0
        self.folder, self.model, self.ids = Path(folder), _adapted(folder), paddle.to_tensor([[1]])
        trained = [param for param in self.model.parameters() if not param.stop_gradient]
        trainer_plugins.offload(self.model, paddle.optimizer.SGD(parameters=trained), parameters=True, directory=folder)
        type(self.model.model.llama.layers[0]).forward = lambda _, hidden, *args, **kwargs: hidden
        type(self.model.model.lm_head).forward = lambda _, hidden, *args, **kwargs: hidden
        paddle.set_grad_enabled(False)

    def refill(self) -> None:
        drop_from_the_cache(self.folder)

    def step(self) -> None:
        self.model(self.ids)


class Sequential:
    """Reads the same files in order into one buffer, 8 MiB at a time."""

    def __init__(self, _: list[Shape], folder: str) -> None:
        self.folder, self.buffer = Path(folder), bytearray(8 << 20)

    def refill(self) -> None:
        drop_from_the_cache(self.folder)

    def step(self) -> None:
        for path in sorted(self.folder.glob("*.safetensors")):
            with path.open("rb", buffering=0) as file:
                while file.readinto(self.buffer):
                    pass
