"""Records a timeline. It listens through patches that last only that long, so that other steps pay nothing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from threading import get_ident
from time import perf_counter
from typing import Any

import paddle

from trainer_plugins.compat.paddle import devices, streams, tensors
from trainer_plugins.compat.paddle.streams import Mark
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.hooks import backward
from trainer_plugins.kernels import threads
from trainer_plugins.memory import disk
from trainer_plugins.memory.files import Extent
from trainer_plugins.memory.link import Link, Pairs, Transfer
from trainer_plugins.planning.timeline import ACTIVATIONS, BACKWARD, FORWARD, STATE, WEIGHTS, Row, Span, Timeline
from trainer_plugins.training.card_sampler import CardSampler, Copy, Point

Original = Callable[..., Any]

_COPIES = {  # by the stage that starts them
    "fetch weights": WEIGHTS,
    "fetch activations": ACTIVATIONS,
    "send activations": ACTIVATIONS,
    "send gradient": "gradients",
}
_KERNELS = {"_add": "sums", "_squares": "norms"}  # all the others work on the state
# Micro-batches that run side by side have a context each.
_stage, _pass = ContextVar("stage", default="other"), ContextVar("pass", default=FORWARD)


class Recording:
    """Make it on the thread that launches kernels, as a step begins."""

    def __init__(self, link: Link, goes_on: Callable[[], bool]) -> None:
        self._link, self._thread, self._origin = link, get_ident(), perf_counter()
        self._spans: list[Span] = []
        self._phase: str | None = None  # once the passes are over
        self._patches = patches = Patches()
        patches.wrap(threads, "run", self._kernel)
        patches.wrap(disk, "move", partial(self._work, Row.DISK, STATE))
        patches.wrap_in_class(Extent, "read_into", partial(self._work, Row.DISK, WEIGHTS))
        patches.wrap(link.meter, "waiting", self._waiting)
        for name in ("finish", "finish_queue"):
            patches.wrap(link.worker, name, self._waiting_for_worker)
        self._sampler = CardSampler(self._origin, goes_on) if link.remote else None
        if sampler := self._sampler:
            patches.wrap(devices, "stage", _in_stage)
            backward.around_each(self._backward, patches)
            # Each copy has a `Transfer` of its own, and activations or a second model may have another `Link`.
            patches.wrap_in_class(Transfer, "precede_compute", self._precede_compute)
            patches.wrap_in_class(Link, "upload", partial(_copy, sampler, Row.UPLOADS))
            patches.wrap_in_class(Link, "download", partial(_copy, sampler, Row.DOWNLOADS))
            patches.wrap_in_class(Tensor, "item", self._item)
            patches.wrap(paddle.device, "synchronize", self._synchronize)
            sampler.job.add_done_callback(lambda _: None if goes_on() else patches.undo())

    def begin(self, phase: str) -> None:
        """One of those that follow the passes."""
        self._phase = phase
        self._put_point()

    def finish(self) -> Timeline:
        """On the CPU, compute is the time in which the launching thread does not wait."""
        seconds = perf_counter() - self._origin
        try:
            sampled = self._sampler.finish() if self._sampler else _between_waits(Timeline(seconds, self._spans))
        finally:
            self._patches.undo()
        return Timeline(seconds, [*self._spans, *sampled])

    def _put_point(self, *, awaits_copy: bool = False) -> None:
        if self._sampler:
            self._sampler.points.append(Point(self._link.mark(), self._phase or _pass.get(), awaits_copy))

    def _backward(self, original: Original, *args: Any) -> Any:
        token = _pass.set(BACKWARD)
        try:
            self._put_point()
            return original(*args)
        finally:
            _pass.reset(token)
            self._put_point()

    def _precede_compute(self, original: Original, transfer: Transfer) -> None:
        if not transfer.has_ended():
            self._put_point(awaits_copy=True)
        original(transfer)
        self._put_point()

    def _item(self, original: Original, tensor: Tensor, *args: Any) -> Any:
        if tensors.has_memory(tensor) and not tensors.on_host(tensor):
            self._let_the_card_catch_up()
        return original(tensor, *args)

    def _synchronize(self, original: Original, *args: Any, **kwargs: Any) -> None:
        self._let_the_card_catch_up()
        original(*args, **kwargs)

    def _let_the_card_catch_up(self) -> None:
        """Paddle is about to wait for that with the interpreter lock, which would stop the sampler.

        The trainers take each loss's `item`. A class of tensors that is made meanwhile keeps our wrapper for good.
        """
        if self._sampler and not self._sampler.job.done() and (mark := self._link.mark()):
            with self._span(Row.PYTHON_WAITS, "card"):
                streams.wait_for(mark.event)

    def _kernel(self, original: Original, function: Original, *args: Any) -> None:
        self._work(Row.UPDATE, _KERNELS.get(function.__name__, STATE), original, function, *args)

    def _work(self, row: Row, name: str, original: Original, *args: Any, **kwargs: Any) -> Any:
        with self._span(row, name), self._span(Row.PYTHON_WAITS, row.value):
            return original(*args, **kwargs)

    @contextmanager
    def _waiting(self, original: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
        with original(), self._span(Row.PYTHON_WAITS, "wait"):
            yield

    def _waiting_for_worker(self, original: Callable[[], None]) -> None:
        with self._span(Row.PYTHON_WAITS, "wait"):
            original()

    @contextmanager
    def _span(self, row: Row, name: str) -> Iterator[None]:
        start = perf_counter()
        yield
        if row is not Row.PYTHON_WAITS or get_ident() == self._thread:
            self._spans.append(Span(row, name, start - self._origin, perf_counter() - self._origin))


@contextmanager
def _in_stage(original: Callable[[str], AbstractContextManager[object]], name: str) -> Iterator[None]:
    token = _stage.set(name)
    try:
        with original(name):
            yield
    finally:
        _stage.reset(token)


def _copy(
    sampler: CardSampler, row: Row, original: Original, link: Link, pairs: Pairs, after: Mark | None, **options: Any
) -> Transfer:
    """The sampler gets only marks: a `Transfer` would keep its tensors alive."""
    if not pairs or after is None:
        return original(link, pairs, after, **options)
    copy, end = Copy(_COPIES.get(_stage.get(), _stage.get()), after), after
    sampler.copies[row].append(copy)
    try:
        transfer = original(link, pairs, after, **options)
        end = transfer.end
        return transfer
    finally:
        copy.end = end


def _between_waits(timeline: Timeline) -> list[Span]:
    waits = timeline.row(Row.PYTHON_WAITS)
    starts, ends = [0.0, *(wait.end for wait in waits)], [*(wait.start for wait in waits), timeline.seconds]
    return [Span(Row.COMPUTE, "CPU", start, end) for start, end in zip(starts, ends, strict=True)]
