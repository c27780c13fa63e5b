"""Things that callbacks and subclasses do to weights, gradients and state, and random scripts of them."""

import copy
import random
from functools import partial

import numpy as np
import paddle
from paddle import nn

import trainer_plugins
from tests.support import Calls, array, make_trainer, outcome

EVENTS = [
    *("on_train_begin", "on_epoch_begin", "on_step_begin", "on_substep_end", "on_optimizer_begin", "on_optimizer_end"),
    *("on_step_end", "on_log", "on_evaluate", "on_save", "on_epoch_end", "forward"),
]


class Network(nn.Layer):
    def __init__(self):
        paddle.seed(7)
        super().__init__()
        self.embedding, self.hidden, self.head = nn.Embedding(64, 9), nn.Linear(9, 11), nn.Linear(11, 64)
        self.in_forward = None

    def forward(self, input_ids, labels):
        if self.in_forward and self.training:
            self.in_forward()
        logits = self.head(self.hidden(self.embedding(input_ids)).tanh())
        return nn.functional.cross_entropy(logits, labels), logits


def gradients(model):
    return [param.grad for param in model.parameters() if param.grad is not None]


def moments(optimizer, name="moment1"):
    return [value for key, value in optimizer.state_dict().items() if name in key]


def length(values):
    return float(np.sqrt(sum(np.square(array(value)).sum() for value in values)))


def scale_gradients(model, _):
    for param in model.parameters():
        if param.grad is not None:
            param.grad.scale_(0.5)


def replace_gradient(model, _):
    if (param := model.parameters()[1]).grad is not None:
        param.grad = param.grad.tanh() * 3


def set_gradient(model, _):
    if (gradient := model.parameters()[3].grad) is not None:
        gradient.set_value(gradient.numpy()[::-1].copy())


def clip_gradients(model, _):
    if gradients(model):
        return float(nn.utils.clip_grad_norm_(model.parameters(), 0.05))


def write_through_view(model, _):
    row = model.parameters()[0][3]
    model.head.weight.numpy()  # another touch comes between
    row.add_(paddle.ones([9]) / 8)


def use_whole(model, _):
    params = model.parameters()
    with trainer_plugins.whole(params):
        paddle.assign(paddle.sin(params[1]), params[1])


def zero_moments(_, optimizer):
    for value in moments(optimizer):
        value.set_value(np.zeros(value.shape, "float32"))


def replace_moment(model, optimizer):
    table, name = optimizer._accumulators.get("moment2", {}), model.parameters()[1].name
    if name in table:
        key, table[name] = table[name].name, table[name].abs() + 0.01
        table[name].name = key


def reload_state(_, optimizer):
    if moments(optimizer):
        optimizer.set_state_dict(copy.deepcopy(optimizer.state_dict()))


def use_copy(model, _):
    hook, model.in_forward = model.in_forward, None
    twin = copy.deepcopy(model)
    model.in_forward = hook
    twin.clear_gradients()
    twin.head.weight.zero_()
    return length([twin.hidden(twin.embedding.weight)])


