"""A bare training loop with given gradients, for comparing our step with the stock optimizer's."""

from types import SimpleNamespace

import numpy as np
import paddle

from tests.support import array, state

SHAPES = [(7, 5), (), (300,), (33, 41), (1,), (16, 4), (2, 3, 5)]


def parameters(shapes=SHAPES, dtypes=("float32",)):
    paddle.utils.unique_name.switch()
    random = np.random.default_rng(1)
    params = []
    for index, shape in enumerate(shapes):
        value = paddle.to_tensor(random.normal(size=shape)).astype(dtypes[index % len(dtypes)])
        params.append(paddle.base.framework.EagerParamBase.from_tensor(value, name=f"p{index}"))
    return params


def backward(params, step, used=None):
    """Gives the parameters in `used`, or all, a gradient that depends only on `step`."""
    for index, param in enumerate(params):
        if not param.stop_gradient and (used is None or index in used):
            gradient = np.random.default_rng([step, index]).normal(size=param.shape)
            param.scale(1.0).backward(paddle.to_tensor(gradient).astype(param.dtype))


def begin(optimizer, callbacks, bucket_mb=32):
    for callback in callbacks:
        callback.on_train_begin(SimpleNamespace(optimizer_bucket_mb=bucket_mb), None, None, optimizer=optimizer)


def run(make, callbacks=(), used=(None,) * 4, release=False, between=None, bucket_mb=32, **form):
    """The weights and state after a step for each entry of `used`."""
    params = parameters(**form)
    optimizer = make(params)
    begin(optimizer, callbacks, bucket_mb)
    for step, indices in enumerate(used):
        backward(params, step, indices)
        optimizer.step()
        optimizer.clear_grad(set_to_zero=not release)
        if between:
            between(step, params, optimizer)
    return {param.name: array(param) for param in params} | state(optimizer)
