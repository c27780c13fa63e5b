"""Runs of either trainer. Every comparison is with that trainer's stock classes."""

from contextlib import nullcontext
from importlib import import_module
from unittest.mock import patch

import numpy as np

from tests.pairings import installed
from trainer_plugins.compat.trainers import packages

if len(installed.TRAINERS) == 2:
    # paddlenlp imports a function that paddleformers' aistudio-sdk has moved. Without it only paddleformers imports.
    import_module("aistudio_sdk.hub").download = import_module("aistudio_sdk.file_download").model_file_download

import paddle

MODULES = {"paddlenlp": "trainer_plugins.nlp", "paddleformers": "trainer_plugins.formers"}
FORMATS = {
    "paddlenlp": {"default": {}, "unified": {"unified_checkpoint": True}},
    "paddleformers": {
        "default": {"load_via_cpu": False},  # on several ranks, loading by way of the CPU calls `Tensor.cuda`
        "unified": {"save_checkpoint_format": "unified_checkpoint", "load_checkpoint_format": "unified_checkpoint"},
    },
}


def ours(package):
    return import_module(MODULES[package])


def stock(package):
    return packages.load(package)


class Tokens(paddle.io.Dataset):
    rows = np.random.default_rng(0).integers(1, 64, (48, 5))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"input_ids": self.rows[index, :-1], "labels": self.rows[index, 1:]}


def llama(package):
    models = import_module(f"{package}.transformers")
    config = models.LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=44, num_hidden_layers=1, num_attention_heads=4
    )
    config.fuse_rms_norm = False  # the CPU has no kernel for it
    paddle.utils.unique_name.switch()
    paddle.seed(7)
    return models.LlamaForCausalLM(config)


def make_trainer(package, folder, flags=None, callbacks=(), optimizer=None, plain=False, model=None, **settings):
    """Without `flags` it is made of stock classes only. With `plain`, the stock trainer gets our arguments."""
    classes = stock(package) if flags is None else ours(package)
    args = classes.TrainingArguments(
        **{
            "output_dir": str(folder),
            "device": paddle.get_device().split(":")[0],
            "max_steps": 4,
            "learning_rate": 1e-3,
            "weight_decay": 0.1,
            "per_device_train_batch_size": 1,
            "amp_master_grad": False,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
            **({} if flags is None else {"optimizer_bucket_mb": 0.004, **flags}),
            **settings,
        }
    )

    class InOrder((stock(package) if plain else classes).Trainer):
        def _get_train_sampler(self):
            size, ranks, rank = args.per_device_train_batch_size, args.dataset_world_size, args.dataset_rank
            return paddle.io.DistributedBatchSampler(self.train_dataset, size, num_replicas=ranks, rank=rank)

    model, optimizers = model or llama(package), (None, None)
    if optimizer:
        schedule = paddle.optimizer.lr.ExponentialDecay(0.05, 0.9)
        optimizers = (optimizer(schedule, parameters=model.parameters()), schedule)
    return InOrder(
        model=model,
        args=args,
        train_dataset=Tokens(),
        eval_dataset=paddle.io.Subset(Tokens(), [0, 1]),
        callbacks=list(callbacks),
        optimizers=optimizers,
    )


def train(package, folder, flags=None, resume=None, **settings):
    trainer = make_trainer(package, folder, flags, **settings)
    # paddleformers synchronizes the device when it accumulates, which Paddle refuses for the CPU.
    with patch("paddle.device.synchronize") if paddle.get_device() == "cpu" else nullcontext():
        trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


def start_fleet():
    """The stock trainer of paddleformers resumes its default format only once fleet has been started."""
    if getattr(paddle.distributed.fleet.fleet, "_hcg", None) is None:
        paddle.distributed.fleet.init(is_collective=True)


def arrays(state_dict):
    return {key: np.array(value.cpu()) for key, value in state_dict.items() if isinstance(value, paddle.Tensor)}


def weights(trainer):
    return arrays(trainer.model.state_dict())


def outcome(trainer):
    return weights(trainer) | arrays(trainer.optimizer.state_dict())


def assert_close(found, expected, tolerance=1e-5):
    """Each tensor is within `tolerance` of its counterpart, relative to that one's norm."""
    assert expected
    assert found.keys() == expected.keys()
    for name, wanted in expected.items():
        assert (found[name].shape, found[name].dtype) == (wanted.shape, wanted.dtype), name
        assert np.linalg.norm(found[name] - wanted) <= tolerance * np.linalg.norm(wanted), name
