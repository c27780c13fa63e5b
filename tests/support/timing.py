"""The reference job on the timed emulated device: each parameter costs what it would in a large model.

A run gives up rounds of micro-batches if the user's code could notice them. So what runs in a forward pass here assigns
nothing and changes no container, and no callback listens between micro-batches.
"""

import logging
import math
import os
import statistics
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle
from paddlenlp.peft import LoRAConfig, LoRAModel

from tests import emulated_device as emu
from tests.support import DEEP, Calls, Tokens, default_dtype, llama, make_trainer, parameter_count
from trainer_plugins import on_host
from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.collectives import Ranks, Task
from trainer_plugins.kernels import threads
from trainer_plugins.memory import rounded
from trainer_plugins.planning.durations import Speeds
from trainer_plugins.training import auto_fit

TOKENS = 8192  # of a micro-batch, unless a job names another number
PRODUCT_SPEED = 1 / 0.126e-9  # elements of weights a second: 130 TFLOP/s with TOKENS
LINK_SPEED = COLLECTIVE_SPEED = 25e9
HOST_SPEED = 60e9
DISK_SPEED = 3e9
DEVICE_SPEED = 900e9  # bytes that an elementwise operator reads and writes
ACTIVATION_BYTES = 0.33  # a parameter, with TOKENS
WARM_UP_STEPS = 2
JOB = {"bf16": True, "fp16_opt_level": "O2", "recompute": True, "optimizer_bucket_mb": 0.25}

NARROW = DEEP | {"hidden_size": 16, "intermediate_size": 44, "vocab_size": 64}
NARROW_BUCKET_MB = 0.001  # a narrow layer's matrices are 13 such buckets, as an 8B model's are of the default
LAYERS = DEEP["num_hidden_layers"]
LAYER_PARAMETERS = DEEP["hidden_size"] * (4 * DEEP["hidden_size"] + 3 * DEEP["intermediate_size"])
LAYER_PARAMETERS_OF_8B = 218e6


def adam_bytes(params, lengths, at, table, grad, weight, master, largest):
    own = weight.itemsize + (weight.itemsize if master is None else 2 * master.itemsize)
    return grad.itemsize + own + 2 * table.itemsize * (2 if largest is None else 3)


def adam_weights_bytes(params, lengths, at, table, grad, weight, master, largest):
    return grad.itemsize + _state_bytes(table, master, largest) + weight.itemsize


def adam_state_bytes(params, lengths, at, table, grad, weight, master, largest):
    return grad.itemsize + 2 * _state_bytes(table, master, largest)


def _state_bytes(table, master, largest):
    return master.itemsize + table.itemsize * (2 if largest is None else 3)


def compact_adam_bytes(params, lengths, at, table, seeds, tokens):
    grad, weight, master, upper, moment, largest = (0 if token is None else token.itemsize for token in tokens[:6])
    return grad + 2 * (weight + master + 2 * moment + largest) + upper


