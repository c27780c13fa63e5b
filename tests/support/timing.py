"""The reference job on the timed emulated device: each parameter costs what it would in a large model."""

import statistics
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import numpy as np
import paddle
from paddlenlp.peft import LoRAConfig, LoRAModel

from tests import emulated_device as emu
from tests.support import DEEP, Calls, llama, make_trainer, parameter_count
from trainer_plugins.kernels import threads

PRODUCT_SPEED = 1 / 0.126e-9  # elements of weights a second: 130 TFLOP/s with 8,192 tokens
LINK_SPEED = COLLECTIVE_SPEED = 25e9
HOST_SPEED = 60e9
ACTIVATION_BYTES = 0.33  # a parameter
WARM_UP_STEPS = 2


def adam_bytes(params, lengths, at, table, grad, weight, master, largest):
    own = weight.itemsize + (weight.itemsize if master is None else 2 * master.itemsize)
    return grad.itemsize + own + 2 * table.itemsize * (2 if largest is None else 3)


def compact_adam_bytes(params, lengths, at, table, seeds, tokens):
    grad, weight, master, upper, moment, largest = (0 if token is None else token.itemsize for token in tokens[:6])
    return grad + 2 * (weight + master + 2 * moment + largest) + upper


# What each host kernel reads and writes for an element, from its arguments.
ELEMENT_BYTES = {
    "_adam": adam_bytes,
    "_compact_adam": compact_adam_bytes,
    "_add": lambda _, into, __, values, ___, first: values.itemsize + into.itemsize * (1 if first else 2),
    "_squares": lambda _, __, token, ___: token.itemsize,
}


@contextmanager
def slow_host(speed):
    """Host kernels share `speed` bytes a second, whichever threads run them."""
    run, lock, free_at = threads.run, threading.Lock(), 0.0

    def slowed(function, rows, elements, *args):
        nonlocal free_at
        with lock:
            due = free_at = (
                max(free_at, time.perf_counter()) + elements * ELEMENT_BYTES[function.__name__](*args) / speed
            )
        run(function, rows, elements, *args)
        time.sleep(max(0.0, due - time.perf_counter()))

    with mock.patch.object(threads, "run", slowed):
        yield


@contextmanager
def reference_speeds(stretch):
    speeds = {"products": PRODUCT_SPEED, "link_speed": LINK_SPEED, "collectives": COLLECTIVE_SPEED}
    with emu.timed(**{name: speed / stretch for name, speed in speeds.items()}), slow_host(HOST_SPEED / stretch):
        yield


class _Saves(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, hidden, size):
        context.save_for_backward(paddle.empty([size], "uint8"))
        return hidden.clone()

    @staticmethod
    def backward(context, gradient):
        context.saved_tensor()
        return gradient


def charge_activations(model):
    """Four tokens leave next to none, so each layer saves as many bytes as a real batch would."""
    run_layer, size = (
        model.llama.recompute_training_full,
        int(ACTIVATION_BYTES * parameter_count(model.llama.layers[0])),
    )
    model.llama.recompute_training_full = lambda layer, hidden, *args, **kwargs: run_layer(
        layer, _Saves.apply(hidden, size), *args, **kwargs
    )


def reference_model(lora=False, activations=False, building=nullcontext):
    paddle.set_default_dtype("bfloat16")
    with building():
        model = llama(DEEP)
    if activations:
        charge_activations(model)
    if lora:
        model = LoRAModel(model, LoRAConfig(target_modules=[".*q_proj.*", ".*v_proj.*"], r=2, dtype="bfloat16"))
        model.mark_only_lora_as_trainable()
    paddle.set_default_dtype("float32")
    return model


def time_steps(flags, micro_batches, stretch, steps=1, lora=False, building=nullcontext):
    """For each of `steps` in steady state, its seconds without the stretch, and the matrix products' share of them."""
    ends, products = [], []

    def begin(state, **_):
        if state.global_step == WARM_UP_STEPS - 1:
            timed.enter_context(reference_speeds(stretch))

    def end(state, **_):
        if state.global_step >= WARM_UP_STEPS - 1:
            ends.append(emu.idle_at())
            products.append(emu.counters()["product_nanoseconds"] / 1e9)
        if len(ends) > steps:
            timed.close()
        if state.global_step == 0 and flags.get("offload_auto"):  # which probes the speeds when this step ends
            probing.enter_context(reference_speeds(stretch))

    job = {"bf16": True, "fp16_opt_level": "O2", "recompute": True, "optimizer_bucket_mb": 0.25, **flags}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as timed, ExitStack() as probing:
        make_trainer(
            folder,
            lambda: reference_model(lora, flags.get("offload_activations", False), building),
            [Calls(on_step_begin=lambda **_: probing.close(), on_optimizer_begin=begin, on_optimizer_end=end)],
            gradient_accumulation_steps=micro_batches,
            max_steps=WARM_UP_STEPS + steps,
            **job,
        ).train()
    lengths = np.diff(ends)
    return {"shares": list(np.diff(products) / lengths), "seconds": list(lengths / stretch)}


def hook_seconds(flags):
    """What the flags add to launching a decoder layer's forward and its backward pass, on a device that never waits."""

    def passes(flags):
        def forward_ends(*_):
            times.append(time.perf_counter())

        times = []
        narrow = DEEP | {"hidden_size": 16, "intermediate_size": 44, "vocab_size": 64}
        probe = Calls(on_step_begin=lambda **_: forward_ends(), on_optimizer_begin=lambda **_: forward_ends())
        with tempfile.TemporaryDirectory() as folder:
            job = {"max_steps": 12, "optimizer_bucket_mb": 44 * 16 * 4 / 2**20, **flags}
            trainer = make_trainer(folder, lambda: llama(narrow), [probe], **job)
            trainer.model.register_forward_post_hook(forward_ends)
            trainer.train()
        steps = range(6, len(times), 3)
        return [statistics.median(times[n + part + 1] - times[n + part] for n in steps) for part in (0, 1)]

    plain = {"auto_dp": True, "optimizer_bucket_mb": 32} if flags.get("auto_dp") else {}
    return [
        (ours - stock) / DEEP["num_hidden_layers"] for ours, stock in zip(passes(flags), passes(plain), strict=True)
    ]
