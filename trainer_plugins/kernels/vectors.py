"""Arithmetic on 64 numbers at a time, written out as LLVM's vector instructions.

A loop that needs each group's largest value is not one that numba vectorises well by itself.

Lanes of 32 bits are in *paired order*: the group's even elements, and then its odd ones. Two neighbours of 16 bits then
widen by a shift and a mask, where the order of memory would take a shuffle across the register.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

LANES = 64
I8, I16, I32, F16, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.HalfType(), ir.FloatType()
TO_PAIRED = [*range(0, LANES, 2), *range(1, LANES, 2)]
FROM_PAIRED = [TO_PAIRED.index(lane) for lane in range(LANES)]
_GROUPS_AHEAD, _CACHE_LINE = 16, 64


def _name(element: Any) -> str:
    return f"v{LANES}{'f32' if element == F32 else element}"


class Vector:
    """Integers are unsigned, unless a method says otherwise."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value, self.element = builder, value, value.type.element

    @classmethod
    def of(cls, builder: Any, element: Any, values: Sequence[int]) -> "Vector":
        return cls(builder, ir.Constant(ir.VectorType(element, len(values)), list(values)))

    @classmethod
    def splat(cls, builder: Any, scalar: Any, lanes: int = LANES) -> "Vector":
        empty = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
        first = builder.insert_element(empty, scalar, I32(0))
        return cls(builder, builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(I32, lanes), None)))

    def __add__(self, other: Any) -> "Vector":
        return self._binary("add", other)

    def __sub__(self, other: Any) -> "Vector":
        return self._binary("sub", other)

    def __mul__(self, other: Any) -> "Vector":
        return self._binary("mul", other)

    def __truediv__(self, other: Any) -> "Vector":
        return self._binary("div", other)

    def __and__(self, other: Any) -> "Vector":
        return self._binary("and_", other)

    def __or__(self, other: Any) -> "Vector":
        return self._binary("or_", other)

    def __xor__(self, other: Any) -> "Vector":
        return self._binary("xor", other)

    def __lshift__(self, other: Any) -> "Vector":
        return self._binary("shl", other)

    def __rshift__(self, other: Any) -> "Vector":
        return self._binary("lshr", other)

    def where(self, comparison: str, bound: Any, then: Any, otherwise: "Vector") -> "Vector":
        """`then` in the lanes where the comparison with `bound` holds."""
        compare = self.builder.fcmp_ordered if self.element == F32 else self.builder.icmp_unsigned
        holds = compare(comparison, self.value, self._like(bound))
        return Vector(self.builder, self.builder.select(holds, otherwise._like(then), otherwise.value))

    def at_most(self, bound: Any) -> "Vector":
        return self._intrinsic("umin", self._like(bound))

    def at_least(self, bound: Any) -> "Vector":
        return self._intrinsic("umax", self._like(bound))

    def less(self, amount: Any) -> "Vector":
        """The difference, or 0."""
        return self._intrinsic("usub.sat", self._like(amount))

    def total(self) -> Any:
        """Of floats."""
        if (count := self.value.type.count) == 1:
            return self.builder.extract_element(self.value, I32(0))
        return (self.picked(range(count // 2)) + self.picked(range(count // 2, count))).total()

    def largest(self) -> Any:
        return _call(self.builder, f"llvm.vector.reduce.umax.{_name(self.element)}", self.element, self.value)

    def cast(self, how: str, element: Any) -> "Vector":
        """`how` is the name of LLVM's instruction, such as "zext" or "bitcast"."""
        return Vector(self.builder, getattr(self.builder, how)(self.value, ir.VectorType(element, LANES)))

    def joined_below(self, upper: "Vector") -> "Vector":
        """The floats whose lower 16 bits these are, in paired order."""
        low, high = self._pairs(), upper._pairs()
        return _concatenated((high << 16) | (low & 0xFFFF), (high & -0x10000) | (low >> 16)).cast("bitcast", F32)

    def half(self, *, upper: bool) -> "Vector":
        """16 of the 32 bits of each lane in paired order, in the order of memory."""
        bits = self.cast("bitcast", I32)
        even, odd = bits.picked(range(LANES // 2)), bits.picked(range(LANES // 2, LANES))
        low, high = (even >> 16, odd) if upper else (even, odd << 16)
        pairs = low ^ ((low ^ high) & _opaque(self.builder, I32(-0x10000)))
        return Vector(self.builder, self.builder.bitcast(pairs.value, ir.VectorType(I16, LANES)))

    def picked(self, lanes: Sequence[int]) -> "Vector":
        order = Vector.of(self.builder, I32, lanes)
        return Vector(self.builder, self.builder.shuffle_vector(self.value, self.value, order.value))

    def sign(self) -> "Vector":
        """Of 16-bit integers with a sign: -1 or 0."""
        return self._binary("ashr", 15)

    def _like(self, other: Any) -> Any:
        if isinstance(other, Vector):
            return other.value
        scalar = other if isinstance(other, ir.Value) else self.element(other)
        return Vector.splat(self.builder, scalar, self.value.type.count).value

    def _pairs(self) -> "Vector":
        return Vector(self.builder, self.builder.bitcast(self.value, ir.VectorType(I32, LANES // 2)))

    def _binary(self, name: str, other: Any) -> "Vector":
        if self.element == F32:
            return Vector(
                self.builder, getattr(self.builder, f"f{name}")(self.value, self._like(other), flags=["contract"])
            )
        return Vector(self.builder, getattr(self.builder, name)(self.value, self._like(other)))

    def _intrinsic(self, name: str, *others: Any) -> "Vector":
        result = _call(self.builder, f"llvm.{name}.{_name(self.element)}", self.value.type, self.value, *others)
        return Vector(self.builder, result)


class Group:
    """The place of one group in each of the runs of elements that a kernel goes over."""

    def __init__(self, builder: Any, number: Any, length: Any | None) -> None:
        """A last group that is not full has a `length`. Its other lanes read as 0, and are not written."""
        self.builder, self._number = builder, number
        self._length = None if length is None else builder.trunc(length, I32)

    def load(self, address: Any, element: Any) -> Vector:
        if self._length is None:
            self._prefetch(address, element)
            return Vector(self.builder, self.builder.load(self._pointer(address, element), align=1))
        spare = cgutils.alloca_once(self.builder, ir.VectorType(element, LANES))
        self.builder.store(ir.Constant(ir.VectorType(element, LANES), None), spare)
        self._copy(spare, self._pointer(address, element), element)
        return Vector(self.builder, self.builder.load(spare))

    def store(self, address: Any, vector: Vector) -> None:
        if self._length is None:
            self.builder.store(vector.value, self._pointer(address, vector.element), align=1)
        else:
            spare = cgutils.alloca_once_value(self.builder, vector.value)
            self._copy(self._pointer(address, vector.element), spare, vector.element)

    def scalar(self, address: Any, element: Any) -> Any:
        """A pointer into a run that has one element for each group."""
        return self.builder.gep(self.builder.inttoptr(address, element.as_pointer()), [self._number])

    def _pointer(self, address: Any, element: Any) -> Any:
        return self.scalar(address, ir.VectorType(element, LANES))

    def _prefetch(self, address: Any, element: Any) -> None:
        """The processor's own prefetcher stops at each page's end. A hint past the end of the memory does no harm."""
        size, first = LANES * _bytes(element), self.builder.bitcast(self._pointer(address, element), I8.as_pointer())
        for offset in range(_GROUPS_AHEAD * size, (_GROUPS_AHEAD + 1) * size, _CACHE_LINE):
            line = self.builder.gep(first, [I32(offset)])
            _call(self.builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(3), I32(1))  # read, keep, data

    def _copy(self, target: Any, source: Any, element: Any) -> None:
        cgutils.raw_memcpy(self.builder, target, source, self._length, _bytes(element))


def _opaque(builder: Any, constant: Any) -> Any:
    """With a mask that it knows, LLVM would make a shuffle of 16-bit lanes again, which takes twice as long."""
    kind = ir.FunctionType(constant.type, [constant.type])
    return builder.call(ir.InlineAsm(kind, "", "=r,0"), [constant], attrs=("readnone", "nounwind"))


def _bytes(element: Any) -> int:
    return 4 if element == F32 else element.width // 8


def _concatenated(first: Vector, second: Vector) -> Vector:
    order = Vector.of(first.builder, I32, range(LANES))
    return Vector(first.builder, first.builder.shuffle_vector(first.value, second.value, order.value))


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, [a.type for a in args]), name)
    return builder.call(function, args)
