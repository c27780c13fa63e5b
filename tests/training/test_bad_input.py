"""What we cannot do stops before the first step, with the cause and the remedy."""

from types import SimpleNamespace

import paddle
import psutil
import pytest

from tests.support import loops, make_trainer
from tests.support.optimizers import WITHOUT_KERNEL
from trainer_plugins import NpuFlattenCallback, OffloadCallback, TrainingArguments


@pytest.mark.parametrize("size", [0, -1, float("nan"), float("inf"), "32", True])
def test_bucket_size(size, tmp_path):
    with pytest.raises(ValueError, match="positive number"):
        OffloadCallback(bucket_mb=size)
    with pytest.raises(ValueError, match="positive number"):
        TrainingArguments(str(tmp_path), device="cpu", optimizer_bucket_mb=size)


def test_unknown_mode(tmp_path):
    with pytest.raises(ValueError, match=r"'gpu'.*auto, host, device"):
        OffloadCallback("gpu")
    with pytest.raises(ValueError, match=r"'gpu'.*auto, host, device"):
        TrainingArguments(str(tmp_path), device="cpu", offload_update="gpu")


def refused(optimizer, callback, error, match, args=None):
    before = dict(vars(optimizer))
    with pytest.raises(error, match=match):
        callback.on_train_begin(args, None, None, optimizer=optimizer)
    assert vars(optimizer) == before
    assert not optimizer.state_dict() or isinstance(optimizer, paddle.optimizer.LBFGS)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("lamb", "Lamb"), ("own operator", "Halved"), ("own step", "OwnStep"), ("own regularizer", "Cubic")],
)
def test_host_update_without_a_kernel(name, cause):
    optimizer = WITHOUT_KERNEL[name](loops.parameters())
    refused(optimizer, OffloadCallback("host"), ValueError, f"no kernel for .*{cause}.*--offload_update device")


def test_an_optimizer_with_no_operator():
    refused(paddle.optimizer.LBFGS(parameters=loops.parameters()), OffloadCallback(), ValueError, "LBFGS has no update")


@pytest.mark.parametrize("rival", ["offload_optim", "tensorwise_offload_optimizer"])
def test_another_offload(rival):
    optimizer = paddle.optimizer.AdamW(parameters=loops.parameters())
    refused(optimizer, OffloadCallback(), ValueError, f"Remove --{rival}", SimpleNamespace(**{rival: True}))


def test_both_offload_flags(tmp_path):
    with pytest.raises(ValueError, match="Remove --offload_optim"):
        make_trainer(tmp_path, offload_optimizer=True, offload_optim=True)


def test_state_that_cannot_fit_in_host_memory():
    with paddle.LazyGuard():
        layer = paddle.nn.Linear(2**15, psutil.virtual_memory().total // 2**17, bias_attr=False)
    optimizer = paddle.optimizer.AdamW(parameters=layer.parameters())
    refused(optimizer, OffloadCallback(bucket_mb=1024), MemoryError, r"needs [\d.]+ .iB .* [\d.]+ .iB is available")


def test_a_bucket_that_is_far_too_small():
    optimizer = paddle.optimizer.AdamW(parameters=loops.parameters([(600, 600)]))
    refused(optimizer, OffloadCallback(bucket_mb=1e-9), ValueError, "Use a larger one")


def test_a_refusal_takes_back_an_earlier_callback():
    optimizer = WITHOUT_KERNEL["lamb"](loops.parameters())
    before = dict(vars(optimizer))
    with pytest.raises(ValueError, match="no kernel"):
        loops.begin(optimizer, [NpuFlattenCallback(), OffloadCallback("host")])
    assert vars(optimizer) == before


def test_parameters_that_share_memory():
    first, second = loops.parameters([(3,), (3,)])
    first._share_buffer_to(second)
    refused(paddle.optimizer.Adam(parameters=[first, second]), NpuFlattenCallback(), ValueError, "p0 and p1 share")
