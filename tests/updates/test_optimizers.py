"""Every optimizer and option gives the stock weights and state."""

import paddle
import pytest
from paddle import nn
from paddle import optimizer as opt
from paddle.regularizer import L1Decay, L2Decay
from paddlenlp.utils.optimizer import AdamW_16Bit, AdamWCustom, AdamWMini

from tests import emulated_device as emu
from tests import loops
from tests.support import assert_close
from trainer_plugins import NpuFlattenCallback, OffloadCallback

BUCKET = 0.001  # 262 elements: some parameters share a bucket, and others are split


class Halved(opt.AdamW):
    def _append_optimize_op(self, block, pair):
        super()._append_optimize_op(block, (pair[0], pair[1] / (1 + pair[1].abs().max())))


class OwnStep(opt.AdamW):
    def step(self):
        super().step()
        self._parameter_list[0]["params"][0].detach().scale_(0.5)


class Cubic(paddle.regularizer.WeightDecayRegularizer):
    def __call__(self, param, grad, block):
        return 0.1 * param**3


def in_groups(params, **second):
    return [{"params": params[:3]}, {"params": params[3:], "learning_rate": 0.5, **second}]


def personal(params):
    params[0].optimize_attr["learning_rate"] = 3.0
    params[2].regularizer = L1Decay(0.2)
    params[3].need_clip = False
    params[5].stop_gradient = True
    return params


def clip():
    return nn.ClipGradByGlobalNorm(0.5)


WITH_KERNEL = {
    "adamw": lambda p: opt.AdamW(0.01, parameters=p, weight_decay=0.3, grad_clip=clip()),
    "adamw amsgrad": lambda p: opt.AdamW(0.01, beta2=0.5, parameters=p, amsgrad=True),
    "adamw filter": lambda p: opt.AdamW(0.1, parameters=p, weight_decay=0.5, apply_decay_param_fun=lambda n: n < "p3"),
    "adamw personal": lambda p: opt.AdamW(0.01, parameters=personal(p), grad_clip=clip()),
    "adamw groups": lambda p: opt.AdamW(
        0.01, parameters=in_groups(p, beta1=0.5, beta2=0.8, epsilon=0.1, weight_decay=0.7), grad_clip=clip()
    ),
    "adamw group clips": lambda p: opt.AdamW(
        0.01, parameters=in_groups(p, grad_clip=nn.ClipGradByValue(0.3, -0.1)), grad_clip=nn.ClipGradByNorm(0.7)
    ),
    "adam l2": lambda p: opt.Adam(0.01, parameters=personal(p), weight_decay=0.2, grad_clip=nn.ClipGradByNorm(2.0)),
    "adam groups": lambda p: opt.Adam(0.01, parameters=in_groups(p, weight_decay=L2Decay(0.4), beta1=0.6)),
    "adam named": lambda p: opt.Adam(0.01, parameters=p, name="mine", grad_clip=nn.ClipGradByValue(0.5)),
    "adam custom clip": lambda p: opt.Adam(0.01, parameters=p, grad_clip=type("Mine", (nn.ClipGradByNorm,), {})(0.4)),
}
WITHOUT_KERNEL = {
    "sgd": lambda p: opt.SGD(0.1, personal(p), weight_decay=0.1, grad_clip=clip()),
    "momentum": lambda p: opt.Momentum(0.1, 0.8, personal(p), True, weight_decay=0.1, grad_clip=clip()),
    "momentum groups": lambda p: opt.Momentum(0.1, parameters=in_groups(p, momentum=0.3, weight_decay=0.2)),
    "adagrad": lambda p: opt.Adagrad(0.1, parameters=p, initial_accumulator_value=0.3),
    "adadelta": lambda p: opt.Adadelta(0.1, parameters=p),
    "adamax": lambda p: opt.Adamax(0.1, parameters=in_groups(p, beta1=0.6)),
    "rmsprop": lambda p: opt.RMSProp(0.1, momentum=0.5, centered=True, parameters=p),
    "rprop": lambda p: opt.Rprop(0.01, parameters=p),
    "nadam": lambda p: opt.NAdam(0.01, parameters=p),
    "radam": lambda p: opt.RAdam(0.01, parameters=p),
    "asgd": lambda p: opt.ASGD(0.1, batch_num=3, parameters=p),
    "lamb": lambda p: opt.Lamb(0.1, parameters=p, grad_clip=clip(), exclude_from_weight_decay_fn=lambda q: q.ndim < 2),
    "mini": lambda p: AdamWMini(0.01, parameters=p),
    "custom": lambda p: AdamWCustom(0.01, parameters=p, grad_clip=clip()),
    "16 bit": lambda p: AdamW_16Bit(0.01, parameters=p),
    "own operator": lambda p: Halved(0.01, parameters=p),
    "own step": lambda p: OwnStep(0.01, parameters=in_groups(p)),
    "own regularizer": lambda p: opt.Adam(0.01, parameters=p, weight_decay=Cubic()),
}
EVERY = WITH_KERNEL | WITHOUT_KERNEL
# A scalar parameter breaks the stock operators of these.
FORMS = {name: {"shapes": [s or (2,) for s in loops.SHAPES]} for name in ("mini", "custom", "16 bit", "asgd")}
SOMETIMES = [{0, 1, 2, 3}, {0, 3, 6}, {1, 2, 6}, {0, 1, 2, 3, 6}]


