"""What is harmless on a CPU and slow or fatal on a card: pageable uploads, threads, failed allocations, exceptions."""

import gc
import threading
import warnings
from functools import partial

import numpy as np
import paddle
import pytest

from tests import emulated_device as emu
from tests.support import assert_close, llama, loops, outcome, train
from trainer_plugins import OffloadCallback, on_host
from trainer_plugins.compat.native import page_locks
from trainer_plugins.compat.paddle import devices, probes, tensors
from trainer_plugins.kernels import threads
from trainer_plugins.memory import disk, host_memory, relay, room
from trainer_plugins.memory.host_memory import Copied, Pins
from trainer_plugins.memory.link import Link

pytestmark = pytest.mark.usefixtures("npu")
MIB = 2**20


@pytest.fixture
def pins(monkeypatch):
    monkeypatch.setattr(host_memory, "_pins", [Pins(emu.PageLocks(), 2**40)])
    emu.reset_counters()
    return host_memory.pins()


def hosted(build):
    with on_host():
        return build()


@pytest.mark.parametrize("limit", [2**40, 2**17], ids=["weights in files", "and little can be pinned"])
def test_no_upload_of_a_streamed_run_is_from_pageable_memory(pins, tmp_path, limit):
    expected = outcome(train(tmp_path, adam_epsilon=1e-4))
    pins._limit, flags = limit, {"offload_parameters": True, "offload_dir": str(tmp_path), "adam_epsilon": 1e-4}
    with emu.lazy(1):
        trainer = train(tmp_path, model=partial(hosted, llama), **flags)
        assert_close(outcome(trainer), expected, 1e-4)
    assert emu.counters()["deferred"] > 100
    assert emu.counters()["pageable_h2d_bytes"] == 0


def test_looked_up_rows_go_up_in_the_background(pins):
    ids = paddle.to_tensor([[3, 70000, 3]])
    table = hosted(lambda: paddle.nn.Embedding(2**17, 64))
    expected = table.weight.numpy()[ids.numpy()]
    emu.reset_counters()
    with emu.lazy(1), paddle.no_grad():
        found = table(ids).numpy()
    counters = emu.counters()
    assert np.array_equal(found, expected)
    assert (counters["deferred"], counters["pageable_h2d_bytes"], counters["h2d_bytes"] < 1024) == (1, 0, True)


def test_the_relay_is_bounded_and_never_overwrites_what_is_under_way(pins):
    link, random = Link(4096), np.random.default_rng(0)
    values = [random.integers(0, 256, size, np.uint8) for size in random.choice([1, 100, 4096, 5000, 50000], 60)]
    targets = [paddle.zeros([len(one)], "uint8") for one in values]
    with emu.lazy(1):
        for target, one in zip(targets, values, strict=True):
            link.upload([(target, tensors.from_array(source := one.copy()))], link.mark())
            source[:] = 0
        link.drain()
    assert all(np.array_equal(target.numpy(), one) for target, one in zip(targets, values, strict=True))
    assert (pins.size, emu.counters()["pageable_h2d_bytes"]) == (relay.MOST_CHUNKS * 4096, 0)


@pytest.mark.parametrize(("copied", "limit", "pageable"), [(Copied.EACH_PASS, 2**40, 0), (Copied.NEVER, 0, 400)])
def test_the_relay_is_left_out_where_it_would_gain_nothing(pins, copied, limit, pageable):
    pins._limit, link, target = limit, Link(4096), paddle.zeros([100])
    source = tensors.view(host_memory.zeros([1000], "float32", copied)[0], 500, 100)
    with emu.lazy(1):
        transfer = link.upload([(target, source)], link.mark())
        tensors.as_array(source)[:] = 1  # only a direct copy sees this
        transfer.wait()
    assert (target.numpy().sum(), emu.counters()["pageable_h2d_bytes"]) == (100, pageable)


def test_every_thread_selects_the_device(tmp_path, monkeypatch):
    seen, move, helper_ran = {}, disk.move, threading.Event()

    def look(*_):
        seen[threading.current_thread().name.rpartition("_")[0]] = emu.selected_device()

    def kernel(cursor):
        if threading.current_thread() is threading.main_thread():
            return helper_ran.wait(10)
        look()
        helper_ran.set()

    (bare := threading.Thread(target=look, name="bare_0")).start()
    bare.join()
    Link(1).worker.submit(look).result()
    monkeypatch.setattr(threads, "thread_count", lambda: 2)
    monkeypatch.setattr(threads, "_pool", threads._pool.__wrapped__)
    threads.run(kernel, 1, MIB)
    monkeypatch.setattr(disk, "move", lambda *args: (look(), move(*args)))
    loops.run(lambda params: paddle.optimizer.Adam(parameters=params), [OffloadCallback(directory=str(tmp_path))])
    assert seen == {"bare": None, "trainer_plugins_worker": 0, "trainer_plugins": 0, "offload_dir": 0}


class DriverLibrary(threading.local):
    """As in CUDA's, each thread has a stack of contexts, and a call with none fails."""

    def __init__(self, locked):
        self.contexts, self.locked = [], locked

    def cuCtxGetCurrent(self, found):
        found.contents.value = self.contexts[-1]

    def cuCtxPushCurrent_v2(self, context):
        return self.contexts.append(context.value) or 0

    def cuCtxPopCurrent_v2(self, _):
        self.contexts.pop()

    def cuCtxSynchronize(self):
        pass

    def cuMemHostRegister_v2(self, address, size, flags):
        return self.locked.add(address.value) or 0 if self.contexts[-1:] == [7] else 201

    def cuMemHostUnregister(self, address):
        return self.locked.remove(address.value) or 0 if self.contexts[-1:] == [7] else 201


