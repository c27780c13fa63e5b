"""Shows whether an output layer has really run in pieces."""

from trainer_plugins.converters.token_losses import Logits
from trainer_plugins.planning import pieces


def watch_pieces(monkeypatch, tokens=5):
    """Makes pieces small. The list gets "pieces" for each loss in pieces, and "whole" for lazy logits made whole."""

    def noting(word, original):
        return lambda *args, **kwargs: seen.append(word) or original(*args, **kwargs)

    seen = []
    monkeypatch.setattr(pieces, "loss_tokens", lambda *_: tokens)
    monkeypatch.setattr(Logits, "_in_pieces", noting("pieces", Logits._in_pieces))
    monkeypatch.setattr(Logits, "whole", noting("whole", Logits.whole))
    return seen


def without_key_biases(model):
    """Freezes them. The softmax ignores them, so their gradients are only rounding, which no two runs share."""
    for name, param in model.named_parameters():
        param.stop_gradient = param.stop_gradient or name.endswith("k_proj.bias")
    return model
