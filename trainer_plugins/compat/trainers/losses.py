"""The names that the trainers give to what lies between a model's output layer and its loss."""

import sys
from collections.abc import Callable
from typing import Any

from paddle.nn import Layer

from trainer_plugins.compat import names
from trainer_plugins.compat.trainers.trainer_types import AnyTrainer
from trainer_plugins.foundation.patches import Patches, unpatched

# Layers that return what the layer in this attribute returns, unread.
WRAPPERS = {
    "DataParallel": "_layers",
    "ShardingParallel": "_layers",
    "MixPrecisionLayer": "_layers",
    "LoRAModel": "model",
    "PrefixModelForCausalLM": "model",
}
# The methods of a trainer that see logits, each with the stock classes whose version can take lazy ones.
LOSS_METHODS = {
    "compute_loss": ("Trainer", "DPOTrainer", "KTOTrainer"),
    "get_batch_metrics": ("DPOTrainer", "KTOTrainer"),
}
PREDICTION_METHODS = {**LOSS_METHODS, "prediction_step": ("Trainer", "SFTTrainer", "DPOTrainer", "KTOTrainer")}
GATHERING_METHODS = {"_pad_across_processes": ("Trainer",), "_nested_gather": ("Trainer",)}

_OWN_WAYS = ("use_fused_head_and_loss_fn", "use_sparse_head_and_loss_fn", "use_fused_linear_cross_entropy")
_SWITCHES = ("sequence_parallel", "final_logit_softcapping")
_DEGREES = (
    *(f"{kind}_parallel_degree" for kind in ("tensor", "pipeline", "sep", "context")),
    *(f"{kind}_parallel_size" for kind in ("tensor_model", "pipeline_model", "sep", "context")),
)


def has_own_way(config: object) -> bool:
    """Whether one of the trainers' own ways to do without the logits is on."""
    return any(getattr(config, name, False) for name in _OWN_WAYS)


def setting_against_pieces(config: object) -> str | None:
    """`config` is a model's, or the trainer's arguments."""
    found = [name for name in _SWITCHES if getattr(config, name, None)]
    return next(iter(found + [name for name in _DEGREES if (getattr(config, name, 1) or 1) > 1]), None)


def is_unusual_head(head: Layer) -> bool:
    """Whether its call sets attributes or weights, or goes through an operator of its own."""
    own = vars(head)
    is_waiting = own.get("pissa") and not own.get("apply_pissa")
    return bool(is_waiting or any(map(own.get, ("use_mora", "use_quick_lora", "xpu_parallel_matmul"))))


def has_adapters_off(head: Layer) -> bool:
    return bool(vars(head).get("disable_lora"))


def looks_for_unused_weights(wrapper: Layer) -> bool:
    """Its reducer does in the first pass even if it was not asked to, by following the graph of the outputs."""
    return "_reducer" in vars(wrapper) and wrapper.grad_need_sync


def outer_criteria(trainer: AnyTrainer) -> list[object]:
    """Those that the trainer itself calls."""
    preferring = [one for name in ("dpo_criterion", "kto_criterion") if (one := vars(trainer).get(name)) is not None]
    return preferring or ([] if trainer.criterion is None else [trainer.criterion])


def filters_tokens(criterion: object) -> bool:
    """Whether it passes the logits to `paddle.gather`."""
    return bool(getattr(criterion, "use_filtered_label_loss", False))


def reference_of(trainer: AnyTrainer) -> Layer | None:
    """The reference of a preference trainer, as that calls it."""
    return vars(trainer).get("ref_model_wrapped")


def generates(trainer: AnyTrainer) -> bool:
    """Whether its predictions are generated text."""
    return bool(getattr(trainer, "do_generation", False))


def versions_of(trainer: AnyTrainer, name: str) -> list[Any]:
    """Every method of this name that a call may reach, with none of our wrappers."""
    tables = [unpatched(vars(trainer)), *map(vars, type(trainer).__mro__)]
    return [table[name] for table in tables if name in table]


def wrap_savers(patches: Patches, *, recompute: Callable[..., Any], subbatch: Callable[..., Any]) -> None:
    """The two functions with which paddleformers' criterion saves memory, as its modules know them."""
    for module in filter(None, map(sys.modules.get, names.FORMERS_LOSS_MODULES)):
        for name, wrapper in ((names.LOSS_RECOMPUTE, recompute), (names.LOSS_SUBBATCH, subbatch)):
            if name in vars(module):
                patches.wrap(module, name, wrapper)


def wrap_joining(patches: Patches, wrapper: Callable[..., Any]) -> None:
    """The function with which an evaluation pads one batch's tensor and appends it to those before."""
    for module in filter(None, map(sys.modules.get, names.JOINING_MODULES)):
        patches.wrap(module, names.JOINER, wrapper)
