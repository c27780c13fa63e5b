"""Runs of PaddleNLP's DPO and KTO trainers, and the plain loop that does the same with no trainer."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import paddle
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trl import DPOTrainer, KTOTrainer

import trainer_plugins
from tests.support import TINY, Tokens, llama, make_trainer, weights

SIZE = TINY | {"num_hidden_layers": 1}
BETA, RATE, EPSILON, ROWS, STEPS = 0.1, 1e-3, 1e-3, 2, 2
CONFIG = {"beta": BETA, "label_smoothing": 0.0, "loss_type": "sigmoid", "pref_loss_ratio": 1.0, "sft_loss_ratio": 0.0}
CONFIG |= {"ref_model_update_steps": -1, "reference_free": False, "desirable_weight": 1.0, "undesirable_weight": 1.0}
JOB = {"max_steps": STEPS, "per_device_train_batch_size": ROWS, "per_device_eval_batch_size": ROWS}
JOB |= {"learning_rate": RATE, "adam_epsilon": EPSILON, "lr_scheduler_type": "constant", "max_grad_norm": 0}
JOB |= {"weight_decay": 0, "remove_unused_columns": False}
TRAINING, HELD_OUT = Tokens(16, 12), paddle.io.Subset(Tokens(20, 12), range(16, 20))


def collate(rows):
    """A row is a prompt of 4 tokens and two answers of 4. For KTO, the first is desirable in every other row."""
    ids, position = np.stack([row["input_ids"] for row in rows]), np.arange(12)
    first, second = (np.roll(ids, -1, 1) * (position // 4 == part) for part in (1, 2))
    return {
        "input_ids": ids,
        "position_ids": np.tile(position, (len(ids), 1)),
        "attention_mask": np.ones_like(ids),
        "response_indexs": np.array([[row, 4, 8, 12, row % 2] for row in range(len(ids))]),
        **{"chosen_labels": first, "rejected_labels": second, "response_labels": first, "response_kl_labels": second},
    }


def hosted(build, *args, **options):
    with trainer_plugins.on_host():
        return build(*args, **options)


def policy(size=SIZE, lora=False):
    model = llama(size)
    if lora:
        model = LoRAModel(model, LoRAConfig(target_modules=[".*_proj"], r=2, dtype="float32"))
        model.mark_only_lora_as_trainable()
    return model


def reference(size=SIZE):
    return llama(size, seed=8)  # unlike the policy, so that one cannot pass for the other


def preferring(folder, method, *, lora=False, mixin=True, model=policy, second=reference, config=(), **flags):
    """A trainer that has not trained yet. `method` is "dpo" or "kto"."""
    stock = {"dpo": DPOTrainer, "kto": KTOTrainer}[method]

    class Preferring(*[trainer_plugins.TrainerMixin] * mixin, stock):
        def __init__(self, model, **others):
            others |= {"train_dataset": TRAINING, "eval_dataset": HELD_OUT, "ref_model": None if lora else second()}
            settings = SimpleNamespace(**CONFIG | {"lora": lora} | dict(config))
            super().__init__(model, collate, **{f"{method}_config": settings}, **others)

    return make_trainer(folder, partial(model, lora=lora), trainer_class=Preferring, **JOB | flags)


def result(trainer, resume=None):
    """The weights after training, with the held-out loss then."""
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return {"held-out loss": np.float64(trainer.evaluate()["eval_loss"])} | weights(trainer.model)


def _log_probabilities(model, batch):
    logits = model(batch["input_ids"], position_ids=batch["position_ids"], attention_mask=batch["attention_mask"])[0]
    labels = batch["chosen_labels"] + batch["rejected_labels"]
    each = paddle.nn.functional.log_softmax(logits).take_along_axis(labels.unsqueeze(2), 2).squeeze(2)
    return paddle.stack([each[:, 4:8].sum(1), each[:, 8:].sum(1)])


def _loss(method, model, frozen, rows):
    batch = {key: paddle.to_tensor(value) for key, value in collate(rows).items()}
    first, second = _log_probabilities(model, batch) - _log_probabilities(frozen, batch).detach()
    if method == "dpo":
        return -paddle.nn.functional.log_sigmoid(BETA * (first - second)).mean()
    signs = 2 * batch["response_indexs"][:, 4].astype("float32") - 1
    return (1 - paddle.nn.functional.sigmoid(BETA * signs * (first - second.mean().detach()))).mean()


def plain_loop(method, lora=False, micro_batches=1, size=SIZE):
    """What `result` should give, from the papers' formulas and the stock optimizer."""

    def mean_loss(data, start, count):
        batches = [[data[start + ROWS * n + row] for row in range(ROWS)] for n in range(count)]
        return sum(_loss(method, model, frozen, rows) for rows in batches) / count

    model, frozen = policy(size, lora), llama(size) if lora else reference(size)
    trained = [param for param in model.parameters() if not param.stop_gradient]
    optimizer = paddle.optimizer.AdamW(RATE, epsilon=EPSILON, parameters=trained, weight_decay=0.0)
    for step in range(STEPS):
        mean_loss(TRAINING, step * ROWS * micro_batches, micro_batches).backward()
        optimizer.step()
        optimizer.clear_grad()
    return {"held-out loss": np.float64(mean_loss(HELD_OUT, 0, len(HELD_OUT) // ROWS).item())} | weights(model)
