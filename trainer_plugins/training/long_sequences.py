"""Puts the converters for long sequences on a trainer's models, while it trains or evaluates."""

from collections.abc import Callable
from functools import partial
from typing import Any

from paddle.nn import Layer

from trainer_plugins.compat.paddle import callers
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.compat.trainers.trainer_types import AnyTrainer
from trainer_plugins.converters import families, lazy_logits, token_wise
from trainer_plugins.converters.deferral import deferred
from trainer_plugins.converters.lazy_logits import LazyLogits
from trainer_plugins.converters.sizes import Sizes
from trainer_plugins.converters.token_losses import Logits
from trainer_plugins.foundation.patches import Patches, SharedPatches
from trainer_plugins.hooks import layer_hooks
from trainer_plugins.memory import room
from trainer_plugins.planning.placement import DEFAULT_BUCKET_MB
from trainer_plugins.training.run import run_of

_functions = SharedPatches(lazy_logits.let_functions_take_them)


def serve(trainer: AnyTrainer, patches: Patches) -> None:
    """Until `patches` are undone. A second call for one trainer does nothing."""
    if "_trainer_plugins_long" not in vars(trainer):
        own = Patches()  # `patches` may have wrapped the same methods
        patches.also(own.undo)
        own.set(trainer, "_trainer_plugins_long", LongSequences(trainer, own))


class LongSequences:
    def __init__(self, trainer: AnyTrainer, patches: Patches) -> None:
        bucket_mb = getattr(trainer.args, "optimizer_bucket_mb", DEFAULT_BUCKET_MB)
        self._trainer, self._step = trainer, -1
        self._sizes = Sizes(room=room.for_passes(None), bucket_bytes=int(bucket_mb * 2**20))
        token_wise.cut_when_long(trainer.model, self._sizes, patches)
        self._head = families.head_of(trainer.model)
        if self._head is not None:
            patches.wrap(self._head, "forward", partial(self._forward, self._head))
            layer_hooks.keep_copies_plain(self._head, patches)
        patches.wrap(trainer, "compute_loss", self._compute_loss)

    def _compute_loss(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._follow_the_step()
        is_stock = callers.is_stock_method(original) and self._trainer.criterion is None
        token = deferred.set(frozenset([self._head] if self._head is not None and is_stock and not kwargs else ()))
        try:
            with _functions.held():
                return original(*args, **kwargs)
        finally:
            deferred.reset(token)

    def _forward(self, head: Layer, original: Callable[..., Any], hidden: Tensor, /, **options: Any) -> Any:
        if head not in deferred.get():
            return original(hidden, **options)
        return LazyLogits(Logits(head, hidden, options, self._sizes))

    def _follow_the_step(self) -> None:
        """`--offload_auto` fills the card around what it has measured, so only then does the room count."""
        if self._step != self._trainer.state.global_step:
            self._step, run = (
                self._trainer.state.global_step,
                self._trainer.optimizer and run_of(self._trainer.optimizer),
            )
            self._sizes.is_measured = bool(run and run.is_being_measured)
            self._sizes.cuts_all = self._sizes.has_cut
            if not (run and run.is_automatic) or self._sizes.is_measured:
                self._sizes.room = min(self._sizes.room, room.for_passes(run.placement.room if run else None))
