"""A Llama that is built on the host, and the host memory that training it takes."""

import tracemalloc
from functools import partial

import numpy as np
from paddlenlp.peft import LoRAConfig, LoRAModel

from tests.support import SMALL, Calls, default_dtype, llama, make_trainer, parameter_count
from trainer_plugins import on_host

JOB = {"bf16": True, "fp16_opt_level": "O2", "optimizer_bucket_mb": 0.25, "max_steps": 2, "offload_parameters": True}


def built(size, lora=False, **config):
    with default_dtype("bfloat16"):
        with on_host():
            model = llama(size, **config)
        if lora:
            model = LoRAModel(model, LoRAConfig(target_modules=[".*q_proj.*"], r=2, dtype="bfloat16"))
            model.mark_only_lora_as_trainable()
    return model


def host_bytes(folder, lora=False, **flags):
    """While loading, and afterwards."""

    def note(**_):
        traces = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
        held.append(sum(trace.size for trace in traces.traces))

    held = []
    tracemalloc.start()
    try:
        trainer = make_trainer(folder, partial(built, SMALL, lora), [Calls(on_step_end=note)], **JOB | flags)
        note()
        trainer.train()
    finally:
        tracemalloc.stop()
    print(lora, flags, figures := (held[0] / parameter_count(trainer.model), held[-1] / parameter_count(trainer.model)))
    return figures
