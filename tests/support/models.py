"""Models that make data parallelism hard."""

import paddle
from paddle import nn
from paddlenlp.peft import LoRAConfig, LoRAModel

from tests.support import llama


class Experts(nn.Layer):
    """The batch picks the layer that runs, so ranks differ. It also reads weights outside their own layers."""

    def __init__(self):
        paddle.seed(7)
        super().__init__()
        self.gain = self.create_parameter([], default_initializer=nn.initializer.Constant(1.5))
        self.embedding = nn.Embedding(64, 7)
        self.experts = nn.LayerList([nn.Linear(7, 7) for _ in range(5)])
        self.never = nn.Linear(3, 3)

    def forward(self, input_ids, labels):
        hidden = self.experts[int(input_ids[0, 0]) % 5](self.embedding(input_ids)).tanh() * self.gain
        logits = paddle.matmul(hidden, self.embedding.weight, transpose_y=True)
        return nn.functional.cross_entropy(logits, labels), logits


class Tagger(nn.Layer):
    def __init__(self):
        paddle.seed(7)
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(64, 16), nn.Linear(16, 24), nn.Tanh(), nn.Linear(24, 64))

    def forward(self, input_ids, labels):
        logits = self.layers(input_ids)
        return nn.functional.cross_entropy(logits, labels), logits


class _Add(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, first, second):
        return first + second

    @staticmethod
    def backward(context, gradient):
        return gradient, gradient


class SharedGradient(Tagger):
    """One tensor is the gradient of a parameter, and of a layer whose backward pass works in place."""

    def __init__(self):
        super().__init__()
        self.positions = self.create_parameter([1, 4, 24])

    def forward(self, input_ids, labels):
        logits = self.layers[3](_Add.apply(self.layers[:3](input_ids), self.positions))
        return nn.functional.cross_entropy(logits, labels), logits


def lora():
    model = LoRAModel(llama(), LoRAConfig(target_modules=[".*q_proj.*", ".*down_proj.*"], r=3, dtype="float32"))
    model.mark_only_lora_as_trainable()
    return model


def lamb(model, schedule):
    return paddle.optimizer.Lamb(schedule, parameters=model.parameters(), grad_clip=nn.ClipGradByNorm(0.05))


def look_ahead(model, schedule):
    return paddle.incubate.LookAhead(paddle.optimizer.Momentum(schedule, parameters=model.parameters()), k=2)


def momentum(model, schedule):
    return paddle.optimizer.Momentum(schedule, parameters=model.parameters())


def grouped_momentum(model, schedule):
    """Unlike Adam, it shows a gradient that is too large by a constant factor."""
    params = model.parameters()
    groups = [{"params": params[:4], "learning_rate": 30.0}, {"params": params[4:], "grad_clip": None}]
    return paddle.optimizer.Momentum(schedule, parameters=groups, grad_clip=nn.ClipGradByGlobalNorm(0.5))


class RelativeClip(nn.ClipGradByValue):
    """Bounds each gradient by its weights, and drops those of vectors."""

    def _dygraph_clip(self, pairs):
        bounds = [self.max * param.astype("float32").abs().mean() for param, _ in pairs]
        return [
            (param, paddle.nan_to_num(gradient.astype("float32")).clip(-bound, bound).astype(gradient.dtype))
            for (param, gradient), bound in zip(pairs, bounds, strict=True)
            if param.ndim > 1
        ]


def custom_clipped(model, schedule):
    params = model.parameters()
    groups = [{"params": params[:6], "grad_clip": RelativeClip(0.5)}, {"params": params[6:]}]
    return paddle.optimizer.Momentum(schedule, parameters=groups, grad_clip=nn.ClipGradByGlobalNorm(0.5))
