"""A method that we wrap still says of itself what it did: trainers choose its arguments by that."""

import functools
import inspect

import pytest
from paddlenlp.trainer import Trainer as StockTrainer

import trainer_plugins
from tests.support import Calls, make_trainer
from trainer_plugins.foundation.patches import Patches, is_foreign


def described(owner):
    """Each method's name, signature and documentation."""
    found = {}
    for name in dir(owner):
        if not isinstance(inspect.getattr_static(owner, name, None), property) and not name.startswith("__"):
            method = getattr(owner, name, None)
            if callable(method) and hasattr(method, "__code__"):
                found[name] = method.__name__, inspect.signature(method), method.__doc__
    return found


@pytest.mark.parametrize("flag", ["offload_auto", "flatten_param_grads"])
def test_every_method_keeps_its_name_and_signature(npu, tmp_path, flag):
    def during_training(**settings):
        def look(model, optimizer, **_):
            seen[:] = map(described, [trainer, optimizer, *model.sublayers(include_self=True)])

        seen = []
        trainer = make_trainer(tmp_path, callbacks=[Calls(on_optimizer_begin=look)], max_steps=1, **settings)
        trainer.train()
        return seen

    for ours, stock in zip(during_training(**{flag: True}), during_training(trainer_class=StockTrainer), strict=True):
        assert stock
        assert {name: ours.get(name) for name in stock if name != "_get_train_sampler"}.items() <= stock.items()


def test_the_trainer_passes_step_control(tmp_path):
    class Recording(trainer_plugins.Trainer):
        def training_step(self, model, inputs, step_control=None):
            seen.append(step_control)
            return super().training_step(model, inputs)

    seen = []
    flags = {"max_steps": 2, "gradient_accumulation_steps": 2, "offload_optimizer": True}
    make_trainer(tmp_path, trainer_class=Recording, **flags).train()
    assert seen == [0, 1, 0, 1]


class Marked:
    def method(self):
        return "own"

    method.mark = 3


def test_attributes_show_through():
    owner = Marked()
    Patches().wrap(owner, "method", lambda original: original() + " wrapped")
    assert (owner.method(), owner.method.mark, owner.method.__self__) == ("own wrapped", 3, owner)


def test_a_wrapper_around_ours_is_foreign_and_outlasts_it():
    owner, patches = Marked(), Patches()
    patches.wrap(owner, "method", lambda original: original() + " ours")
    assert not is_foreign(owner, "method")
    ours = owner.method
    owner.method = functools.wraps(ours)(lambda: ours() + " theirs")
    assert is_foreign(owner, "method")
    patches.undo()
    assert owner.method() == "own theirs"