# Each takes the model and the optimizer. Those that read return a number.
LINEAR_IN_GRADIENTS = {
    "scale gradients": scale_gradients,
    "clear a layer": lambda model, _: model.head.clear_gradients(),
    "release a layer": lambda model, _: model.hidden.clear_gradients(False),
    "clear the model": lambda model, _: model.clear_gradients(),
    "clear the optimizer": lambda _, optimizer: optimizer.clear_grad(),
}
OTHERS_ON_GRADIENTS = {
    "read gradients": lambda model, _: length(p.grad for p in model.parameters() if p.grad is not None),
    "hold gradients": lambda model, _: length(gradients(model)),
    "replace a gradient": replace_gradient,
    "set a gradient": set_gradient,
    "clip gradients": clip_gradients,
}
ON_WEIGHTS = {
    "read weights": lambda model, _: length(model.parameters()),
    "read a state dict": lambda model, _: sum(float(paddle.sum(v * v)) for v in model.state_dict().values()),
    "read attributes": lambda model, _: length([paddle.matmul(model.hidden.weight, model.head.weight)]),
    "set a weight": lambda model, _: (p := model.parameters()[1]).set_value(p.numpy() * 0.9),
    "copy a weight": lambda model, _: (p := model.parameters()[2]).copy_(p + 0.1, False),
    "clamp weights": lambda model, _: [param.clip_(-0.3, 0.3) for param in model.parameters()],
    "write through data": lambda model, _: model.parameters()[3].data.scale_(1.1),
    "write through a view": write_through_view,
    "initialize": lambda model, _: nn.initializer.Constant(0.1)(model.head.bias),
    "load weights": lambda model, _: model.set_state_dict({k: v * 0.95 for k, v in model.state_dict().items()}),
    "whole": use_whole,
    "deep copy": use_copy,
}
ON_STATE = {
    "read state": lambda _, optimizer: length(moments(optimizer, "moment")),
    "zero moments": zero_moments,
    "scale moments": lambda _, optimizer: [value.scale_(0.5) for value in moments(optimizer, "moment2")],
    "replace a moment": replace_moment,
    "reload state": reload_state,
}
ACTIONS = LINEAR_IN_GRADIENTS | OTHERS_ON_GRADIENTS | ON_WEIGHTS | ON_STATE


def random_script(seed, local_gradients=True):
    """Moments and actions. Without `local_gradients`, none depends on a rank's own gradient under `no_sync`."""
    draw = random.Random(seed)
    script = [("on_optimizer_begin", draw.choice(list(LINEAR_IN_GRADIENTS | OTHERS_ON_GRADIENTS)))]
    for event in [*draw.sample(EVENTS, 4), EVENTS[seed % len(EVENTS)]]:
        is_local = event in ("on_substep_end", "forward") and not local_gradients
        script.append(
            (event, draw.choice([name for name in ACTIONS if not (is_local and name in OTHERS_ON_GRADIENTS)]))
        )
    return script


def run(script, folder, **flags):
    """The weights and state, and whatever the script has read."""
    readings = []

    def act(event, **_):
        with paddle.no_grad():
            for action in (ACTIONS.get(action, action) for moment, action in script if moment == event):
                if isinstance(found := action(trainer.model, trainer.optimizer), float):
                    readings.append(found)

    settings = {
        **{"gradient_accumulation_steps": 2, "adam_epsilon": 1e-3, "learning_rate": 0.02, "optimizer_bucket_mb": 0.001},
        **{
            "logging_steps": 2,
            "evaluation_strategy": "steps",
            "eval_steps": 3,
            "save_strategy": "steps",
            "save_steps": 3,
        },
        **flags,
    }
    trainer = make_trainer(folder, Network, [Calls(**{event: partial(act, event) for event in EVENTS})], **settings)
    trainer.model.in_forward = partial(act, "forward")
    trainer.train()
    return outcome(trainer) | {"readings": np.array(readings)}


def keeps_gradients(folder, takes, reads, forms=("handle", "detached", "view"), **flags):
    """Takes gradients at one event, and reads them all at each of `reads` from then on. A read that raises is NaN."""
    kept, seen = [], []
    makers = {"handle": lambda g: g, "detached": lambda g: g.detach(), "view": lambda g: g[1:]}

    def read(gradient):
        try:
            return float(np.abs(gradient.numpy().astype("float64")).sum())
        except (ValueError, RuntimeError):
            return np.nan

    def act(event, model, **_):
        params = [model.embedding.weight, model.hidden.weight, model.head.weight]
        found = [getattr(param, "main_grad", param.grad) for param in params] if event == takes else []
        kept.extend(makers[form](one) for form, one in zip(forms, found, strict=False) if one is not None)
        del found
        seen.extend(map(read, kept) if event in reads else ())

    callback = Calls(**{event: partial(act, event) for event in {takes, *reads}})
    settings = {"gradient_accumulation_steps": 2, "max_steps": 3, "adam_epsilon": 1e-3, "max_grad_norm": 0.1, **flags}
    trainer = make_trainer(folder, Network, [callback], **settings)
    trainer.train()
    return outcome(trainer), np.array([*seen, *map(read, kept)])
