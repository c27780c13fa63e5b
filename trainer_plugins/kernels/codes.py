"""How compact state stores a float32. Each code keeps the top bits of the float, after adding `noise` below them.

Noise that is uniform makes the rounding unbiased, so a moment still decays by steps far finer than its code. A value
that came from a code gets that code again, whatever the noise, which is why a checkpoint loses nothing.

- A moment of 16 bits is a bfloat16.
- A moment of 8 bits keeps 3 bits of the fraction, and counts down from its group's largest: the second moment over a
  range of 2**32, and the first, which needs a bit for its sign, over 2**16. The highest code is for what is not finite.
- A second moment is never zero: one below the range becomes the lowest in it.
- A master weight is the nearest bfloat16, and a signed remainder of 16 or 8 bits.
"""

from typing import Any, NamedTuple

from numba import types

from trainer_plugins.kernels.vectors import F16, F32, FROM_PAIRED, I8, I16, I32, TO_PAIRED, Group, Vector

_INFINITE, _NAN = 0x7F80, 0x7FC0  # in bfloat16
_LOWEST = 27 << 7  # 2**-100: far below any epsilon, and far above the denormal numbers, which are slow
_DROPPED = 4  # bits of a bfloat16 that an 8-bit moment lacks


class Place(NamedTuple):
    address: Any
    stored: Any  # numba's type of the elements, as in `elements.TOKENS`, or an integer type for a code
    beside: Any = None  # the address of a moment's scales, or of a master weight's upper half


def with_plain_nan(values: Vector) -> Vector:
    """Noise could carry another NaN's payload into its sign."""
    return values.where("==", values, values, _from_bfloat16(Vector.of(values.builder, I16, [_NAN] * 64)))


def load_float(group: Group, place: Place) -> Vector:
    if place.stored == types.float32:
        return group.load(place.address, F32).picked(TO_PAIRED)
    half = group.load(place.address, I16)
    if place.stored == types.uint16:
        return _from_bfloat16(half)
    return half.cast("bitcast", F16).cast("fpext", F32).picked(TO_PAIRED)


def store_float(group: Group, place: Place, values: Vector) -> None:
    """In float32 or float16."""
    is_wide, values = place.stored == types.float32, values.picked(FROM_PAIRED)
    group.store(place.address, values if is_wide else values.cast("fptrunc", F16).cast("bitcast", I16))


def load_moment(group: Group, place: Place, *, signed: bool) -> Vector:
    if place.stored == types.uint16:
        return load_float(group, place)
    code, base = group.load(place.address, I8).cast("zext", I16), group.builder.load(group.scalar(place.beside, I16))
    if not signed:
        return _from_bfloat16(code.where("==", 0xFF, _INFINITE, (code + base) << _DROPPED))
    size = code & 0x7F
    bits = size.where("==", 0, 0, size.where("==", 0x7F, _NAN, (size + base) << _DROPPED))
    return _from_bfloat16(bits | ((code << 8) & -0x8000))


def store_moment(group: Group, place: Place, values: Vector, noise: Vector, *, signed: bool) -> None:
    """`noise` has 32 bits, of which the top ones are used."""
    if place.stored == types.uint16:
        bits = _top(values.cast("bitcast", I32) + (noise >> 16))
        return group.store(place.address, bits if signed else bits.at_least(_LOWEST))
    bits = _top(values.cast("bitcast", I32) + (noise >> (16 - _DROPPED)))
    level, highest = (bits & 0x7FFF) >> _DROPPED, 0x7F if signed else 0xFF
    top = level.where(">=", _INFINITE >> _DROPPED, 0, level).largest()
    builder, least = group.builder, I16((_LOWEST >> _DROPPED) + highest - 1)
    base = builder.sub(builder.select(builder.icmp_unsigned(">", top, least), top, least), I16(highest - 1))
    builder.store(base, group.scalar(place.beside, I16))
    code = level.less(base).at_most(highest)
    group.store(place.address, (code | ((bits >> 8) & 0x80) if signed else code.at_least(1)).cast("trunc", I8))


def load_master(group: Group, place: Place) -> Vector:
    upper = group.load(place.beside, I16)
    is_wide = place.stored == types.int16
    rest = group.load(place.address, I16) if is_wide else group.load(place.address, I8).cast("zext", I16) << 8
    rest = (upper & 0x7FFF).where("==", 0, 0, rest)  # other code may have zeroed the weight
    return rest.joined_below(upper + rest.sign())


def store_master(group: Group, place: Place, values: Vector, noise: Vector) -> Vector:
    """Returns the bfloat16 weights."""
    is_wide = place.stored == types.int16
    bits = values if is_wide else values.cast("bitcast", I32) + (noise >> 24)
    rest = bits.half(upper=False)
    group.store(place.address, rest if is_wide else (rest >> 8).cast("trunc", I8))
    group.store(place.beside, upper := _top(bits) - rest.sign())
    return upper


def _top(bits: Vector) -> Vector:
    return bits.half(upper=True)


def _from_bfloat16(bits: Vector) -> Vector:
    return Vector.splat(bits.builder, I16(0)).joined_below(bits)
