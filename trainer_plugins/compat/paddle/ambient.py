"""What Paddle's `with` blocks change for a whole thread, taken out and put back in one piece.

A micro-batch may have to wait in the middle of `no_grad`, `auto_cast` or `recompute` while others run on its thread.
"""

import sys
from typing import Any, NamedTuple

from paddle.base import framework, unique_name

from trainer_plugins.compat.paddle import modes

_amp = sys.modules["paddle.amp.auto_cast"]  # `paddle.amp` has a function of that name


class Ambient(NamedTuple):
    tracer: Any  # the backward pass of reentrant `recompute` has its own, and its own programs and names
    programs: tuple[Any, Any]
    names: tuple[Any, Any]
    has_gradients: bool
    casts: tuple[Any, ...]

    @staticmethod
    def now() -> "Ambient":
        tracer = framework._dygraph_tracer()
        return Ambient(
            tracer,
            (framework._main_program_, framework._startup_program_),
            (unique_name.generator, unique_name.dygraph_parameter_name_checker),
            modes.has_gradients(),
            (
                (tracer._amp_level, tracer._amp_dtype, tracer._use_promote),
                tracer._get_amp_op_list(),
                (_amp._g_amp_state_, _amp.amp_global_state().amp_dtype),
            ),
        )

    def restore(self) -> None:
        tracer, (options, lists, in_python) = self.tracer, self.casts
        if framework._dygraph_tracer() is not tracer:
            framework.global_var._dygraph_tracer_ = tracer
        framework._main_program_, framework._startup_program_ = self.programs
        unique_name.switch(*self.names)
        modes.set_gradients(self.has_gradients)
        tracer._amp_level, tracer._amp_dtype, tracer._use_promote = options
        tracer._set_amp_op_list(*lists)
        _amp._g_amp_state_, _amp.amp_global_state().amp_dtype = in_python  # type: ignore[attr-defined]


def widens_gradients_after_each_pass() -> bool:
    """`amp.decorate(master_grad=True)` does, by a hook that the first pass to end takes away from the others."""
    return bool(_amp.amp_global_state().use_master_grad)
