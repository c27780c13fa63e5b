"""The device's peak for one long row a step, in bf16 O2 and with flash attention."""

import math
import os
from contextlib import nullcontext
from functools import partial
from unittest import mock

from paddlenlp.peft import LoRAConfig, LoRAModel

from tests import emulated_device as emu
from tests.support import Tokens, default_dtype, llama, make_trainer
from trainer_plugins import on_host

OFFLOADED = {"offload_parameters": True, "offload_activations": True, "optimizer_bucket_mb": 1}


def without_masks():
    """Otherwise PaddleNLP builds a mask with an element for each pair of tokens, even for flash attention."""
    return mock.patch.dict(os.environ, USE_CASUAL_MASK="True")


def built(size, tokens, lora_rank, hosted):
    with default_dtype("bfloat16"), on_host() if hosted else nullcontext():
        model = llama(size, max_position_embeddings=tokens, use_flash_attention=True)
        if lora_rank:
            model = LoRAModel(model, LoRAConfig(target_modules=[".*_proj"], r=lora_rank, dtype="bfloat16"))
            model.mark_only_lora_as_trainable()
    return model


def peak_bytes(folder, size, tokens, cap=None, lora_rank=None, steps=1, **flags):
    """`cap` is what the job may use. Neither it nor the peak counts the tensors that exist already."""
    with without_masks(), emu.capped(emu.release_cache() + cap) if cap else nullcontext():
        emu.reset_peak()
        before = emu.live_bytes()
        model = partial(built, size, tokens, lora_rank, flags.get("offload_parameters"))
        trainer = make_trainer(folder, model, max_steps=steps, bf16=True, fp16_opt_level="O2", **flags)
        trainer.train_dataset = Tokens(steps, tokens)
        emu.reset_peak()
        assert math.isfinite(trainer.train().training_loss)
    return emu.peak_bytes() - before
