"""Whether code that reads a layer's attribute only indexes it, and whether an index selects one item of a stack."""

import dis
import inspect
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType, FunctionType
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

_OPERAND_LOADS = ("LOAD_FAST", "LOAD_CONST", "LOAD_GLOBAL", "LOAD_DEREF")
_REORDERING = ("COPY", "SWAP", "ROT_", "DUP_", "UNPACK_", "STORE_", "RETURN_", "YIELD_")
_DESCRIPTIONS = ("shape", "dtype", "ndim")


class Item(NamedTuple):
    """`stack[index]` has the values of `stack[number][rest]`."""

    number: int
    rest: tuple[object, ...]
    keeps_axis: bool  # as a tensor of shape [1] makes it do. Paddle's result is then a copy


def item_of(index: object, count: int) -> Item | None:
    """None for any other index, and for one that is out of range."""
    first, *rest = index if type(index) is tuple and index else (index,)
    if not all(one is None or one is Ellipsis or type(one) in (int, slice) for one in rest):
        return None
    if isinstance(first, Tensor):
        keeps_axis = list(first.shape) == [1]
        if first.dtype not in (paddle.int32, paddle.int64) or (first.ndim and (rest or not keeps_axis)):
            return None
    elif type(first) is int or isinstance(first, np.integer):
        keeps_axis = False
    else:
        return None
    number = int(first.item() if isinstance(first, Tensor) else first)
    return Item(number % count, tuple(rest), keeps_axis) if -count <= number < count else None


@lru_cache(256)
def indexed_names(kind: type) -> frozenset[str]:
    """The attributes that a method of this class indexes, as in `self.name[e]`."""
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    functions = [inspect.unwrap(member) for member in members if type(member) is FunctionType]
    waiting, found = [function.__code__ for function in functions if type(function) is FunctionType], set[str]()
    while waiting:
        code = waiting.pop()
        waiting += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        found.update(name for name, is_indexed in partial_reads(code).values() if is_indexed)
    return frozenset(found)


@lru_cache(1024)
def partial_reads(code: CodeType) -> dict[int, tuple[str, bool]]:
    """By offset, the reads of an attribute whose value can reach no operator: its name, and whether it is indexed.

    Otherwise only its shape or type is asked for. A local variable that gets the value counts, if all its uses do.
    """
    listed = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    found = {}
    for position, read in enumerate(listed[:-1]):
        if read.opname == "LOAD_ATTR":
            uses = [position]
            if (following := listed[position + 1]).opname == "STORE_FAST" and "locals" not in code.co_names:
                uses = [number for number, one in enumerate(listed) if _loads(one, following.argval)]
            indexed = [_is_indexed(listed, use) for use in uses]
            if all(is_indexed or _is_described(listed, use) for use, is_indexed in zip(uses, indexed, strict=True)):
                found[read.offset] = read.argval, any(indexed)
    return found


def _loads(instruction: dis.Instruction, variable: str) -> bool:
    """From Python 3.13 on, one instruction may name two variables."""
    names = instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)
    return "LOAD_FAST" in instruction.opname and variable in names


def _is_described(listed: Sequence[dis.Instruction], position: int) -> bool:
    following = listed[position + 1]
    is_alone = type(listed[position].argval) is str
    return is_alone and following.opname == "LOAD_ATTR" and following.argval in _DESCRIPTIONS


def _is_indexed(listed: Sequence[dis.Instruction], position: int) -> bool:
    """Follows the interpreter's stack from the instruction that has put a value on it, to the one that takes it off."""
    if type(listed[position].argval) is not str or not listed[position + 1].opname.startswith(_OPERAND_LOADS):
        return False
    above = 0
    for one in listed[position + 1 :]:
        if one.opname == "BINARY_SUBSCR" and above == 1:
            return True
        if one.opcode in dis.hasjrel or one.opcode in dis.hasjabs or one.opname.startswith(_REORDERING):
            return False
        if (above := above + dis.stack_effect(one.opcode, one.arg)) < 1:
            return False
    return False
