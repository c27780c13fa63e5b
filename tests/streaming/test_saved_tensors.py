"""Whatever an operator saves comes back as it was, under any other code's hooks too."""

import subprocess
import sys
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.autograd import PyLayer, saved_tensors_hooks
from paddlenlp.trainer import Trainer as StockTrainer
from paddlenlp.transformers import refined_recompute

from tests import emulated_device as emu
from tests.support import array, assert_close
from tests.support.streaming import STREAMED, trained
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.hooks import saved_hooks
from trainer_plugins.memory.link import Link
from trainer_plugins.runtime.activations import offload_activations

pytestmark = pytest.mark.usefixtures("lazy_device")
ACTIVATIONS = {"offload_activations": True}


class Runs(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.later = function, nn.Identity()

    def forward(self, x):
        return self.later(self.function(x))


@contextmanager
def offloading(model):
    patches = Patches()
    try:
        yield offload_activations(model, Link(1 << 20), patches)
    finally:
        patches.undo()


def gradient(function, *, offloads, call=lambda model, x: model(x), shape=(24, 20, 16)):
    """The input's gradient, and the bytes that went to the host."""
    paddle.seed(3)
    model, x = Runs(function), paddle.rand(shape)
    x.stop_gradient = False
    with offloading(model) if offloads else nullcontext() as activations:
        call(model, x).sum().backward()
        return array(x.grad), activations.take_sent_bytes() if offloads else 0


def random_view(random, shape):
    """A function that slices, reverses, transposes, slides and broadcasts, with no copy."""
    steps = random.choice([1, 2, -1, -2], 3).tolist()
    ends = [(int(random.integers(3)), length - int(random.integers(1, 3))) for length in shape]
    index = tuple(slice(*ends[axis][:: 1 if step > 0 else -1], step) for axis, step in enumerate(steps))
    order, kind = random.permutation(3).tolist(), random.integers(4)

    def view(x):
        x = x[index].transpose(order)
        if kind == 1:
            return paddle.as_strided(x, [2, *x.shape], [0, *x.strides], x.offset)
        return x.unfold(0, 3, 1) if kind == 2 else x.unsqueeze(1) if kind == 3 else x

    return view


class Product(PyLayer):
    @staticmethod
    def forward(context, x, factor):
        context.save_for_backward(factor)
        return x * factor

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensor()[0], None


@pytest.mark.parametrize("multiply", [paddle.multiply, Product.apply], ids=["operator", "PyLayer"])
def test_any_strides_offsets_and_broadcasts(multiply):
    shape = 28, 24, 22
    for seed in range(40):
        random = np.random.default_rng(seed)
        views = [random_view(random, shape) for _ in range(random.integers(1, 4))]

        def function(x, views=views):
            factors = paddle.rand(shape)
            terms = [multiply(paddle.ones_like(view(factors)) * x[0, 0, 0], view(factors)) for view in views]
            return sum((term * paddle.rand(term.shape)).sum() for term in terms)

        expected, _ = gradient(function, offloads=False, shape=shape)
        found, sent = gradient(function, offloads=True, shape=shape)
        assert sent
        np.testing.assert_array_equal(found, expected, err_msg=f"seed {seed}")


def test_a_reversed_view_under_mixed_precision():
    def function(x):
        with paddle.amp.auto_cast(level="O2", dtype="bfloat16", custom_black_list=["multiply", "elementwise_mul"]):
            with paddle.amp.auto_cast(enable=False):
                product = x * paddle.rand(x.shape)[:, ::-1]
            return product * product  # sends the reversed one

    np.testing.assert_array_equal(gradient(function, offloads=True)[0], gradient(function, offloads=False)[0])


CHANGES = {
    "itself": lambda saved: saved.scale_(2.0),
    "a view": lambda saved: saved[1:].scale_(2.0),
    "an item": lambda saved: saved.__setitem__(0, 1.0),
}


@pytest.mark.parametrize("shape", [(4, 2), (64, 64)], ids=["small", "large"])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("offloads", [False, True])
def test_a_change_in_place_stops_the_backward_pass(offloads, change, shape):
    def function(x):
        factor = paddle.rand(shape)
        product = x * factor
        CHANGES[change](factor)
        return product

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient(function, offloads=offloads, shape=shape)


def test_changes_that_stock_allows():
    def function(x):
        factor = paddle.rand(x.shape)
        product = Product.apply(nn.functional.relu_(x - 0.5), factor)
        factor.scale_(2.0)
        return product

    np.testing.assert_array_equal(gradient(function, offloads=True)[0], gradient(function, offloads=False)[0])


def rounding():
    """Hooks that change the result, so that it shows whether they ran."""
    return saved_tensors_hooks(lambda x: ((x * 8).round(), 8), lambda packed: packed[0] / packed[1])


def squares(x):
    return (x * paddle.rand(x.shape)).square()


def test_the_users_hooks_inside_and_outside_ours():
    def inside(x):
        with rounding():
            x = squares(x)
        return squares(x)

    def outside(model, x):
        with rounding():
            return model(x)

    for function, call in ((inside, nn.Layer.__call__), (squares, outside)):
        found, sent = gradient(function, offloads=True, call=call)
        assert sent
        np.testing.assert_array_equal(found, gradient(function, offloads=False, call=call)[0])


def test_a_direct_call_of_forward():
    def function(x):
        return squares(squares(x))

    direct = gradient(function, offloads=True, call=lambda model, x: model.forward(x))
    assert direct[1] == gradient(function, offloads=True)[1] > 0


def test_a_class_that_is_patched_later_is_heard(monkeypatch):
    model = Runs(squares)
    with offloading(model):
        monkeypatch.setattr(Runs, "forward", lambda self, x: "patched")
        assert model(None) == "patched"


class Refined(nn.Layer):
    def __init__(self, layers=3):
        super().__init__()
        paddle.seed(7)
        self.embedding, self.head = nn.Embedding(64, 96), nn.Linear(96, 64)
        self.pairs = nn.LayerList(nn.LayerList([nn.Linear(96, 96), nn.Linear(96, 96)]) for _ in range(layers))

    def forward(self, input_ids, labels):
        def pair(first, second, hidden):
            return refined_recompute.no_recompute(nn.functional.silu, second(first(hidden).tanh())).tanh()

        options = {"use_reentrant": False, "preserve_rng_state": False}  # with the state, it fails on Paddle 3.3
        hidden = self.embedding(input_ids)
        for layers in self.pairs:
            hidden = refined_recompute.recompute(partial(pair, *layers), hidden, **options)
        return (nn.functional.cross_entropy(self.head(hidden), labels),)


def test_refined_recompute(tmp_path):
    expected = trained(tmp_path, Refined, trainer_class=StockTrainer)
    for flags in (ACTIVATIONS, STREAMED, {"offload_parameters": True}):
        assert_close(trained(tmp_path, Refined, **flags), expected)


def test_a_process_with_hooks_around_it_that_fails_in_forward_exits():
    script = """if True:
        import paddle
        from trainer_plugins import offload
        paddle.set_device("npu")
        model, seen = paddle.nn.Linear(64, 64), []
        with paddle.autograd.saved_tensors_hooks(lambda x: seen.append(x.shape) or x, lambda x: x):
            offload(model, paddle.optimizer.SGD(parameters=model.parameters()), activations=True)
            model(paddle.ones([32, 64])).sum().backward()
        print(list(seen[0]))
        model(paddle.ones([3, 5]))
    """
    ended = subprocess.run([sys.executable, "-c", script], timeout=120, capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stdout.strip()) == (1, "[32, 64]")
    assert "ValueError" in ended.stderr


def test_an_error_in_forward_leaves_no_hooks():
    with pytest.raises(ZeroDivisionError):
        gradient(lambda x: squares(x) + 1 // 0, offloads=True)
    emu.reset_counters()
    gradient(lambda x: squares(squares(x)), offloads=False)
    assert emu.counters()["d2h_bytes"] == 24 * 20 * 16 * 4  # the gradient that this test reads


def test_hooks_outlast_a_micro_batch_that_waits_without_gradients():
    def function(x, waits):
        with rounding():
            if waits:
                with paddle.no_grad():
                    saved_hooks.set_aside()()
            return squares(x)

    expected = gradient(partial(function, waits=False), offloads=False)[0]
    np.testing.assert_array_equal(gradient(partial(function, waits=True), offloads=True)[0], expected)
