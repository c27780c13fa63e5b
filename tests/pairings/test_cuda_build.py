"""The contract with Paddle's CUDA build, as far as it shows with no card: PyPI's paddlepaddle-gpu 2.6.2 imports."""

import dis
import re
from contextlib import suppress
from importlib import import_module, metadata
from pathlib import Path

import numpy as np
import paddle
import pytest

import trainer_plugins
from tests.pairings import uses
from trainer_plugins.compat.native import catcher, symbols
from trainer_plugins.compat.paddle import streams, tensors

# The beginnings of names, and of the files that use them, that this build need not have.
ELSEWHERE = (
    "compat/paddle/pir.py",  # static programs ask for Paddle 3
    "compat/paddle/static_io.py",
    "paddle.base.core.dtensor_from_local",  # only for distributed tensors
    "paddle.base.core._has_grad",  # modes.py looks before it uses these two
    "paddle.base.core._set_has_grad",
    "paddle.device.xpu.",
    "paddle.Tensor.main_grad",  # Paddle's Python sets it on instances
)


def resolve(name):
    """An attribute comes first: Paddle has classes that hide the module of the same name."""
    owner, _, last = name.rpartition(".")
    return getattr(found, last) if owner and hasattr(found := resolve(owner), last) else import_module(name)


def exists(name):
    owner, _, last = name.rpartition(".")
    with suppress(ImportError, AttributeError):
        return resolve(name) is not None
    with suppress(ImportError, AttributeError):
        return last in set_by_constructor(resolve(owner))
    return False


def set_by_constructor(kind):
    code = getattr(kind.__init__, "__code__", None) if isinstance(kind, type) else None
    return {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"} if code else set()


def test_every_name_exists():
    found = uses.names()
    assert {"paddle.base.core.gpu_memory_available", "paddle.device.Stream.wait_event"} <= found.keys()
    missing = {(name, file) for name, files in found.items() if not exists(name) for file in files}
    unexplained = {use for use in missing if not any(part.startswith(ELSEWHERE) for part in use)}
    assert not unexplained, f"Add to ELSEWHERE those that never run on Paddle 2.6 under CUDA: {sorted(unexplained)}"
    assert [entry for entry in ELSEWHERE if not any(part.startswith(entry) for use in missing for part in use)] == []


def test_every_symbol_and_flag_exists():
    used = uses.strings(r"_Z\w+") - {symbols.SELECT_XPU.symbol} | set(catcher.RUNTIME_SYMBOLS)
    assert symbols.COPY.symbol in used
    assert [symbol for symbol in used if not catcher.address_of(symbols.library(), symbol)] == []
    assert paddle.get_flags(list(uses.strings(r"FLAGS_\w+")))


def test_the_driver_has_every_function():
    """The library comes with a card's driver, so its header stands in. That gives some names a version."""
    (header,) = (file for file in metadata.files("nvidia-cuda-runtime-cu11") if file.name == "cuda.h")
    text = Path(header.locate()).read_text()
    renamed = dict(re.findall(r"#define (cu\w+) +(cu\w+)", text))
    exported = {renamed.get(name, name) for name in re.findall(r"CUresult CUDAAPI (cu\w+)\(", text)}
    assert set() < uses.attributes(r"cu[A-Z]\w+") <= exported


def test_a_copy_takes_the_handle_of_a_cuda_stream():
    """Making a real stream needs a card. This one has only the attributes of its class, and the default handle."""
    base = type("Default", (paddle.base.core.CUDAStream,), {"cuda_stream": 0})
    stream = streams.Stream.__new__(streams.Stream)
    stream.stream_base = base.__new__(base)
    source, target = np.arange(100, dtype=np.float32), np.zeros(100, np.float32)
    streams.copy(tensors.from_array(target), tensors.from_array(source), source.nbytes, 64, stream)
    assert np.array_equal(target, source)


def test_what_cuda_refuses_is_a_python_error():
    with pytest.raises(RuntimeError, match=r"(?s)could not select the device.*cuda_info\.cc"):
        symbols.call(symbols.SELECT_GPU, 1000)


def test_a_plain_loop_trains_as_stock_does():
    """On the CPU. It reads this build's own layout of a tensor."""

    def train(offload):
        paddle.seed(0)
        model, inputs = paddle.nn.Linear(8, 8), paddle.randn([4, 8])
        optimizer = paddle.optimizer.AdamW(0.1, parameters=model.parameters())
        if offload:
            trainer_plugins.offload(model, optimizer, gradients=True)
        for _ in range(3):
            model(inputs).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()
        return model.weight.numpy()

    paddle.set_device("cpu")
    np.testing.assert_allclose(train(offload=True), train(offload=False), atol=1e-5)
