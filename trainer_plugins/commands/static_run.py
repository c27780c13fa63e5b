"""A tiny static program, trained with and without rewrites."""

import time
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np
import paddle
from paddle import nn

from trainer_plugins.commands.machine import Gauge
from trainer_plugins.commands.runs import Run, Unavailable
from trainer_plugins.compat import versions
from trainer_plugins.compat.paddle import collectives, devices

_WIDTH, _LAYERS, _STEPS, _ROWS = 128, 8, 5, 4
_HAVE_STATIC_COLLECTIVES = ("cpu", "gpu", "xpu")


def require_collectives() -> None:
    """This cannot be found out by trying: a plugin that lacks them takes the process down."""
    if devices.kind() not in _HAVE_STATIC_COLLECTIVES:
        raise Unavailable("a collective in a static program can crash a custom device's plugin")


def train(dtype: str, rewrites: Sequence[str], split_batch: bool = False) -> Run:
    """With `split_batch` each rank gets its own rows, and the losses are averaged over the ranks."""
    try:
        versions.require_paddle_3("trainer_plugins.static")
    except RuntimeError as error:
        raise Unavailable(f"needs Paddle 3, and this is {paddle.__version__}") from error
    ranks, gauge, starts, losses = collectives.world(), Gauge(), [], []
    batches = np.random.default_rng(0).normal(size=(_STEPS, ranks.count * _ROWS, _WIDTH)).astype("float32")
    device = paddle.get_device()
    paddle.enable_static()
    try:
        paddle.set_device(device)  # static mode begins on the device that Paddle chose when it was imported
        main, startup, loss = _programs(dtype)
        for name in rewrites:
            report = getattr(import_module("trainer_plugins.static"), name)(main, startup)
            if not report.moved:
                raise RuntimeError(f"{name} changed nothing. {report}")
        executor, scope = paddle.static.Executor(), paddle.static.Scope()
        executor.run(startup, scope=scope)
        for batch in batches[:, ranks.rank :: ranks.count] if split_batch else batches:
            starts.append(time.perf_counter())
            losses.append(executor.run(main, {"x": np.ascontiguousarray(batch)}, [loss], scope=scope)[0].item())
            gauge.read()
    finally:
        paddle.disable_static()
    curve = ranks.total(np.array(losses)) / ranks.count if split_batch else np.array(losses)
    return Run({f"the loss of step {step + 1}": curve[step : step + 1] for step in range(_STEPS)}, gauge.most, starts)


def _programs(dtype: str) -> tuple[Any, Any, Any]:
    """Weights are rounded to `dtype` and multiplied in fp32, since the CPU has no half-precision matmul."""
    main, startup, random = paddle.static.Program(), paddle.static.Program(), np.random.default_rng(1)
    with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
        hidden, weights = paddle.static.data("x", [-1, _WIDTH]), []
        for number in range(_LAYERS):
            first = nn.initializer.Assign(random.normal(0, 0.5 / _WIDTH**0.5, (_WIDTH, _WIDTH)).astype("float32"))
            weight = paddle.create_parameter([_WIDTH, _WIDTH], "float32", f"w{number}", default_initializer=first)
            weights.append(weight)
            rounded = weight if dtype == "float32" else weight.astype(dtype).astype("float32")
            hidden = hidden + paddle.tanh(hidden @ rounded)
        loss = (hidden - 1).square().mean()
        clip = nn.ClipGradByGlobalNorm(0.5)
        paddle.optimizer.AdamW(0.01, epsilon=1e-3, parameters=weights, grad_clip=clip).minimize(loss)
    return main, startup, loss
