"""The reference job on the timed emulated device: each parameter costs what it would in a large model."""

import statistics
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from unittest import mock

import numpy as np
import paddle
from paddlenlp.peft import LoRAConfig, LoRAModel

from tests import emulated_device as emu
from tests.support import DEEP, Calls, llama, make_trainer, parameter_count
from trainer_plugins.compat.paddle.collectives import Ranks, Task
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


NARROW = DEEP | {"hidden_size": 16, "intermediate_size": 44, "vocab_size": 64}


def layer_seconds(flags, rounds):
    """A decoder layer's forward and backward pass under stock and with the flags, on a device that never waits.

    The layer is narrow, so that its time is that of launching it. Time inside the emulated collectives is left out.
    """

    def timed(method):
        def call(*args):
            start = time.perf_counter()
            try:
                return method(*args)
            finally:
                in_collectives[0] += time.perf_counter() - start

        return call

    def passes(flags):
        def note(*_, **__):
            times.append(time.perf_counter() - in_collectives[0])

        times = []
        with tempfile.TemporaryDirectory() as folder:
            job = {"max_steps": 12, "optimizer_bucket_mb": 32, **flags}
            trainer = make_trainer(
                folder, partial(llama, NARROW), [Calls(on_step_begin=note, on_optimizer_begin=note)], **job
            )
            trainer.train()
        return statistics.median(times[n + 1] - times[n] for n in range(4, len(times), 2)) / NARROW["num_hidden_layers"]

    in_collectives = [0.0]
    methods = [(Ranks, "start_all_gather"), (Ranks, "start_reduce_scatter"), (Ranks, "start_all_reduce")]
    with ExitStack() as stack:
        for owner, name in (*methods, (Task, "precede_compute")):
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        return [(passes({}), passes(flags)) for _ in range(rounds)]
