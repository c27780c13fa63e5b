"""A network whose blocks are frozen, as `from_pretrained` loads it from a safetensors file."""

from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from paddle.nn import Layer
from safetensors.numpy import save_file

from trainer_plugins.commands.machine import trainer_name
from trainer_plugins.compat import names
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation import dtypes
from trainer_plugins.kernels import rounding_loop
from trainer_plugins.planning.rounding import BLOCK, LEVEL_UNIT, LEVELS

PREFIX = "network."  # of the keys of the loaded model
# paddleformers' default format needs rules of conversion that only its own models have.
_OPTIONS = {"paddleformers": {"load_checkpoint_format": "unified_checkpoint", "convert_from_hf": False}}


def is_frozen(key: str, ndim: int) -> bool:
    return "blocks." in key and ndim > 1


def rounded(values: np.ndarray, bits: int) -> np.ndarray:
    """What the passes should see of a matrix of whole blocks. The host expands it, where a run uses the device."""
    levels = np.array(LEVELS, np.float32) / LEVEL_UNIT
    scales, codes = np.empty(values.size // BLOCK, values.dtype), np.empty(values.size * bits // 8, np.uint8)
    rounding_loop.round_blocks(values.reshape(-1), scales, codes, levels if bits == 4 else None)
    found = levels[np.stack([codes & 15, codes >> 4], axis=1)] if bits == 4 else codes.view(np.int8)
    return (found.reshape(-1, BLOCK) * scales.astype(np.float32)[:, None]).astype(values.dtype).reshape(values.shape)


def load(build: Callable[[], Layer], weights: Mapping[str, np.ndarray], folder: Path, dtype: str) -> Any:
    """Writes the weights to `folder`, which has to outlast the model. Its attribute `network` is what `build` makes."""
    models = import_module(trainer_name() + names.MODELS_MODULE)

    class Pretrained(models.PretrainedModel):  # type: ignore[name-defined]
        config_class, base_model_prefix = models.PretrainedConfig, "base"

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.network = build()

        def forward(self, features: Tensor, labels: Tensor) -> Any:
            return self.network(features, labels)

    folder.mkdir()
    stored = {key: values.view(dtypes.stored(dtype)) for key, values in weights.items()}
    save_file(stored, folder / "model.safetensors", {"format": "np"})
    options = _OPTIONS.get(trainer_name(), {})
    model = Pretrained.from_pretrained(str(folder), config=models.PretrainedConfig(), dtype=dtype, **options)
    for key, param in model.named_parameters():
        param.stop_gradient = is_frozen(key, param.ndim)
    return model
