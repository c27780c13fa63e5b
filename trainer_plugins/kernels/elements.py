"""Reading and writing elements of any float type at a raw address, in a form that LLVM vectorises.

numba has no half types, so a kernel tells them apart by an empty array, a *token*: uint16 stands for bfloat16 and
int16 for float16. Both compute as float32.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

TOKENS = {
    "bfloat16": np.empty(0, np.uint16),
    "float16": np.empty(0, np.int16),
    "float32": np.empty(0, np.float32),
    "float64": np.empty(0, np.float64),
    **{name: np.empty(0, name) for name in ("uint8", "int8", "int16")},  # of compact state
}

_I16, _I32, _F32 = ir.IntType(16), ir.IntType(32), ir.FloatType()


class Operand(NamedTuple):
    addresses: np.ndarray  # one a row
    dtype: str


def _computed_as(element: Any) -> Any:
    return element if isinstance(element, types.Float) else types.float32


def _widen(builder: Any, bits: Any, element: Any) -> Any:
    if element == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(bits, _I32), _I32(16)), _F32)
    if element == types.int16:
        return builder.fpext(builder.bitcast(bits, ir.HalfType()), _F32)
    return bits


def _narrow(builder: Any, value: Any, element: Any) -> Any:
    if element == types.int16:
        return builder.bitcast(builder.fptrunc(value, ir.HalfType()), _I16)
    if element != types.uint16:
        return value
    bits = builder.bitcast(value, _I32)
    odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
    nearest_even = builder.lshr(builder.add(builder.add(bits, _I32(0x7FFF)), odd), _I32(16))
    is_nan = builder.fcmp_unordered("uno", value, value)  # rounding could carry a NaN's payload into the sign
    return builder.trunc(builder.select(is_nan, _I32(0x7FFF), nearest_even), _I16)


def _element(context: Any, builder: Any, address: Any, index: Any, token: Any) -> Any:
    first = builder.inttoptr(address, context.get_value_type(token.dtype).as_pointer())
    return builder.gep(first, [index], inbounds=True)


@intrinsic
def load(_: Any, address: Any, index: Any, token: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return _widen(builder, builder.load(_element(context, builder, args[0], args[1], token)), token.dtype)

    return _computed_as(token.dtype)(types.int64, types.int64, token), emit


@intrinsic
def store(_: Any, address: Any, index: Any, token: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.store(_narrow(builder, args[3], token.dtype), _element(context, builder, args[0], args[1], token))

    return types.void(types.int64, types.int64, token, _computed_as(token.dtype)), emit


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend`, rounded once where the processor can. In `a * b + c * d`, LLVM may fuse either."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        kind = args[0].type
        function = builder.module.declare_intrinsic("llvm.fmuladd", [kind], ir.FunctionType(kind, [kind] * 3))
        return builder.call(function, args)

    common = max(left, right, addend, key=lambda number: number.bitwidth)
    return common(common, common, common), emit


@intrinsic
def round_to(_: Any, value: Any, token: Any) -> Any:
    """`value` as a tensor of the token's type would hold it."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return _widen(builder, _narrow(builder, args[0], token.dtype), token.dtype)

    return _computed_as(token.dtype)(_computed_as(token.dtype), token), emit
