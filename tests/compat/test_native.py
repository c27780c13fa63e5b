"""Each self-test in `compat/native` is given a wrong idea of Paddle's C++, and has to say so without a crash."""

import ctypes
import re

import paddle
import pytest

from tests.support import Calls, assert_close, train, weights
from trainer_plugins.compat.native import addresses, allocations, catcher, py_layers, references, self_tests, symbols
from trainer_plugins.compat.paddle import devices
from trainer_plugins.training.run import run_of

WILD = 1 << 46  # an offset that leads out of all mapped memory

find_layout = addresses._tested_layout.__wrapped__
MISTAKES = {
    "a header of another size": (references, "HEADER", 0, references._tested_memory_pointer),
    "a wild header": (references, "HEADER", WILD, references._tested_memory_pointer),
    "counts elsewhere": (references, "WORD", WILD, references._tested_memory_pointer),
    "autograd elsewhere": (addresses, "_AUTOGRAD", 0, find_layout),
    "a wild gradient": (addresses, "_GRADIENT", WILD, find_layout),
    "a gradient elsewhere": (addresses, "_GRADIENT", 0, find_layout),
    "a context further on": (py_layers, "_SEARCHED_WORDS", 4, py_layers.tested_offset.__wrapped__),
    "a wild node": (py_layers, "_address_of_node", lambda _: WILD, py_layers.tested_offset.__wrapped__),
    "a wild place": (references, "native", lambda _: WILD, symbols._test_places),
    "no unwinder": (catcher, "is_known_to_unwinder", lambda *_: False, lambda: catcher.Catcher(symbols.library())),
}


def the_message():
    return pytest.raises(RuntimeError, match=rf"self-test.*Paddle {re.escape(paddle.__version__)}.*tested pairings")


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_failed_self_test_names_the_version_and_the_remedy(monkeypatch, mistake):
    module, name, wrong, self_test = MISTAKES[mistake]
    self_test()
    monkeypatch.setattr(module, name, wrong)
    with the_message():
        self_test()


def test_a_library_with_no_cxx_runtime_is_refused():
    with the_message():
        catcher.Catcher(ctypes.CDLL("libm.so.6"))


def test_the_unwinder_knows_only_code():
    find_frame = catcher.address_of(symbols.library(), catcher.FIND_FRAME)
    assert not catcher.is_known_to_unwinder(find_frame, ctypes.addressof(ctypes.create_string_buffer(64)))


@pytest.mark.parametrize("address", [0, 8, WILD, -8])
def test_a_bad_address_is_an_error(address):
    with the_message(), self_tests.testing("read"):
        self_tests.word(address)


def test_a_self_test_leaves_gradients_switched_off(npu):
    with paddle.no_grad(), paddle.amp.auto_cast():
        assert py_layers.tested_offset.__wrapped__() == py_layers.tested_offset()
        assert not paddle.is_grad_enabled()


def test_with_an_allocator_of_another_kind_auto_stays_at_the_safest_placement(npu, tmp_path, monkeypatch, caplog):
    expected, seen = weights(train(tmp_path).model), []
    monkeypatch.setattr(devices, "_taps", {})
    monkeypatch.setattr(allocations, "_ALLOCATE", symbols.COPY)
    watch = Calls(on_optimizer_begin=lambda optimizer, **_: seen.append(run_of(optimizer).placement.offload))
    assert_close(weights(train(tmp_path, offload_auto=True, callbacks=[watch]).model), expected, 1e-4)
    assert "the allocator is of another kind" in caplog.text
    assert [(offload.parameters, offload.ratio) for offload in seen] == [(True, 1)] * 4
