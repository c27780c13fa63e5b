"""A tiny model of plain layers, trained through the real trainer."""

import tempfile
import time
from collections.abc import Mapping
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import nn

import trainer_plugins
from trainer_plugins.commands import frozen_base
from trainer_plugins.commands.cases import Job
from trainer_plugins.commands.machine import Gauge, trainer_name
from trainer_plugins.commands.runs import Run, Unavailable
from trainer_plugins.commands.speeds import Ballast
from trainer_plugins.compat.paddle import collectives, devices, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.compat.trainers import packages, trainers
from trainer_plugins.foundation import dtypes

_WIDTH, _BLOCKS, _STEPS, _BATCH, _ACCUMULATION = 128, 6, 5, 4, 2
_FROZEN_STEPS = 3  # each such feature needs a stock run of its own
_BUCKET_MB = 0.125  # smaller than the largest weight and larger than the rest, so buckets both split and join
_SETTINGS = {
    "per_device_train_batch_size": _BATCH,
    "learning_rate": 1e-3,
    "weight_decay": 0.1,
    "max_grad_norm": 0.5,  # less than the gradient's norm
    "adam_epsilon": 1e-4,  # with a smaller one, rounding decides the step of a weight whose gradient is almost zero
    "amp_master_grad": False,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
_PRECISIONS: dict[str, dict[str, Any]] = {
    "float32": {},
    "bfloat16": {"bf16": True, "fp16_opt_level": "O2"},
    "float16": {"fp16": True, "fp16_opt_level": "O1", "scale_loss": 256.0},
}


_ballast = cache(Ballast)


class Network(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        sizes = (_WIDTH, 3 * _WIDTH)
        self.blocks = nn.LayerList(
            nn.Sequential(nn.Linear(*sizes), nn.Tanh(), nn.Linear(*sizes[::-1])) for _ in range(_BLOCKS)
        )
        self.head = nn.Linear(_WIDTH, 3, bias_attr=False)  # an fp32 bias would hide the type of the product
        self.computed_in: str | None = None

    def forward(self, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        for block in self.blocks:
            _ballast().launch()
            features = features + block(features).astype(features.dtype)
            if not features.stop_gradient:
                features.register_hook(_ballast().launch)
        prediction = self.head(features)
        self.computed_in = tensors.dtype_name(prediction.dtype)
        return nn.functional.mse_loss(prediction.astype("float32"), labels), prediction


class Points(paddle.io.Dataset):
    def __init__(self) -> None:
        count = _STEPS * _BATCH * _ACCUMULATION * collectives.world_size()
        self.features = np.random.default_rng(0).normal(size=(count, _WIDTH)).astype("float32")

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return {"features": self.features[index], "labels": 1 + np.sin(self.features[index, :3])}


class Watch(trainers.TrainerCallback):
    """Never waits for the device, which could hide a wait that a feature lacks."""

    def __init__(self) -> None:
        self.gauge = Gauge()
        self.starts: list[float] = []

    def on_optimizer_begin(self, *args: Any, **kwargs: Any) -> None:
        self.starts.append(time.perf_counter())
        self.gauge.read()
        _ballast().launch()

    def on_optimizer_end(self, *args: Any, **kwargs: Any) -> None:
        self.gauge.read()


def train(job: Job, flags: Mapping[str, Any]) -> Run:
    """With no flags, the trainer and its arguments are the stock classes."""
    classes: Any = trainer_plugins if flags else packages.in_use()[0]
    _ballast()
    watch, dtype = Watch(), job.dtype
    with tempfile.TemporaryDirectory(prefix="trainer_plugins-check-") as folder, paddle.utils.unique_name.guard():
        own = {"optimizer_bucket_mb": _BUCKET_MB, **flags} if flags else {}
        if "offload_dir" in own:
            own["offload_dir"] = str(Path(folder, own["offload_dir"]))
        # paddleformers' stock trainer cannot accumulate on the CPU.
        accumulates = (devices.kind(), trainer_name()) != ("cpu", "paddleformers")
        own["gradient_accumulation_steps"] = _ACCUMULATION if accumulates else 1
        own["max_steps"] = _FROZEN_STEPS if job.is_frozen else _STEPS
        args = classes.TrainingArguments(folder, device=devices.kind(), **_SETTINGS, **_PRECISIONS[dtype], **own)
        if job.is_frozen:
            model, originals = _from_a_file(job, Path(folder, "base"), is_stock=not flags)
        else:
            model, originals = _seeded(Network()), {}
        trainer = classes.Trainer(model=model, args=args, train_dataset=Points(), callbacks=[watch])
        trainer.train()
        if (computed_in := getattr(model, "network", model).computed_in) != dtype:
            raise Unavailable(f"the trainer computes in {computed_in} on {devices.kind()}, not in {dtype}")
        state = dict(trainer.optimizer.state_dict())
        state.pop("LR_Scheduler", None)
        state |= {f"the master of {name}": value for name, value in state.pop("master_weights", {}).items()}
        values = {name: _array(value) for name, value in (dict(model.state_dict()) | state).items()}
    return Run(values | originals, watch.gauge.most, watch.starts)


def _from_a_file(job: Job, folder: Path, *, is_stock: bool) -> tuple[Any, dict[str, np.ndarray]]:
    """The stock run gets a base that is already rounded. It also gets the originals, which a feature has to keep."""
    plain = _seeded(Network()).state_dict()
    weights = {frozen_base.PREFIX + key: _array(one).astype(dtypes.numeric(job.dtype)) for key, one in plain.items()}
    del plain
    originals = {}
    if is_stock and job.frozen_bits:
        originals = {key: values for key, values in weights.items() if frozen_base.is_frozen(key, values.ndim)}
        weights |= {key: frozen_base.rounded(values, job.frozen_bits) for key, values in originals.items()}
    with nullcontext() if is_stock else trainer_plugins.on_host():
        return frozen_base.load(Network, weights, folder, job.dtype), originals


def _seeded(model: Network) -> Network:
    random = np.random.default_rng(1)
    for weight in (param for param in model.parameters() if param.ndim == 2):
        weight.set_value(random.normal(0, 0.5 / weight.shape[0] ** 0.5, weight.shape).astype("float32"))
    return model


def _array(tensor: Tensor) -> np.ndarray:
    return np.array(tensor.detach().cpu()).view(dtypes.numeric(tensors.dtype_name(tensor.dtype)))
