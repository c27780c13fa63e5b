"""Decides for each batch whether a trainer's output layers give lazy logits, and says what it costs if they cannot."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import FrameType
from typing import Any

from paddle.nn import Layer

from trainer_plugins.compat.paddle import callers, layers, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.compat.trainers import losses
from trainer_plugins.compat.trainers.trainer_types import AnyTrainer
from trainer_plugins.converters import families, lazy_functions
from trainer_plugins.converters.deferral import deferred, deferring
from trainer_plugins.converters.lazy_logits import LazyLogits
from trainer_plugins.converters.logit_readers import Route
from trainer_plugins.converters.sizes import Sizes
from trainer_plugins.converters.token_losses import Logits
from trainer_plugins.foundation.log import logger, size_text
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.hooks import layer_hooks
from trainer_plugins.planning.pieces import LOGIT_BYTES
from trainer_plugins.training import trainer_code


class LazyHeads:
    def __init__(self, trainer: AnyTrainer, models: Sequence[Layer], sizes: Sizes, patches: Patches) -> None:
        self._trainer, self._sizes = trainer, sizes
        self._said: set[str] = set()
        self._heads: set[Layer] = set()
        found = [layer for model in models for layer in layers.eager_layers(model)]
        causal = [layer for layer in found if families.is_causal(layer)]
        self._config = getattr(causal[-1], "config", None) if causal else None
        for model in causal:
            family, head = families.family_of(model), families.head_of(model)
            if family and head is not None and head in found and not layers.is_compiled(head):
                self._heads.add(head)
                patches.wrap(head, "forward", partial(self._forward, head, family))
                layer_hooks.keep_copies_plain(head, patches)

    def is_deferring(self) -> bool:
        return not self._heads.isdisjoint(deferred.get())

    def for_loss(self, call: Callable[[], Any], model: Layer | None, inputs: object, returns_outputs: bool) -> Any:
        """Makes a call of `compute_loss`."""
        cause = trainer_code.foreign(self._trainer, losses.LOSS_METHODS) or trainer_code.differentiates(self._trainer)
        if returns_outputs:
            cause = cause or "the caller of compute_loss asks for the outputs"
        if not (losses.outer_criteria(self._trainer) or _entry(inputs, "labels") is not None):
            cause = cause or "the batch has no labels"
        return self._run(call, model, inputs, cause)

    def for_prediction(self, call: Callable[[], Any], model: Layer | None, inputs: object) -> Any:
        """Makes a call of `prediction_step`, whose result may have lazy logits."""
        return self._run(call, model, inputs, trainer_code.foreign(self._trainer, losses.PREDICTION_METHODS))

    def _run(self, call: Callable[[], Any], model: Layer | None, inputs: object, cause: str | None) -> Any:
        if self._config is None or model is None or losses.has_own_way(self._config):
            return call()
        outer, reference = losses.outer_criteria(self._trainer), losses.reference_of(self._trainer)
        heads: list[Layer] = []
        functions: set[str] = set()
        for route in map(Route.of, [model] if reference is None else [model, reference]):
            head, family = families.head_of(route.model), families.family_of(route.model)
            if obstacle := cause or self._obstacle() or route.obstacle(outer):
                self._say_cost(obstacle, _entry(inputs, "input_ids"))
            elif family and head in self._heads:
                heads.append(head)
                functions.update(family.functions)
                if any(map(losses.filters_tokens, outer or [getattr(route.model, "criterion", None)])):
                    functions.add("gather")
        if not heads:
            return call()
        with deferring(heads), lazy_functions.swapped(functions):
            return call()

    def _obstacle(self) -> str | None:
        args = self._trainer.args
        setting = "past_index" if args.past_index >= 0 else losses.setting_against_pieces(args)
        return setting and f"the trainer has {setting}"

    def _forward(
        self, head: Layer, family: families.Family, original: Callable[..., Any], /, *inputs: Any, **options: Any
    ) -> Any:
        if head not in deferred.get():
            return original(*inputs, **options)
        hidden = inputs[0] if inputs else None
        hidden = hidden.get("last_hidden_state") if isinstance(hidden, Mapping) else hidden  # OPT passes all outputs
        if isinstance(hidden, Tensor) and _is_for_stock_code(sys._getframe()):
            if not losses.has_adapters_off(head):
                named = dict(zip(list(inspect.signature(original).parameters)[1:], inputs[1:], strict=False))
                source = Logits(head, hidden, named | options, self._sizes)
                return LazyLogits.of(source, self._say_pieces, swaps_axes=family.swaps_axes)
            # By the time of the loss they are on again.
            self._say_cost("the output layer has adapters, which are off for the reference", hidden[..., 0])
        with deferring(()):
            return head(*inputs, **options)

    def _say_pieces(self) -> None:
        self._say("", "the output layer and the loss run in pieces of tokens, so the logits never exist whole.")

    def _say_cost(self, cause: str, tokens: object) -> None:
        if cause not in self._said:
            words = getattr(self._config, "vocab_size", None) or getattr(self._config, "padded_vocab_size", 0)
            size = LOGIT_BYTES * words * tensors.count(tokens) if isinstance(tokens, Tensor) else 0
            cost = f" With their loss they take about {size_text(size)} for this batch." if size else ""
            remedy = "A compute_loss of your own can do without them, with trainer_plugins.loss_in_pieces."
            self._say(cause, f"the logits are computed whole, because {cause}.{cost} {remedy}")

    def _say(self, topic: str, line: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            logger.info("--offload_activations: %s", line)


def _entry(inputs: object, key: str) -> object:
    return inputs.get(key) if isinstance(inputs, Mapping) else None


def _is_for_stock_code(frame: FrameType | None) -> bool:
    """The user's hook on a decoder layer may call the output layer too, or the whole model."""
    while frame is not None and frame.f_code is not LazyHeads._run.__code__:
        if not callers.in_library(frame):
            return False
        frame = frame.f_back
    return frame is not None