@pytest.mark.parametrize("lazy", [1, 2])
@pytest.mark.parametrize(
    ("name", "update"), [(name, "host") for name in WITH_KERNEL] + [(name, "device") for name in EVERY]
)
def test_offloaded_result_is_stock(npu, name, update, lazy):
    expected = loops.run(EVERY[name], **FORMS.get(name, {}))
    emu.reset_counters()
    with emu.lazy(lazy):
        found = loops.run(EVERY[name], [OffloadCallback(update, BUCKET)], **FORMS.get(name, {}))
    assert_close(found, expected)
    assert name == "sgd" or emu.counters()["deferred"] > 0


@pytest.mark.parametrize("name", EVERY)
def test_result_on_the_cpu_is_stock(name):
    form = FORMS.get(name, {})
    assert_close(loops.run(EVERY[name], [OffloadCallback(bucket_mb=BUCKET)], **form), loops.run(EVERY[name], **form))


@pytest.mark.parametrize("release", [False, True])
@pytest.mark.parametrize("update", ["host", "device"])
def test_idle_parameters_follow_the_stock_rule(npu, update, release):
    settings = {"used": SOMETIMES, "release": release}
    found = loops.run(EVERY["adamw"], [OffloadCallback(update, BUCKET)], **settings)
    assert_close(found, loops.run(EVERY["adamw"], **settings))


@pytest.mark.parametrize("update", ["host", "device"])
@pytest.mark.parametrize("dtypes", [("bfloat16", "float32"), ("float32", "float16")])
@pytest.mark.parametrize("master", [True, False])
def test_half_precision(npu, update, dtypes, master):
    def make(params):
        return opt.AdamW(0.01, parameters=params, multi_precision=master, grad_clip=clip())

    found = loops.run(make, [OffloadCallback(update, BUCKET)], dtypes=dtypes)
    assert_close(found, loops.run(make, dtypes=dtypes), 1e-4)


def test_double_precision():
    found = loops.run(EVERY["adamw"], [OffloadCallback("host")], dtypes=["float64"])
    assert_close(found, loops.run(EVERY["adamw"], dtypes=["float64"]), 1e-6)


def test_lr_ratio_scales_the_whole_update(npu):
    """Paddle's CPU operator applies it to the decay alone, so the oracle is the equivalent rate of each parameter."""

    def ratio(param):
        return 1 / (1 + param.ndim)

    def by_rates(params):
        for param in params:
            param.optimize_attr["learning_rate"] = ratio(param)
        return opt.AdamW(0.1, parameters=params)

    def by_ratio(params):
        return opt.AdamW(0.1, parameters=params, lr_ratio=ratio)

    assert_close(loops.run(by_ratio, [OffloadCallback("host", BUCKET)]), loops.run(by_rates))
    assert_close(loops.run(by_ratio, [OffloadCallback("device", BUCKET)]), loops.run(by_ratio))


@pytest.mark.parametrize("update", ["host", "device"])
def test_changes_between_steps_take_effect(npu, update):
    def meddle(step, params, optimizer):
        optimizer.set_lr(0.1 / (step + 2))
        optimizer._weight_decay = 0.1 * step
        params[0].set_value(params[0] * 0.5)
        params[2].stop_gradient = step == 0
        params[4].optimize_attr["learning_rate"] = 2.0 + step
        params[6].need_clip = step == 1
        params[5].stop_gradient = step == 0

    make = EVERY["adamw personal"]
    found = loops.run(make, [OffloadCallback(update, BUCKET)], between=meddle)
    assert_close(found, loops.run(make, between=meddle))


@pytest.mark.parametrize("kind", [opt.Adam, opt.Momentum])
def test_multi_tensor_optimizers(kind):
    def make(params):
        return kind(0.01, parameters=params, use_multi_tensor=True)

    assert_close(loops.run(make, [OffloadCallback(bucket_mb=BUCKET)]), loops.run(make))


def test_look_ahead_gets_its_inner_optimizer_offloaded(npu):
    inner = []

    def make(params):
        inner.append(opt.Adam(0.1, parameters=params))
        return paddle.incubate.LookAhead(inner[-1], k=2)

    form = {"shapes": [(5, 3), (400,)]}
    assert_close(loops.run(make, [OffloadCallback(bucket_mb=BUCKET)], **form), loops.run(make, **form))
    assert all(value.place.is_cpu_place() for value in inner[0].state_dict().values())


def sparse_run(callbacks, lazy_mode):
    paddle.utils.unique_name.switch()
    paddle.seed(3)
    model = nn.Sequential(nn.Embedding(50, 8, sparse=True), nn.Linear(8, 3))
    optimizer = opt.Adam(0.1, parameters=model.parameters(), lazy_mode=lazy_mode, grad_clip=clip())
    loops.begin(optimizer, callbacks)
    for step in range(3):
        # Without the last row, Paddle's CPU operator gives another result at each run.
        model(paddle.to_tensor([step, 7, 7, 20 + step, 49])).square().sum().backward()
        optimizer.step()
        optimizer.clear_grad()
    return {param.name: loops.array(param) for param in model.parameters()} | loops.state(optimizer)


@pytest.mark.parametrize("lazy_mode", [False, True])
def test_sparse_gradients(lazy_mode):
    assert_close(sparse_run([OffloadCallback(bucket_mb=BUCKET)], lazy_mode), sparse_run([], lazy_mode))


@pytest.mark.parametrize("callback", [OffloadCallback, NpuFlattenCallback])
def test_transposed_gradients(callback):
    def run(callbacks):
        (param,) = loops.parameters([(4, 6)])
        optimizer = opt.Adam(0.1, parameters=[param], grad_clip=clip())
        loops.begin(optimizer, callbacks)
        for _ in range(2):
            (param.T * paddle.arange(-12.0, 12.0).reshape([6, 4])).sum().backward()
            optimizer.step()
            optimizer.clear_grad()
        return {"param": loops.array(param)} | loops.state(optimizer)

    assert_close(run([callback()]), run([]))
