"""Every optimizer and option, as factories for `loops.run`."""

import paddle
from paddle import nn
from paddle import optimizer as opt
from paddle.regularizer import L1Decay, L2Decay
from paddlenlp.utils.optimizer import AdamW_16Bit, AdamWCustom, AdamWMini

from tests.support import loops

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
