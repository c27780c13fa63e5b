"""Between compact state and float32, for checkpoints and for the user's code."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from trainer_plugins.kernels import codes, threads
from trainer_plugins.kernels.codes import Place
from trainer_plugins.kernels.elements import TOKENS
from trainer_plugins.kernels.threads import claim, kernel
from trainer_plugins.kernels.vectors import I32, LANES, Group, Vector

_HALF_A_STEP = -(2**31)  # as noise, it rounds to the nearest


def _coder(*, encodes: bool) -> Any:
    @intrinsic
    def code_group(_: Any, at: Any, number: Any, length: Any, token: Any, signed: Any) -> Any:
        is_master, has_sign = token.dtype.signed, signed != types.none

        def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
            plain, coded, beside = (builder.extract_value(args[0], index) for index in range(3))
            group, place = Group(builder, args[1], args[2]), Place(coded, token.dtype, beside)
            if not encodes:
                found = (
                    codes.load_master(group, place) if is_master else codes.load_moment(group, place, signed=has_sign)
                )
                return codes.store_float(group, Place(plain, types.float32), found)
            values = codes.with_plain_nan(codes.load_float(group, Place(plain, types.float32)))
            noise = Vector.splat(builder, I32(_HALF_A_STEP))
            if is_master:
                codes.store_master(group, place, values, noise)
            else:
                codes.store_moment(group, place, values, noise, signed=has_sign)

        return types.void(at, types.int64, types.int64, token, signed), emit

    return code_group


_encode_group, _decode_group = _coder(encodes=True), _coder(encodes=False)


@kernel()
def _code(cursor: Any, lengths: Any, at: Any, token: Any, signed: Any, encodes: bool) -> None:
    rows = claim(cursor, range(0))
    while len(rows):
        for row in rows:
            addresses = at[0, row], at[1, row], at[2, row]
            for number in range(-(-lengths[row] // LANES)):
                length = min(LANES, lengths[row] - number * LANES)
                if encodes:
                    _encode_group(addresses, number, length, token, signed)
                else:
                    _decode_group(addresses, number, length, token, signed)
        rows = claim(cursor, rows)


def convert(lengths: np.ndarray, at: np.ndarray, dtype: str, *, signed: bool, encodes: bool) -> None:
    """`at` has three addresses for each row: of the float32 values, of the codes, and of what goes beside those."""
    threads.run(_code, len(lengths), int(lengths.sum()), lengths, at, TOKENS[dtype], signed or None, encodes)
