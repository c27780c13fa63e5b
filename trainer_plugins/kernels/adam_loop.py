"""Adam (Kingma and Ba, 2015), AdamW (Loshchilov and Hutter, 2019) and AMSGrad (Reddi et al., 2018) in one pass.

g = clamp(gradient * scale, low, high) + l2 * w + l1 * sign(w)
m = beta1 * m + (1 - beta1) * g
v = beta2 * v + (1 - beta2) * g * g
w = keep * w - rate * m / (sqrt(v) + epsilon)

`coefficients` folds the bias corrections into `rate` and `epsilon`. AMSGrad divides by the largest `v` so far.
"""

from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from trainer_plugins.kernels import threads
from trainer_plugins.kernels.elements import TOKENS, Operand, load, multiply_add, round_to, store
from trainer_plugins.kernels.threads import claim, kernel


class Writes(Enum):
    """With master weights, a pass for `WEIGHTS` and then one for `STATE` leave the same bits as one for `ALL`."""

    ALL = auto()
    WEIGHTS = auto()
    STATE = auto()  # the master weights too


class Coefficients(NamedTuple):
    """An array each, with a value for every parameter."""

    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray
    l1: np.ndarray
    l2: np.ndarray
    beta1: np.ndarray
    beta2: np.ndarray
    keep: np.ndarray
    rate: np.ndarray
    epsilon: np.ndarray


@kernel(keeps_gil=True)
def coefficients(
    scale: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    penalties: np.ndarray,
    learning_rate: float,
    rates: np.ndarray,
    ratios: np.ndarray,
    decay: np.ndarray,
    decays: np.ndarray,
    beta1: np.ndarray,
    beta2: np.ndarray,
    epsilon: np.ndarray,
    corrects_epsilon: bool,
    power1: np.ndarray,
    power2: np.ndarray,
) -> np.ndarray:
    """`Coefficients` stacked, in the type of the powers, which are beta1 and beta2 to the number of this step.

    The arrays have a value for each parameter. `rates` and `ratios` multiply the learning rate, and `decays` the decay.
    """
    table, one = np.empty((10, len(scale)), power1.dtype), power1.dtype.type(1)
    for p in range(len(scale)):
        rate, correction = learning_rate * rates[p] * ratios[p], np.sqrt(one - power2[p])
        table[0, p], table[1, p], table[2, p] = scale[p], low[p], high[p]
        table[3, p], table[4, p], table[5, p], table[6, p] = penalties[0, p], penalties[1, p], beta1[p], beta2[p]
        table[7, p] = 1 - rate * (decay[p] * decays[p])
        table[8, p] = rate * correction / (one - power1[p])
        table[9, p] = epsilon[p] * correction if corrects_epsilon else epsilon[p]
    return table


@kernel()
def _loop(
    cursor: Any,
    params: Any,
    lengths: Any,
    at: Any,
    table: Any,
    grad: Any,
    weight: Any,
    master: Any,
    largest: Any,
    writes_weights: Any,
    writes_state: Any,
) -> None:
    # `grad` to `largest` are tokens. None for any of the last four arguments compiles its code away.
    # Each fusion is spelled out, so that all variants round alike.
    state, one = table[0], table.dtype.type(1)
    rows = claim(cursor, range(0))
    while len(rows):
        for row in rows:
            scale, low, high, l1, l2, beta1, beta2, keep, rate, epsilon = table[:, params[row]]
            at_grad, at_weight, at_m, at_v, at_master, at_largest = at[:, row]
            for i in range(lengths[row]):
                w = load(at_weight, i, weight) if master is None else load(at_master, i, master)
                g = round_to(load(at_grad, i, grad) * scale, grad)
                g = low if g < low else high if g > high else g
                g += multiply_add(l2, w, l1 if w > 0 else -l1 if w < 0 else w)
                m = multiply_add(beta1, load(at_m, i, state), (one - beta1) * g)
                v = multiply_add(beta2, load(at_v, i, state), (one - beta2) * g * g)
                if writes_state is not None:
                    store(at_m, i, state, m)
                    store(at_v, i, state, v)
                if largest is not None:
                    v = max(v, load(at_largest, i, largest))
                    if writes_state is not None:
                        store(at_largest, i, largest, v)
                w = multiply_add(keep, w, -rate * (m / (np.sqrt(v) + epsilon)))
                if writes_weights is not None:
                    store(at_weight, i, weight, w)
                if master is not None:  # noqa: SIM102 (numba prunes only simple conditions)
                    if writes_state is not None:
                        store(at_master, i, master, w)
        rows = claim(cursor, rows)


@kernel()
def _adam(
    cursor: Any, params: Any, lengths: Any, at: Any, table: Any, grad: Any, weight: Any, master: Any, largest: Any
) -> None:
    _loop(cursor, params, lengths, at, table, grad, weight, master, largest, True, True)


@kernel()
def _adam_weights(
    cursor: Any, params: Any, lengths: Any, at: Any, table: Any, grad: Any, weight: Any, master: Any, largest: Any
) -> None:
    _loop(cursor, params, lengths, at, table, grad, weight, master, largest, True, None)


@kernel()
def _adam_state(
    cursor: Any, params: Any, lengths: Any, at: Any, table: Any, grad: Any, weight: Any, master: Any, largest: Any
) -> None:
    _loop(cursor, params, lengths, at, table, grad, weight, master, largest, None, True)


_LOOPS = {Writes.ALL: _adam, Writes.WEIGHTS: _adam_weights, Writes.STATE: _adam_state}


def adam(
    params: np.ndarray,
    lengths: np.ndarray,
    table: np.ndarray,
    grad: Operand,
    weight: Operand,
    moment1: Operand,
    moment2: Operand,
    master: Operand | None,
    largest: Operand | None,
    writes: Writes = Writes.ALL,
) -> None:
    """Updates rows in place. `table` is from `coefficients`, in the moments' type."""
    at = np.array([(operand or grad).addresses for operand in (grad, weight, moment1, moment2, master, largest)])
    tokens = [operand and TOKENS[operand.dtype] for operand in (grad, weight, master, largest)]
    threads.run(_LOOPS[writes], len(lengths), int(lengths.sum()), params, lengths, at, table, *tokens)
