"""The stock models whose own code can take lazy logits, and whether anything else would want the real ones."""

from paddle.nn import Layer

from trainer_plugins.compat.paddle import layers
from trainer_plugins.runtime import stock_layers

# The path of the output layer, by the name of the model's class.
HEADS = {"LlamaForCausalLM": "lm_head"}


def head_of(model: Layer) -> Layer | None:
    found = (layer for layer in layers.eager_layers(model) if type(layer).__name__ in HEADS)
    return next((getattr(one, HEADS[type(one).__name__]) for one in found if stock_layers.is_stock(one)), None)