# What each host kernel reads and writes for an element, from its arguments.
ELEMENT_BYTES = {
    "_adam": adam_bytes,
    "_adam_weights": adam_weights_bytes,
    "_adam_state": adam_state_bytes,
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
def slow_disk(speed):
    """Reads and writes share `speed` bytes a second."""
    lock, free_at = threading.Lock(), 0.0

    def slowed(call, descriptor, buffers, offset):
        nonlocal free_at
        start, size = time.perf_counter(), call(descriptor, buffers, offset)
        with lock:
            due = free_at = max(free_at, start) + size / speed
        time.sleep(max(0.0, due - time.perf_counter()))
        return size

    with mock.patch.multiple(os, preadv=partial(slowed, os.preadv), pwritev=partial(slowed, os.pwritev)):
        yield


class _ChargedOperators:
    """Stands in for Paddle's operators. Each takes the time to read its operands and write its result."""

    def __init__(self, speed):
        self._speed = speed

    def __getattr__(self, name):
        def operator(*args):
            result = getattr(paddle._C_ops, name)(*args)
            operands = [one for one in (*args, result) if isinstance(one, paddle.Tensor)]
            emu.keep_busy(sum(map(tensors.size, operands)) / self._speed)
            return result

        return operator


@contextmanager
def reference_speeds(stretch, tokens):
    speeds = {"products": PRODUCT_SPEED * TOKENS / tokens, "link_speed": LINK_SPEED, "collectives": COLLECTIVE_SPEED}
    with (
        emu.timed(**{name: speed / stretch for name, speed in speeds.items()}),
        slow_host(HOST_SPEED / stretch),
        mock.patch.object(rounded, "_C_ops", _ChargedOperators(DEVICE_SPEED / stretch)),
    ):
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


def _before_each_layer(model, change):
    """Each recomputed layer gets `change(layer, hidden)` in place of its input."""
    run_layer = model.llama.recompute_training_full
    model.llama.recompute_training_full = lambda layer, hidden, *args, **kwargs: run_layer(
        layer, change(layer, hidden), *args, **kwargs
    )


def charge_activations(model, tokens):
    """Four tokens leave next to none, so each layer saves as many bytes as a real batch would.

    That follows the layer's width, so that they are as many buckets as in a large model. Under 4 KiB they would stay.
    """
    size = max(4096, int(ACTIVATION_BYTES * parameter_count(model.llama.layers[0]) * tokens / TOKENS))
    _before_each_layer(model, lambda _, hidden: _Saves.apply(hidden, size))


def charge_python(model, pauses):
    """At each layer, the launching thread sleeps for `pauses.forward` or `pauses.backward`, as they are just then."""

    class Sleeps(paddle.autograd.PyLayer):
        @staticmethod
        def forward(context, hidden):
            time.sleep(pauses.forward)
            return hidden.clone()

        @staticmethod
        def backward(context, gradient):
            time.sleep(pauses.backward)
            return gradient

    _before_each_layer(model, lambda _, hidden: Sleeps.apply(hidden))


def note_backward(model, note):
    """Calls `note(number)` whenever a backward pass is through with the layer of that number.

    It goes by way of a logger, which a run does not count among the state that micro-batches share.
    """
    relay = logging.Logger("backward passes")
    relay.addFilter(lambda record: note(record.msg))

    def noting(number):
        class Notes(paddle.autograd.PyLayer):
            @staticmethod
            def forward(context, hidden):
                return hidden.clone()

            @staticmethod
            def backward(context, gradient):
                relay.info(number)
                return gradient

        return Notes

    notes = {id(layer): noting(number) for number, layer in enumerate(model.llama.layers)}
    _before_each_layer(model, lambda layer, hidden: notes[id(layer)].apply(hidden))


def reference_model(size, flags, tokens, lora, prepare=None):
    """`prepare` gets the Llama, before LoRA wraps it."""
    with default_dtype("bfloat16"):
        with on_host() if flags.keys() & {"offload_parameters", "offload_auto"} else nullcontext():
            model = llama(size)
        if flags.get("offload_activations"):
            charge_activations(model, tokens)
        if prepare:
            prepare(model)
        if lora:
            model = LoRAModel(model, LoRAConfig(target_modules=[".*q_proj.*", ".*v_proj.*"], r=2, dtype="bfloat16"))
            model.mark_only_lora_as_trainable()
    return model


def _train(model, callback, flags, micro_batches, steps):
    with tempfile.TemporaryDirectory() as folder:
        job = {"gradient_accumulation_steps": micro_batches, "max_steps": steps, **flags}
        trainer = make_trainer(folder, model, [callback], **job)
        trainer.train_dataset = Tokens(steps * micro_batches * trainer.args.dataset_world_size)  # one epoch
        trainer.train()


def time_steps(flags, micro_batches, stretch, tokens=TOKENS, lora=False, python=None):
    """A step in steady state: its seconds without the stretch, the products' share of them, and the bytes uploaded.

    With `python`, from `launch_seconds`, a second step follows, in which launching a layer takes as long beside its
    products as it would in an 8B model. A step runs from the end of one `optimizer.step()` to the end of the next.
    """
    # Whether to split an update follows from how long the step before took, so that one has to be timed as well.
    warming = WARM_UP_STEPS + ("offload_parameters" in flags or "offload_auto" in flags)
    steps, ends, pauses = warming + (2 if python else 1), [], SimpleNamespace(forward=0, backward=0)

    def begin(state, **_):
        if state.global_step == WARM_UP_STEPS - 1:
            timed.enter_context(reference_speeds(stretch, tokens))

    def end(state, **_):
        if state.global_step >= warming - 1:
            counters = emu.counters()
            ends.append((emu.idle_at(), counters["product_nanoseconds"] / 1e9, counters["h2d_bytes"]))
        if state.global_step == steps - 1:
            timed.close()
        elif state.global_step == warming:
            # This run's own Python takes the measured time once, and sleep makes up the rest.
            more = max(0, stretch * LAYER_PARAMETERS / LAYER_PARAMETERS_OF_8B - 1)
            pauses.forward, pauses.backward = more * python["forward"], more * python["backward"]

    model = partial(reference_model, DEEP, flags, tokens, lora, python and partial(charge_python, pauses=pauses))
    # The job's few real tokens stand for `tokens`, which `--offload_auto` cannot see.
    speeds = Speeds(flops=Speeds().flops * len(Tokens()[0]["labels"]) / tokens)
    with ExitStack() as timed, mock.patch.object(auto_fit, "SPEEDS", speeds):
        _train(model, Calls(on_optimizer_begin=begin, on_optimizer_end=end), JOB | flags, micro_batches, steps)
    lengths, products, uploads = np.diff(ends, axis=0).T
    return {"shares": list(products / lengths), "seconds": list(lengths / stretch), "uploaded_bytes": list(uploads)}


@contextmanager
def _launching_clock():
    """Gives a clock that stands still inside the emulated collectives."""

    def timed(method):
        def call(*args):
            start = time.perf_counter()
            try:
                return method(*args)
            finally:
                in_collectives[0] += time.perf_counter() - start

        return call

    in_collectives = [0.0]
    methods = [(Ranks, "start_all_gather"), (Ranks, "start_reduce_scatter"), (Ranks, "start_all_reduce")]
    with ExitStack() as stack:
        for owner, name in (*methods, (Task, "precede_compute")):
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        yield lambda: time.perf_counter() - in_collectives[0]


def _steps_to_launch(micro_batches, samples):
    """Those to warm up, and those to time: as many as have `samples` micro-batches between them."""
    return (WARM_UP_STEPS if micro_batches < 4 else 1), math.ceil(samples / micro_batches)


def launch_seconds(flags, micro_batches, tokens=TOKENS, lora=False):
    """The real time of a narrow layer's forward and of its backward pass in the reference job, for one micro-batch.

    The device never waits, so this is the time of launching the layer, stock's own included. All else that the passes
    of a step take, such as the loader, the embedding and the loss, is spread over the layers' forward passes.
    """

    def begin(**_):
        steps.append(SimpleNamespace(start=clock(), uploaded=emu.counters()["h2d_bytes"], layers=[]))

    def end(**_):
        step = steps[-1]
        # Where the number rises, a forward pass has come between.
        backward = statistics.mean(t1 - t0 for (n0, t0), (n1, t1) in pairwise(step.layers) if n1 <= n0)
        both = (clock() - step.start) / (LAYERS * micro_batches)
        found.append((both - backward, backward, emu.counters()["h2d_bytes"] - step.uploaded))

    steps, found, (warming, timed) = [], [], _steps_to_launch(micro_batches, samples=3)
    prepare = partial(note_backward, note=lambda number: steps[-1].layers.append((number, clock())))
    model = partial(reference_model, NARROW, flags, tokens, lora, prepare)
    job = JOB | flags | {"optimizer_bucket_mb": NARROW_BUCKET_MB}
    with _launching_clock() as clock:
        _train(model, Calls(on_step_begin=begin, on_optimizer_begin=end), job, micro_batches, warming + timed)
    return dict(zip(("forward", "backward", "uploaded_bytes"), np.median(found[warming:], axis=0), strict=True))


def layer_seconds(flags, rounds, micro_batches=1):
    """A narrow layer's forward and backward pass for one micro-batch, under stock and with the flags.

    The device never waits, so this is the time of launching the layer.
    """

    def passes(flags):
        def note(**_):
            times.append(clock())

        times, (warming, timed) = [], _steps_to_launch(micro_batches, samples=10)
        callback, job = Calls(on_step_begin=note, on_optimizer_begin=note), {"optimizer_bucket_mb": 32, **flags}
        _train(partial(llama, NARROW), callback, job, micro_batches, warming + timed)
        return statistics.median(np.diff(times)[2 * warming :: 2]) / (LAYERS * micro_batches)

    with _launching_clock() as clock:
        return [(passes({}), passes(flags)) for _ in range(rounds)]
