"""Reads the bytecode of one function of the user's, for what could make the order of micro-batches show.

Watching a pass would miss a branch that is first taken at step 1,000. Reading finds it before it runs. It errs to one
side: a function that only looks as if it could do harm keeps stock's order too.
"""

import dis
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import NamedTuple

# By the names that a function uses: those whose effect can be neither seen in time nor taken back.
_HAZARDS = {
    "uses gradients": r"grad|main_grad|gradient|_grad_\w+|clear_grad\w*|retain_grads|optimizer|minimize",
    "changes a tensor in place": r"[a-z]\w*[a-z0-9]_|assign|increment|(batch|instance|spectral)_norm",
    "changes shared state": (
        r"setattr|delattr|__setattr__|__dict__|vars|globals|exec|open|environ|seed|(register|set|add_sub|add_par)_?\w+"
        r"|\w+_guard|saved_tensors_hooks|callback_handler|evaluate|predict|save|save_model|load"
    ),
    "draws from Python's or NumPy's generator": r"random",
    "talks to other ranks": r"all_reduce|all_gather\w*|broadcast(_object_list)?|reduce_scatter|alltoall\w*|barrier",
    "starts threads": r"Thread|ThreadPoolExecutor",
}
_HARMLESS = re.compile(r"set_grad_enabled|set_materialize_grads|setdefault|settings?|bool_|int_|float_|(and|or|not)_")
_MUTATORS = frozenset(
    ("append", "extend", "insert", "update", "add", "pop", "popleft", "clear", "remove", "setdefault")
)
_CATCH_ALL = frozenset(("MemoryError", "OSError", "Exception", "BaseException"))
_ITEM_WRITES = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
_CONSTRUCTORS = ("__init__", "__post_init__")
# All that a `training_step` needs in order to hand its loss back.
_AFTER_BACKWARD = frozenset(
    (
        *("detach", "clone", "cpu", "numpy", "item", "mean", "sum", "astype", "cast", "reshape", "float"),
        *("paddle", "args", "gradient_accumulation_steps", "print"),
    )
)


class Reading(NamedTuple):
    names: frozenset[str]  # of globals and attributes, its nested functions' included
    hazard: str | None


@lru_cache(4096)
def read(code: CodeType, *, is_of_py_layer: bool) -> Reading:
    """A `PyLayer` may set attributes of its context. What its `backward` does comes too late to be taken back."""
    parts = list(_with_nested(code))
    names = frozenset(name for part in parts for name in _names(part))
    context = code.co_varnames[:1] if is_of_py_layer else ()
    hazard = next((found for part in parts for found in _hazards(part, context)), None)
    if is_of_py_layer and code.co_name == "backward" and (sets_items(code) or names & _MUTATORS):
        hazard = hazard or "may change shared state in the backward pass"
    return Reading(names, hazard)


@lru_cache(4096)
def sets_items(code: CodeType) -> bool:
    return any(one.opname in _ITEM_WRITES for part in _with_nested(code) for one in _listing(part))


@lru_cache(4096)
def hazard_of(name: str) -> str | None:
    """What a function may do that uses this name."""
    found = (f"{hazard} ({name})" for hazard, pattern in _HAZARDS.items() if re.fullmatch(pattern, name))
    return None if _HARMLESS.fullmatch(name) else next(found, None)


def acts_afterwards(frame: FrameType) -> bool:
    """Whether it may do more than return a loss, once the call that it is making has ended."""
    for one in _listing(frame.f_code):
        if one.offset > frame.f_lasti and (
            (one.opcode in dis.hasname and one.argval not in _AFTER_BACKWARD)
            or (one.opcode in dis.hasjrel + dis.hasjabs and one.argval <= frame.f_lasti)
            or one.opname in (*_ITEM_WRITES, "CALL_FUNCTION_EX")
        ):
            return True
    return False


def title(code: CodeType) -> str:
    return f"{getattr(code, 'co_qualname', code.co_name)} ({code.co_filename}, line {code.co_firstlineno})"


@lru_cache(256)
def _listing(code: CodeType) -> list[dis.Instruction]:
    return [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _names(code: CodeType) -> list[str]:
    as_text = [one for one in code.co_consts if isinstance(one, str)] if "getattr" in code.co_names else []
    return [*code.co_names, *filter(str.isidentifier, as_text)]


def _hazards(code: CodeType, context: tuple[str, ...]) -> Iterator[str]:
    for before, one in pairwise(_listing(code)):
        # From Python 3.13 on, one instruction may load two variables.
        loaded = before.argval[-1:] if isinstance(before.argval, tuple) else (before.argval,)
        if one.opname in ("STORE_ATTR", "DELETE_ATTR"):
            if not (code.co_name in _CONSTRUCTORS or one.argval == "stop_gradient" or loaded == context):
                yield f"sets the attribute {one.argval}"
        elif one.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            yield f"sets the global {one.argval}"
        elif one.opname == "STORE_DEREF" and one.argval in code.co_freevars:
            yield f"sets the outer variable {one.argval}"
        elif one.opcode in dis.hasname and one.argval == "log" and loaded[0:1] in (("self",), ("trainer",)):
            yield "calls the trainer's log"
        elif one.opname in ("CHECK_EXC_MATCH", "JUMP_IF_NOT_EXC_MATCH") and _CATCH_ALL.intersection(code.co_names):
            yield "would catch a lack of memory that stock's order does not have"
    if any(isinstance(keywords, tuple) and "out" in keywords for keywords in code.co_consts):
        yield "changes a tensor in place (out=)"
    yield from filter(None, map(hazard_of, _names(code)))
