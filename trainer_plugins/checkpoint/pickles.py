"""The files of `paddle.save`, written a piece at a time and read through a mapping. Stock holds all of one, twice."""

import io
import pickle
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np
import paddle

from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation import dtypes, mapped, progress
from trainer_plugins.hooks import interception

_NAMES = "StructuredToParameterName@@"
_UNFRAMED_BYTES = 1 << 16  # pickle writes bytes of this length or more outside its frames


def save(state_dict: Mapping[str, Any], path: Path) -> None:
    """Like Paddle, it writes a flat dict as arrays and a table of names, and any other with a name at each array."""
    is_flat = all(isinstance(value, Tensor) for value in state_dict.values())
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file, progress.bar(progress.SAVING, _bytes_in(state_dict)):
        file.write(pickle.PROTO + bytes([4]))
        names = {_NAMES: {key: value.name for key, value in state_dict.items()}} if is_flat else {}
        _write(file, {**state_dict, **names}, named=not is_flat)
        file.write(pickle.STOP)


def _bytes_in(value: object) -> int:
    if isinstance(value, Mapping):
        return sum(map(_bytes_in, value.values()))
    return tensors.size(value) if isinstance(value, Tensor) else 0


def _opcodes(value: object) -> bytes:
    """They leave the value on the stack. Protocol 3 has no frames, and numbers what it memoizes."""
    return pickle.dumps(value, 3)[2:-1]


def _write(file: IO[bytes], value: object, *, named: bool) -> None:
    if isinstance(value, dict):
        file.write(pickle.EMPTY_DICT)
        for key, item in value.items():
            file.write(_opcodes(key))
            _write(file, item, named=named)
            file.write(pickle.SETITEM)
    elif not isinstance(value, Tensor):
        file.write(_opcodes(value))
    elif named:
        file.write(_opcodes(value.name))
        _write_array(file, value)
        file.write(pickle.TUPLE2)
    else:
        _write_array(file, value)


def _write_array(file: IO[bytes], tensor: Tensor) -> None:
    """As NumPy pickles one: an empty array, and then its version, shape, type, order and bytes."""
    dtype = dtypes.stored(tensors.dtype_name(tensor.dtype))
    function, arguments, (version, *_) = np.empty(0, dtype).__reduce__()  # type: ignore[str-unpack]
    file.write(_opcodes(function) + _opcodes(arguments) + pickle.REDUCE + pickle.MARK)
    file.writelines(map(_opcodes, (version, tuple(tensor.shape), dtype, False)))
    file.write(pickle.BINBYTES8 + struct.pack("<Q", tensors.size(tensor)))
    for piece in interception.pieces(tensor):
        file.write(piece.data)
        progress.advance(piece.nbytes, progress.SAVING)
    file.write(pickle.TUPLE + pickle.BUILD)


def load(path: Path) -> dict[str, Any]:
    """What `paddle.load` gives with `return_numpy`. Large arrays take no RAM of their own."""
    with path.open("rb") as file:
        try:
            found = _Unpickler(file).load()
        except _Unusual:
            return paddle.load(str(path), return_numpy=True)
    return {key: _resolved(value) for key, value in found.items() if key != _NAMES}


class _Unusual(Exception):
    """The file holds more than arrays and plain data."""


class _Array:
    def __init__(self, *_: object) -> None:
        self.values = np.empty(0)

    def __setstate__(self, state: tuple[int, tuple[int, ...], np.dtype, bool, bytes | np.ndarray]) -> None:
        _, shape, dtype, is_fortran, data = state
        if is_fortran or dtype.hasobject:
            raise _Unusual
        values = np.frombuffer(bytearray(data) if isinstance(data, bytes) else data, dtype)
        self.values = mapped.forgetful(values.reshape(shape))


def _resolved(value: object) -> object:
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], _Array):
        value = value[1]
    if isinstance(value, dict):
        return {key: _resolved(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_resolved, value))
    return value.values if isinstance(value, _Array) else value


class _Unpickler(pickle._Unpickler):
    """The one written in Python, whose steps can be replaced."""

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    read: Any
    append: Any

    def __init__(self, file: io.BufferedReader) -> None:
        super().__init__(file)
        self._file, self._bytes = file, mapped.map_file(file, writable=False)

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("numpy") and name == "_reconstruct":
            return _Array
        if (module.partition(".")[0], name) in _PLAIN:
            return super().find_class(module, name)
        raise _Unusual

    def _load_bytes(self, length_format: str) -> None:
        (length,) = struct.unpack(length_format, self.read(struct.calcsize(length_format)))
        frame = vars(self)["_unframer"].current_frame
        if length < _UNFRAMED_BYTES or frame is not None:
            return self.append(self.read(length))
        start = self._file.tell()
        self.append(self._bytes[start : self._file.seek(start + length)])

    dispatch[pickle.BINBYTES[0]] = lambda self: self._load_bytes("<I")
    dispatch[pickle.BINBYTES8[0]] = lambda self: self._load_bytes("<Q")


_PLAIN = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy", "scalar"),
    ("builtins", "tuple"),
    ("collections", "OrderedDict"),
}
