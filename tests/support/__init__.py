"""Models, data and runs that the tests share. Every comparison is with the real stock trainer or optimizer."""

from contextlib import contextmanager
from functools import partial

import ml_dtypes
import numpy as np
import paddle
from paddlenlp.trainer import TrainerCallback
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

import trainer_plugins

SMALL = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 8}
# Where there is room, level 3 gathers whole layers and two ahead. Those two, in bf16, for each of SMALL's parameters:
LAYERS_AHEAD = 2 * 2 * 0.79 / 6.6
DEEP = SMALL | {"num_hidden_layers": 32}
TINY = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 44, "num_hidden_layers": 2}


def llama(size=TINY, seed=7, **config):
    paddle.seed(seed)
    settings = {"num_attention_heads": 4, "max_position_embeddings": 256, **size, **config}
    return LlamaForCausalLM(LlamaConfig(**settings))


@contextmanager
def default_dtype(dtype):
    paddle.set_default_dtype(dtype)
    try:
        yield
    finally:
        paddle.set_default_dtype("float32")


class Tokens(paddle.io.Dataset):
    def __init__(self, count=48, length=4):
        self.rows = np.random.default_rng(0).integers(1, 64, (count, length + 1))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"input_ids": self.rows[index, :-1], "labels": self.rows[index, 1:]}


class Calls(TrainerCallback):
    """Calls `handlers[event](state=..., model=..., ...)`."""

    def __init__(self, **handlers):
        for event, handler in handlers.items():
            setattr(self, event, partial(self._call, handler))

    def _call(self, handler, args, state, control, **kwargs):
        handler(state=state, control=control, **kwargs)


def in_order(trainer_class):
    """The stock sampler shuffles differently after a resume and on several ranks."""

    class InOrder(trainer_class):
        def _get_train_sampler(self):
            return paddle.io.DistributedBatchSampler(
                self.train_dataset,
                self.args.per_device_train_batch_size,
                num_replicas=self.args.dataset_world_size,
                rank=self.args.dataset_rank,
            )

    return InOrder


def make_trainer(folder, model=llama, callbacks=(), optimizer=None, trainer_class=None, **flags):
    """`model` and `optimizer` are factories, so that parameters get the names that a new process would give them."""
    settings = {
        "device": paddle.get_device().split(":")[0],
        "max_steps": 4,
        "learning_rate": 1e-3,
        "weight_decay": 0.1,
        "per_device_train_batch_size": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "optimizer_bucket_mb": 0.004,
        **flags,
    }
    args = trainer_plugins.TrainingArguments(output_dir=str(folder), **settings)
    paddle.utils.unique_name.switch()
    network = model()
    optimizers = (None, None)
    if optimizer:
        schedule = paddle.optimizer.lr.ExponentialDecay(args.learning_rate, 0.9)
        optimizers = (optimizer(network, schedule), schedule)
    return in_order(trainer_class or trainer_plugins.Trainer)(
        model=network,
        args=args,
        train_dataset=Tokens(),
        eval_dataset=Tokens(2),
        callbacks=list(callbacks),
        optimizers=optimizers,
    )


def train(folder, resume=None, **settings):
    trainer = make_trainer(folder, **settings)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


def array(tensor):
    values = np.array(tensor.detach().cpu())
    return values.view(ml_dtypes.bfloat16).astype(np.float32) if values.dtype == np.uint16 else values


def partly_frozen(**config):
    model = llama(tie_word_embeddings=True, **config)
    model.llama.norm.weight.stop_gradient = True
    model.llama.layers[1].self_attn.o_proj.weight.stop_gradient = True
    model.llama.layers[0].mlp.up_proj.weight.need_clip = False
    model.spare = paddle.nn.Linear(3, 3)
    return model


def weights(model):
    return {name: array(value) for name, value in model.state_dict().items()}


def state(optimizer):
    saved = dict(optimizer.state_dict())
    saved.pop("LR_Scheduler", None)
    masters = {f"master of {name}": value for name, value in saved.pop("master_weights", {}).items()}
    return {name: array(value) for name, value in (saved | masters).items()}


def outcome(trainer):
    return weights(trainer.model) | state(trainer.optimizer)


def assert_close(found, expected, tolerance=1e-5):
    """Each tensor is within `tolerance` of its counterpart, relative to that one's norm."""
    assert expected
    assert found.keys() == expected.keys()
    for name, wanted in expected.items():
        got = found[name]
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), name
        error = np.linalg.norm(got.astype(np.float64) - wanted)
        assert error <= tolerance * np.linalg.norm(wanted.astype(np.float64)), (name, error, np.linalg.norm(wanted))


def assert_as_one_rank(results, expected, tolerance=1e-4):
    assert_close(results[0], expected, tolerance)
    for other in results[1:]:
        assert_close(other, results[0], 0)


def parameter_count(model):
    return sum(int(np.prod(param.shape)) for param in model.parameters())
