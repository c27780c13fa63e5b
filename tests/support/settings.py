"""The trainer's own settings that every flag has to work with, and the tolerance of each."""

from tests.support import partly_frozen

BF16 = {"bf16": True, "fp16_opt_level": "O2"}
FP16 = {"fp16": True, "fp16_opt_level": "O2"}
OVERFLOWING = {"scale_loss": 2.0**19, "max_steps": 8}
# A weight that rounds the other way changes the next gradients, so half precision cannot agree to fp32's digits.
HALF = 2e-2
SETTINGS = {
    "fp32": ({}, 1e-5),
    "accumulation and recompute": ({"gradient_accumulation_steps": 3, "recompute": True}, 1e-5),
    "released gradients": ({"release_grads": True, "max_grad_norm": 0}, 1e-5),
    "frozen, tied and unused": ({"model": partly_frozen}, 1e-5),
    "evaluation": ({"evaluation_strategy": "steps", "eval_steps": 2}, 1e-5),
    "bf16 O1": ({"bf16": True}, HALF),
    "bf16 O2": (BF16, HALF),
    "bf16 master gradients": ({**BF16, "amp_master_grad": True, "gradient_accumulation_steps": 2}, HALF),
    "fp16 O1": ({"fp16": True, **OVERFLOWING}, HALF),
    "fp16 O2": ({**FP16, **OVERFLOWING}, HALF),
}
