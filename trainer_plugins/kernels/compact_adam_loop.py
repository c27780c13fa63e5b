"""The update of `adam_loop` on compact state, a group of elements at a time."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from trainer_plugins.kernels import codes, threads
from trainer_plugins.kernels.adam_loop import Coefficients
from trainer_plugins.kernels.codes import Place
from trainer_plugins.kernels.elements import TOKENS, Operand
from trainer_plugins.kernels.threads import claim, kernel
from trainer_plugins.kernels.vectors import F32, I32, LANES, Group, Vector

OPERANDS = ("grad", "weight", "master", "upper", "m", "m_scales", "v", "v_scales", "largest", "largest_scales")
_GOLDEN, _MIXER = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)
_ROOT_GUESS, _ROOT_STEP, _ROOT_FACTOR = 0x5F1FFFF9, 2.389245, 1 / 0.703952
# Added to one random number a group, these give neighbouring lanes different noise.
_LANE_NOISE = np.random.RandomState(0).randint(-(2**31), 2**31, 16).tolist() * (LANES // 16)


def _root_times_factor(values: Vector) -> Vector:
    """Within 0.07%: a guess at 1 / root from the float's bits, and one step of Newton's method.

    The exact root would take a fifth of the loop's time, for digits that the moments do not have.
    """
    builder = values.builder
    inverse = (Vector.splat(builder, I32(_ROOT_GUESS)) - (values.cast("bitcast", I32) >> 1)).cast("bitcast", F32)
    root = values * inverse
    return root * (Vector.splat(builder, F32(_ROOT_STEP)) - root * inverse)


def _emit_group(
    group: Group, at: Mapping[str, Any], table: Coefficients, noise: Vector, kinds: Mapping[str, Any]
) -> None:
    weight, master = Place(at["weight"], kinds["weight"]), Place(at["master"], kinds["master"], at["upper"])
    first, second, largest = (Place(at[n], kinds["moment"], at[f"{n}_scales"]) for n in ("m", "v", "largest"))
    is_split = isinstance(master.stored, types.Integer)
    w = codes.load_master(group, master) if is_split else codes.load_float(group, master if master.stored else weight)
    g = codes.load_float(group, Place(at["grad"], kinds["grad"]))
    builder, scale = group.builder, table.scale
    if kinds["penalties"]:
        g, scale = g * scale, F32(1)
        g = g.where("<", table.low, table.low, g.where(">", table.high, table.high, g))
        g = g + w * table.l2 + w.where(">", 0, 1, w.where("<", 0, -1, w)) * table.l1
    if (kinds["grad"], kinds["moment"]) != (types.uint16, types.uint16):  # noise could carry a NaN's bits into its sign
        g = g.where("<", np.inf, g, Vector.splat(builder, F32(np.inf)))
    rest1, rest2 = (builder.fmul(builder.fsub(F32(1), beta), scale) for beta in (table.beta1, table.beta2))
    m = codes.load_moment(group, first, signed=True) * table.beta1 + g * rest1
    v = codes.load_moment(group, second, signed=False) * table.beta2 + g * builder.fmul(rest2, scale) * g
    peak = v
    if kinds["largest"]:
        so_far = codes.load_moment(group, largest, signed=False)
        peak = v.where("<", so_far, so_far, v)
        codes.store_moment(group, largest, peak, noise, signed=False)
    # The encodings come between the steps of the longest chain, so that the processor has work while it waits.
    divisor = _root_times_factor(peak) + builder.fmul(table.epsilon, F32(_ROOT_FACTOR))
    codes.store_moment(group, first, m, noise, signed=True)
    step = m / divisor
    codes.store_moment(group, second, v, noise, signed=False)
    w = w * table.keep - step * builder.fmul(table.rate, F32(_ROOT_FACTOR))
    if is_split:
        upper = codes.store_master(group, master, w, noise << 24)
        if kinds["upper"]:  # it is not the weight itself
            group.store(weight.address, upper)
        return
    codes.store_float(group, weight, w)
    if master.stored:
        codes.store_float(group, master, w)


@intrinsic
def _group(_: Any, at: Any, table: Any, number: Any, length: Any, random: Any, tokens: Any) -> Any:
    names = ("grad", "weight", "master", "upper", "moment", "largest", "penalties")
    kinds = {name: getattr(token, "dtype", None) for name, token in zip(names, tokens, strict=True)}

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        addresses = {name: builder.extract_value(args[0], index) for index, name in enumerate(OPERANDS)}
        coefficients = Coefficients(*(builder.extract_value(args[1], index) for index in range(len(table))))
        noise = Vector.of(builder, I32, _LANE_NOISE) + builder.trunc(args[4], I32)
        _emit_group(
            Group(builder, args[2], None if length == types.none else args[3]), addresses, coefficients, noise, kinds
        )

    return types.void(at, table, types.int64, length, types.uint64, tokens), emit


@kernel()
def _random(counter: np.uint64) -> np.uint64:
    mixed = counter * _GOLDEN
    return ((mixed ^ (mixed >> np.uint64(32))) * _MIXER) >> np.uint64(32)


@kernel()
def _compact_adam(cursor: Any, params: Any, lengths: Any, at: Any, table: Any, seeds: Any, tokens: Any) -> None:
    rows = claim(cursor, range(0))
    while len(rows):
        for row in rows:
            a, c = at[:, row], table[:, params[row]]
            addresses = a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9]
            coefficients = c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7], c[8], c[9]
            seed, (full, rest) = _random(seeds[row]) << np.uint64(32), divmod(lengths[row], LANES)
            for number in range(full):
                _group(addresses, coefficients, number, None, _random(seed + np.uint64(number)), tokens)
            if rest:
                _group(addresses, coefficients, full, rest, _random(seed + np.uint64(full)), tokens)
        rows = claim(cursor, rows)


def compact_adam(
    params: np.ndarray,
    lengths: np.ndarray,
    coefficients: np.ndarray,
    seeds: np.ndarray,
    operands: Mapping[str, Operand],
) -> None:
    """`operands` has those of OPERANDS that exist. A row's noise depends on its seed alone."""
    named = Coefficients(*coefficients)
    has_penalties = named.l1.any() or named.l2.any() or np.isfinite([named.low, named.high]).any()
    at = np.array([operands.get(name, operands["weight"]).addresses for name in OPERANDS])
    types_of = (operands.get(name) for name in ("grad", "weight", "master", "upper", "m", "largest"))
    tokens = *(operand and TOKENS[operand.dtype] for operand in types_of), TOKENS["float32"] if has_penalties else None
    threads.run(_compact_adam, len(lengths), int(lengths.sum()), params, lengths, at, coefficients, seeds, tokens)
