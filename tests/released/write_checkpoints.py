"""Wrote `version_1/`, when run in this folder with commit eff5da6 installed. A new format gets a folder of its own."""

import paddle

from tests.support import llama, train

SIZE = {"vocab_size": 64, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
FORMS = {"plain": {}, "unified": {"unified_checkpoint": True}}
JOB = {"model": lambda: llama(SIZE), "fp16": True, "fp16_opt_level": "O2", "scale_loss": 64.0, "logging_dir": "logs"}

if __name__ == "__main__":
    paddle.set_device("npu")
    for name, form in FORMS.items():
        train(f"version_1/{name}", offload_optimizer=True, save_strategy="steps", save_steps=3, **JOB, **form)
