"""The stock models and criteria whose own code can take lazy logits.

To add one, follow its logits from the output layer to `cross_entropy`. They may meet methods, and the functions that
its entry names, but no arithmetic. Then add it to `tests/converters/test_families.py`.
"""

from typing import NamedTuple

from paddle.nn import Layer


class Family(NamedTuple):
    head: str = "lm_head"  # the path of the output layer
    functions: tuple[str, ...] = ()  # of `paddle`, which get the logits
    swaps_axes: bool = False  # see `LazyLogits.of`


# By package, and by the name of the class without "ForCausalLM".
_FAMILIES = {
    "paddlenlp": {
        "Bloom": Family(),
        "ChatGLM": Family(),
        "ChatGLMv2": Family("chatglm_v2.output_layer", swaps_axes=True),
        "CodeGen": Family(functions=("cast",)),
        "DeepseekV2": Family(),
        "DeepseekV3": Family(),
        "Gemma": Family(),
        "GPT": Family(),
        "GPTJ": Family(),
        "Jamba": Family(),
        "Llama": Family(),
        "Mamba": Family(),
        "Mistral": Family(),
        "Mixtral": Family(),
        "OPT": Family(),
        "QWen": Family(),
        "Qwen2": Family(),
        "Qwen2Moe": Family(),
        "RW": Family(),
        "Yuan": Family(functions=("reshape",)),
    },
    "paddleformers": {
        "DeepseekV3": Family(),
        "Ernie4_5": Family(),
        "Ernie4_5_Moe": Family(),
        "Gemma3": Family(),
        "Glm4MoeDeprecated": Family(),
        "GptOss": Family(),
        "Llama": Family(),
        "Phi3": Family(),
        "Qwen2Deprecated": Family(),
        "Qwen2MoeDeprecated": Family(),
        "Qwen3Deprecated": Family(),
        "Qwen3MoeDeprecated": Family(),
        "Qwen3Next": Family(),
    },
}
_CRITERIA = {
    "paddle": {"CrossEntropyLoss"},
    "paddlenlp": {"DPOCriterion", "KTOCriterion", *(f"{name}PretrainingCriterion" for name in _FAMILIES["paddlenlp"])},
    "paddleformers": {"CriterionLayer"},
}
_CAUSAL = "ForCausalLM"


def is_causal(layer: Layer) -> bool:
    return any(_CAUSAL in kind.__name__ for kind in type(layer).__mro__)


def family_of(model: Layer) -> Family | None:
    package, name = stock_name(model)
    return _FAMILIES.get(package, {}).get(name.replace(_CAUSAL, "")) if _CAUSAL in name else None


def head_of(model: Layer) -> Layer | None:
    """None too where a family's output layer is a plain function, as in a tied Mamba."""
    family, found = family_of(model), model
    for name in family.head.split(".") if family else ():
        found = getattr(found, name, None)
    return found if family and isinstance(found, Layer) else None


def is_known_criterion(layer: Layer) -> bool:
    package, name = stock_name(layer)
    return name in _CRITERIA.get(package, ())


def stock_name(layer: Layer) -> tuple[str, str]:
    """The package and the name of its nearest class that is not the user's."""
    found = ((kind.__module__.partition(".")[0], kind.__name__) for kind in type(layer).__mro__)
    return next(one for one in found if one[0] in _CRITERIA)
