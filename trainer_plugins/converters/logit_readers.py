"""Whether any layer, from a model's root down to its output layer and its criterion, needs the real logits."""

import inspect
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import paddle
from paddle.nn import Layer

from trainer_plugins.compat.paddle import callers, layers, modes
from trainer_plugins.compat.trainers import losses
from trainer_plugins.converters import families
from trainer_plugins.foundation.patches import unpatched
from trainer_plugins.hooks import layer_hooks
from trainer_plugins.runtime import stock_layers

_PLAIN_HEAD = re.compile(r".*Head|Linear|LoRALinear")


class Route(NamedTuple):
    """The layers through which logits come out of a model."""

    wrappers: list[Layer]  # the outermost first
    model: Layer

    @staticmethod
    def of(root: Layer) -> "Route":
        wrappers = []
        while (name := losses.WRAPPERS.get(families.stock_name(root)[1])) is not None:
            wrappers.append(root)
            root = getattr(root, name)
        return Route(wrappers, root)

    def obstacle(self, outer_criteria: Sequence[object]) -> str | None:
        """Why they have to be real. `outer_criteria` get what the root returns."""
        return next(self._obstacles(outer_criteria), None)

    def _obstacles(self, outer_criteria: Sequence[object]) -> Iterator[str]:
        name, head = type(self.model).__name__, families.head_of(self.model)
        if any(map(layers.is_compiled, (*self.wrappers, self.model))):
            yield "the model runs under to_static"
        if head is None:
            yield f"it is not known what {name} does with them"
            return
        for layer in (*self.wrappers, self.model, *head.sublayers(include_self=True)):
            if not (stock_layers.is_stock(layer) or self._lends_forward(layer)):
                yield f"{type(layer).__name__} runs your code or hooks"
        if setting := losses.setting_against_pieces(self.model.config):
            yield f"the model has {setting}"
        yield from _of_head(head)
        own = getattr(self.model, "criterion", None)
        for criterion in outer_criteria or ([] if own is None else [own]):
            yield from _of_criterion(criterion)
        if outer_criteria and modes.has_gradients() and any(map(losses.looks_for_unused_weights, self.wrappers)):
            yield "DataParallel has to find the output layer from what the model returns"
        if not _is_stock_function(inspect.unwrap(paddle.nn.functional.cross_entropy)):
            yield "paddle.nn.functional.cross_entropy has been replaced"

    def _lends_forward(self, wrapper: Layer) -> bool:
        """`LoRAModel` takes the bound `forward` of the model for its own."""
        forward, stock = unpatched(vars(wrapper)).get("forward"), type(self.model).forward
        return (
            getattr(forward, "__self__", None) is self.model
            and getattr(forward, "__func__", None) is stock
            and callers.is_framework(type(wrapper).__module__)
            and not layer_hooks.has_foreign(wrapper)
        )


def _of_head(head: Layer) -> Iterator[str]:
    if not _PLAIN_HEAD.fullmatch(families.stock_name(head)[1]) or losses.is_unusual_head(head):
        yield f"this {type(head).__name__} cannot run in pieces"
    if any(getattr(param, "is_distributed", False) or param.is_dist() for param in head.parameters()):
        yield "the output layer is split over ranks"
    if any(isinstance(part, paddle.nn.Dropout) and part.p for part in head.sublayers()):
        yield "the output layer has dropout"


def _of_criterion(criterion: object) -> Iterator[str]:
    if not isinstance(criterion, Layer):
        yield "the criterion is your own"
        return
    for part in criterion.sublayers(include_self=True):
        if not (families.is_known_criterion(part) and stock_layers.is_stock(part) and _has_stock_helpers(part)):
            yield f"the criterion's {type(part).__name__} is unknown, or runs your code or hooks"


def _has_stock_helpers(criterion: Layer) -> bool:
    """A criterion passes the logits on, to its other methods or to a function that it keeps."""
    methods = [one for name, one in vars(type(criterion)).items() if inspect.isfunction(one) and name != "__init__"]
    kept = [one for one in layers.own_attributes(criterion).values() if callable(one)]
    return all(map(_is_stock_function, (*methods, *kept)))


def _is_stock_function(function: object) -> bool:
    return callers.is_framework(getattr(function, "__globals__", {}).get("__name__", ""))