def test_any_thread_can_lock_and_unlock_pages(monkeypatch):
    library, left = DriverLibrary(locked := set()), []
    library.contexts.append(7)
    with monkeypatch.context() as patch:
        patch.setattr(page_locks.ctypes, "CDLL", lambda _: library)
        driver = page_locks._Cuda()
    driver.lock(4096, 4096)
    thread = threading.Thread(
        target=lambda: (driver.unlock(4096), driver.lock(8192, 4096), left.extend(library.contexts))
    )
    thread.start()
    thread.join()
    assert (locked, left, library.contexts) == ({8192}, [], [7])


class Stack(paddle.nn.Sequential):
    def __init__(self):
        paddle.seed(0)
        super().__init__()
        for index in range(6):
            self.add_sublayer(str(index), paddle.nn.Linear(1024, 1024, bias_attr=False))  # of 4 MiB


def take_the_cache(size):
    """Tensors that fill every piece of that size which earlier tests have left."""
    reserved, taken = emu.release_cache(), []
    while devices.reserved_bytes() == reserved:
        taken.append(paddle.empty([size], "uint8"))
    taken.pop()
    emu.release_cache()
    return taken


@pytest.mark.parametrize(("weights", "on_device"), [(1.5, 1), (4, 3)])
def test_weights_are_fetched_ahead_only_into_room_that_is_there(weights, on_device):
    inputs = paddle.ones([1, 1024])
    with paddle.no_grad():
        expected, model = Stack()(inputs).numpy(), hosted(Stack)
        model(inputs)  # it learns the order
        taken = take_the_cache(4 * MIB)
        with emu.capped(emu.release_cache() + int(weights * 4 * MIB)):
            emu.reset_counters()
            emu.reset_peak()
            before = emu.live_bytes()
            assert all(np.array_equal(model(inputs).numpy(), expected) for _ in range(2))
    assert emu.counters()["failed_allocations"] == 0
    assert (emu.peak_bytes() - before) // (4 * MIB) == on_device
    taken.clear()


def test_a_cache_in_pieces_misleads_only_once():
    size = 8 * MIB
    kept = take_the_cache(size // 2)
    paddle.empty([5 * size], "uint8")  # one chunk, which the next ten tensors fill
    halves = [paddle.empty([size // 2], "uint8") for _ in range(10)]
    kept += halves[::2]
    del halves
    with emu.capped(emu.release_cache()):
        emu.reset_counters()
        assert not room.make(size)
        assert emu.counters()["failed_allocations"] == 0
        ahead, answers = room.Room(), []
        for _ in range(3):
            answers.append(ahead.has(size))
            try:
                answers[-1] and paddle.empty([size], "uint8")
            except MemoryError:
                ahead.was_wrong()
    assert answers == [True, False, False]
    kept.clear()
    with emu.capped(2**33):
        assert room.make(size) and ahead.has(size)


@pytest.mark.parametrize("call", ["copy between", "wait for", "read the device's memory"])
def test_an_exception_of_paddles_c_plus_plus_becomes_pythons(call):
    link, pair = Link(MIB), (devices.host_zeros(4, "float32"), paddle.ones([4]))
    mark = link.mark()
    transfer = link.download([pair], mark)
    actions = {
        "copy between": partial(link.download, [pair], mark),
        "wait for": lambda: link.worker.submit(transfer.watch).result(),
        "read the device's memory": devices.capacity,
    }
    gc.collect()  # Paddle cannot destroy an event of a broken device
    with emu.broken(), pytest.raises(RuntimeError, match=f"(?s)Paddle could not {call}.*custom_device.cc"):
        actions[call]()
    transfer.wait()
    assert tensors.as_array(pair[0]).sum() == 4


def test_no_tensor_with_a_dimension_is_given_to_float():
    """NumPy 2.5 raises where earlier releases warn."""

    def run(callbacks):
        params, one = loops.parameters(), partial(paddle.full, [1])
        params[0].optimize_attr["learning_rate"] = one(0.5) if callbacks else 0.5
        betas = {"beta1": one(0.5), "beta2": one(0.75)} if callbacks else {"beta1": 0.5, "beta2": 0.75}
        optimizer = paddle.optimizer.Adam(0.1, parameters=params, **betas)
        optimizer.set_state_dict(saved)
        loops.begin(optimizer, callbacks)
        loops.backward(params, 0)
        optimizer.step()
        return optimizer, {param.name: param.numpy() for param in params}

    saved = {}
    saved = run([])[0].state_dict()
    probes.adam_form.cache_clear()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Conversion of an array")
        found = run([OffloadCallback("host")])[1]
    assert_close(found, run([])[1])


def test_the_cache_can_be_emptied_while_a_loader_allocates(npu):
    """With Paddle's own `empty_cache`, this ends in a segmentation fault."""
    rows = [[np.zeros(8 + (row * 37 + 1000 * part) % 30000, np.int64) for part in range(6)] for row in range(50)]
    for number, _ in enumerate(paddle.io.DataLoader(rows * 20, batch_size=1)):
        assert [paddle.empty([1000 * size + number % 77 * 100]) for size in range(1, 40)]
        before = devices.reserved_bytes()
        devices.free_cache()
    paddle.empty([1 << 24])
    devices.free_cache()
    assert devices.reserved_bytes() < before + (1 << 24)
