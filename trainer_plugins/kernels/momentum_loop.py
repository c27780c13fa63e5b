"""Gradient descent, with momentum (Polyak, 1964) or Nesterov's form of it (Sutskever et al., 2013), in one pass.

g = clamp(gradient * scale, low, high) + l2 * w + l1 * sign(w)
u = momentum * u + g
w = w - rate * (u, or g + momentum * u, or with no velocity g)
"""

from typing import Any

import numpy as np

from trainer_plugins.kernels import threads
from trainer_plugins.kernels.elements import TOKENS, Operand, load, round_to, store
from trainer_plugins.kernels.threads import claim, kernel


@kernel()
def _descend(
    cursor: Any, params: Any, lengths: Any, at: Any, table: Any, grad: Any, weight: Any, master: Any, velocity: Any
) -> None:
    rows = claim(cursor, range(0))
    while len(rows):
        for row in rows:
            scale, low, high, l1, l2, rate, momentum, is_nesterov = table[:, params[row]]
            at_grad, at_weight, at_master, at_velocity = at[:, row]
            for i in range(lengths[row]):
                w = load(at_weight, i, weight) if master is None else load(at_master, i, master)
                g = round_to(load(at_grad, i, grad) * scale, grad)
                g = low if g < low else high if g > high else g
                g += l2 * w + (l1 if w > 0 else -l1 if w < 0 else w)
                if velocity is not None:
                    u = momentum * load(at_velocity, i, velocity) + g
                    store(at_velocity, i, velocity, u)
                    g = g + momentum * u if is_nesterov else u
                w -= rate * g
                store(at_weight, i, weight, w)
                if master is not None:
                    store(at_master, i, master, w)
        rows = claim(cursor, rows)


def descend(params: np.ndarray, lengths: np.ndarray, table: np.ndarray, grad: Operand, *others: Operand | None) -> None:
    """`others` are the weights, the master weights and the velocity. `table` has a column for each parameter."""
    at = np.array([(operand or grad).addresses for operand in (grad, *others)])
    tokens = [operand and TOKENS[operand.dtype] for operand in (grad, *others)]
    threads.run(_descend, len(lengths), int(lengths.sum()), params, lengths, at, table, *tokens)
