"""Jobs whose need of device memory jumps, at places and by amounts that no batch shows."""

import random
from functools import partial

import paddle
from paddlenlp.peft import LoRAConfig, LoRAModel

from tests.support import Calls, default_dtype, make_trainer
from tests.support.caps import built, rows

MIB = 2**20
SIZE = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 344, "num_hidden_layers": 4}  # 12.3 MiB in training
STEPS = 5
EVENTS = ("on_step_begin", "on_optimizer_begin", "on_step_end", "on_prediction_step", "on_evaluate", "on_save")
PLACES = ("forward", "backward", "held", *EVENTS)


class Jumps:
    """Takes `sizes[step, place]` bytes for a moment. What is "held" stays through the whole step, update included."""

    def __init__(self, sizes):
        self.sizes, self.step, self.held, self.events = sizes, 0, None, []

    @classmethod
    def seeded(cls, seed, most, count=6):
        chance = random.Random(seed)
        moments = [(chance.randrange(1, STEPS), chance.choice(PLACES)) for _ in range(count)]
        held = {step for step, place in moments if place == "held"}
        sizes = {(step, place): int(most * chance.uniform(0.7, 1)) for step, place in moments}
        return cls({moment: size for moment, size in sizes.items() if moment[0] not in held or moment[1] == "held"})

    def take(self, place):
        return paddle.empty([self.sizes.get((self.step, place), 1)], "uint8")

    def callback(self):
        def hear(event, state, **_):
            self.events.append(event)
            if event == "on_step_begin":
                self.step, self.held = state.global_step, None
                self.held = self.take("held")
            self.take(event)

        return Calls(**{event: partial(hear, event) for event in EVENTS})

    def put_in(self, layer):
        take = self.take

        class Takes(paddle.autograd.PyLayer):
            @staticmethod
            def forward(context, hidden):
                take("forward")
                return hidden.clone()

            @staticmethod
            def backward(context, gradient):
                take("backward")
                return gradient

        layer.register_forward_post_hook(lambda _, __, output: Takes.apply(output))


def jumping(folder, jumps, dtype="float32", *, lora=False, resume=None, callbacks=(), **flags):
    """With no flag of ours, it is the stock run."""

    def model():
        network = built(SIZE, dtype, hosted=any(name.startswith("offload") for name in flags))
        jumps.put_in(network.llama.layers[2].post_attention_layernorm)
        if lora:
            with default_dtype(dtype):
                network = LoRAModel(network, LoRAConfig(target_modules=[".*q_proj.*"], r=4, dtype=dtype))
            network.mark_only_lora_as_trainable()
        return network

    job = {"max_steps": STEPS, "adam_epsilon": 1e-4, "optimizer_bucket_mb": 0.125, "per_device_eval_batch_size": 1}
    job |= {"evaluation_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    job |= {"bf16": True, "fp16_opt_level": "O2"} if dtype == "bfloat16" else {}
    trainer = make_trainer(folder, model, [jumps.callback(), *callbacks], **job | flags)
    trainer.train_dataset, trainer.eval_dataset = rows([16] * 40, batch=1), rows([16] * 2, batch=1)
    trainer.train(resume and str(resume))
    jumps.held = None
    return trainer
