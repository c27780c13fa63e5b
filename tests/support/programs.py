"""Static programs for the tests, and runs of them."""

import numpy as np
import paddle
from paddle import nn

from tests import emulated_device as emu


def adamw(params):
    return paddle.optimizer.AdamW(0.01, parameters=params, grad_clip=nn.ClipGradByGlobalNorm(0.5))


class Model:
    """Layers that cast their weights to `half` by hand, twice each as under recompute, and a gain read in fp32.

    The products are fp32, since the CPU has no half-precision matmul.
    """

    def __init__(self, optimizer=adamw, half="float16", layers=3, width=16, seed=0):
        self.main, self.startup, self.width = paddle.static.Program(), paddle.static.Program(), width
        random = np.random.default_rng(seed)

        def parameter(name, *shape):
            first = nn.initializer.Assign(random.normal(size=shape).astype("float32") / width**0.5)
            return paddle.create_parameter(list(shape), "float32", name, default_initializer=first)

        with paddle.static.program_guard(self.main, self.startup), paddle.utils.unique_name.guard():
            self.weights, self.gain = (
                [parameter(f"w{n}", width, width) for n in range(layers)],
                parameter("w_gain", width),
            )
            hidden = paddle.static.data("x", [-1, width])
            for weight in self.weights:
                first, second = (weight.astype(half).astype("float32") if half else weight for _ in range(2))
                hidden = paddle.tanh(hidden @ first) + 0.1 * (hidden @ second)
            self.loss = (hidden * self.gain - 1).square().mean()
            if optimizer:
                optimizer([*self.weights, self.gain]).minimize(self.loss)
        self.count = layers * width * width + width

    def rewritten(self, *rewrites):
        self.reports = [rewrite(self.main, self.startup) for rewrite in rewrites]
        return self

    def text(self):
        return str(self.main), str(self.startup)


class Run:
    """A model in a scope of its own, after its startup program."""

    def __init__(self, model):
        self.model, self.scope, self.executor = model, paddle.static.Scope(), paddle.static.Executor()
        self.executor.run(model.startup, scope=self.scope)

    def losses(self, steps=range(4), rows=slice(None)):
        feeds = [np.random.default_rng(step).normal(size=(4, self.model.width)).astype("float32") for step in steps]
        return [
            self.executor.run(self.model.main, {"x": x[rows]}, [self.model.loss], scope=self.scope)[0].item()
            for x in feeds
        ]

    def save(self, path):
        with paddle.static.scope_guard(self.scope):
            paddle.static.save(self.model.main, str(path))

    def load(self, path):
        with paddle.static.scope_guard(self.scope):
            paddle.static.load(self.model.main, str(path), self.executor)
        return self


def device_bytes(model):
    """Bytes a parameter: resident between steps, and at the peak of the startup program and of a step."""
    emu.reset_peak()
    before = emu.live_bytes()
    run = Run(model)
    startup = emu.peak_bytes()
    run.losses(range(2))
    emu.reset_peak()
    run.losses(range(2))
    figures = {"resident": emu.live_bytes(), "startup": startup, "peak": emu.peak_bytes()}
    return {name: (value - before) / model.count for name, value in figures.items()}
