"""What Paddle's `with` blocks change for a whole thread, taken out and put back in one piece.

A micro-batch may have to wait in the middle of `no_grad`, `auto_cast` or `recompute` while others run on its thread.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from paddle.base import core, framework, unique_name

from trainer_plugins.compat.paddle import modes

_amp = sys.modules["paddle.amp.auto_cast"]  # `paddle.amp` has a function of that name


class Casts(NamedTuple):
    """What `auto_cast` has set."""

    options: tuple[Any, str, bool]  # the level, the type, and whether to promote
    lists: tuple[Any, Any]
    in_python: tuple[Any, Any]

    @staticmethod
    def now() -> "Casts":
        tracer = framework._dygraph_tracer()
        return Casts(
            (tracer._amp_level, tracer._amp_dtype, tracer._use_promote),
            tracer._get_amp_op_list(),
            (_amp._g_amp_state_, _amp.amp_global_state().amp_dtype),
        )

    @property
    def dtype(self) -> str | None:
        """To which operators cast their inputs, if they do."""
        return None if self.options[0] == core.AmpLevel.O0 else self.options[1]

    def without(self) -> "Casts":
        return self._replace(options=(core.AmpLevel.O0, *self.options[1:]))

    def restore(self) -> None:
        tracer = framework._dygraph_tracer()
        tracer._amp_level, tracer._amp_dtype, tracer._use_promote = self.options
        tracer._set_amp_op_list(*self.lists)
        _amp._g_amp_state_, _amp.amp_global_state().amp_dtype = self.in_python  # type: ignore[attr-defined]

    @contextmanager
    def applied(self) -> Iterator[None]:
        before = Casts.now()
        try:
            self.restore()
            yield
        finally:
            before.restore()


class Ambient(NamedTuple):
    tracer: Any  # the backward pass of reentrant `recompute` has its own, and its own programs and names
    programs: tuple[Any, Any]
    names: tuple[Any, Any]
    has_gradients: bool
    casts: Casts

    @staticmethod
    def now() -> "Ambient":
        return Ambient(
            framework._dygraph_tracer(),
            (framework._main_program_, framework._startup_program_),
            (unique_name.generator, unique_name.dygraph_parameter_name_checker),
            modes.has_gradients(),
            Casts.now(),
        )

    def restore(self) -> None:
        if framework._dygraph_tracer() is not self.tracer:
            framework.global_var._dygraph_tracer_ = self.tracer
        framework._main_program_, framework._startup_program_ = self.programs
        unique_name.switch(*self.names)
        modes.set_gradients(self.has_gradients)
        self.casts.restore()


def widens_gradients_after_each_pass() -> bool:
    """`amp.decorate(master_grad=True)` does, by a hook that the first pass to end takes away from the others."""
    return bool(_amp.amp_global_state().use_master_grad)
