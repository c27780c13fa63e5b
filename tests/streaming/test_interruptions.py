"""An exception at any point of a step arrives, updates nothing, and leaves a process and a model that train."""

import random
import sys
import traceback
from functools import partial

import paddle
import pytest
from paddlenlp.trainer import Trainer as StockTrainer

import trainer_plugins
from tests.support import Tokens, assert_close, make_trainer, weights
from tests.support.streaming import STREAMED, Network

pytestmark = pytest.mark.usefixtures("lazy_device")
FLAGS = {
    "streamed": STREAMED | {"optimizer_bucket_mb": 0.01},
    "activations": {"offload_activations": True},
    "gradients": {"offload_gradients": True, "optimizer_bucket_mb": 0.05},
    "flat": {"flatten_param_grads": True},
}
STRIKES = 24
JOB = {"max_steps": 2, "gradient_accumulation_steps": 2, "lr_scheduler_type": "constant", "adam_epsilon": 1e-3}


class Striking(trainer_plugins.Trainer):
    """Raises where Python runs a signal's handler: as a function begins, and after a built-in one has returned."""

    error, place, places = None, -1, 0

    def training_step(self, model, inputs):
        if self.state.global_step == 1:
            sys.setprofile(self.count)
        try:
            return super().training_step(model, inputs)
        finally:
            sys.setprofile(None)

    def count(self, frame, event, _):
        if event in ("call", "c_return") and frame.f_globals["__name__"].startswith(("trainer_plugins", "weakref")):
            self.places += 1
            if self.places == self.place:
                self.was_prefetching = any(one.f_code.co_name == "_prefetch" for one, _ in traceback.walk_stack(frame))
                raise self.error


def trainer_of(folder, model, trainer_class, **flags):
    trainer = make_trainer(folder, model, trainer_class=trainer_class, **JOB | flags)
    trainer.train_dataset = Tokens(length=24)
    return trainer


def weights_after(folder, model, trainer_class, **flags):
    trainer = trainer_of(folder, model, trainer_class, **flags)
    trainer.train()
    return weights(trainer.model)


@pytest.mark.parametrize("mode", FLAGS)
def test_a_strike_at_a_random_point(tmp_path, mode):
    stock = trainer_of(tmp_path, Network, StockTrainer, max_steps=1)
    stock.train()
    before = weights(stock.model)
    after_more = weights_after(tmp_path, lambda: stock.model, StockTrainer, max_steps=1)
    unstruck = trainer_of(tmp_path, Network, Striking, **FLAGS[mode])
    unstruck.train()
    for number, place in enumerate(random.Random(0).sample(range(1, unstruck.places), STRIKES)):
        trainer = trainer_of(tmp_path, Network, Striking, **FLAGS[mode])
        trainer.error, trainer.place = (KeyboardInterrupt, MemoryError)[number % 2], place
        print(mode, place, trainer.error)
        try:
            trainer.train()
        except trainer.error:
            assert paddle.is_grad_enabled()
        else:  # a fetch ahead of need that finds no room waits until it is needed
            assert trainer.error is MemoryError and trainer.was_prefetching
            assert_close(weights(trainer.model), weights(unstruck.model), 0)
            continue
        assert_close(weights(trainer.model), before)
        again = partial(getattr, trainer, "model")
        assert_close(weights_after(tmp_path, again, trainer_plugins.Trainer, max_steps=1, **FLAGS[mode]), after_more)
