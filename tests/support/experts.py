"""Mixtures of experts, as a list and as a stack, whose routing a test can work out from the tokens."""

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.fleet.utils import recompute

from tests.support.streaming import Network

WIDTH, INNER, LAYERS = 64, 256, 2
EXPERT_BYTES = 2 * WIDTH * INNER * 4


def chosen(ids, count, layer):
    """The expert of each token."""
    return (np.asarray(ids).ravel() * (2 * layer + 5) + layer) % count


class Listed(nn.Layer):
    def __init__(self, count, inner=INNER):
        super().__init__()
        linear = lambda *sides: nn.Linear(*sides, bias_attr=False)  # noqa: E731
        self.experts = nn.LayerList(
            nn.Sequential(linear(WIDTH, inner), nn.Tanh(), linear(inner, WIDTH)) for _ in range(count)
        )

    def one(self, tokens, number):
        return self.experts[number](tokens)

    def forward(self, hidden, choices):
        result = paddle.zeros_like(hidden)
        for number in np.unique(choices).tolist():
            places = paddle.to_tensor(np.flatnonzero(choices == number))
            result = paddle.index_add(result, places, 0, self.one(hidden.gather(places), number))
        return result


class Stacked(Listed):
    def __init__(self, count, inner=INNER, width=WIDTH):
        nn.Layer.__init__(self)
        initializer = nn.initializer.Normal(std=0.1)
        self.up = self.create_parameter([count, width, inner], default_initializer=initializer)
        self.down = self.create_parameter([count, inner, width], default_initializer=initializer)

    def one(self, tokens, number):
        return (tokens @ self.up[number]).tanh() @ self.down[number]


class Joined:
    """Before `Listed` or `Stacked`: all the experts' backward passes begin at once."""

    def forward(self, hidden, choices):
        numbers = np.unique(choices).tolist()
        places = [np.flatnonzero(choices == number) for number in numbers]
        parts = [self.one(hidden.gather(paddle.to_tensor(own)), n) for own, n in zip(places, numbers, strict=True)]
        return paddle.concat(parts).gather(paddle.to_tensor(np.argsort(np.concatenate(places))))


class JoinedList(Joined, Listed):
    pass


class JoinedStack(Joined, Stacked):
    pass


class Mixing(nn.Layer):
    def __init__(self, kind, count):
        super().__init__()
        self.mixer, self.routed = nn.Linear(WIDTH, WIDTH), kind(count)

    def forward(self, hidden, choices):
        hidden = self.mixer(hidden).tanh()
        return hidden + self.routed(hidden, choices)


class Mixture(Network):
    """`reentrant` is how each block is recomputed, if it is."""

    def __init__(self, kind, count, *, frozen=False, reentrant=None):
        super().__init__(lambda: Mixing(kind, count), LAYERS)
        self._sub_layers.move_to_end("head")  # the last matrix counts as the output layer, and is never rounded
        self.count, self.reentrant = count, reentrant
        for name, param in self.named_parameters():
            param.stop_gradient = frozen and "routed" in name

    def forward(self, input_ids, labels):
        hidden = self.embedding(input_ids).reshape([-1, WIDTH])
        for layer, block in enumerate(self.blocks):
            choices = chosen(input_ids.numpy(), self.count, layer)
            if self.reentrant is None:
                hidden = block(hidden, choices)
            else:
                hidden = recompute(block, hidden, choices, use_reentrant=self.reentrant)
        return (nn.functional.cross_entropy(self.head(hidden), labels.reshape([-1])),)
