"""Reading and editing programs of Paddle's IR."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import _C_ops
from paddle.base import core, framework

from trainer_plugins.compat.paddle import devices, tensors
from trainer_plugins.compat.paddle.collectives import Ranks
from trainer_plugins.compat.paddle.tensors import Tensor

Program = Any
Operation = Any
Value = Any
_OUTPUT_NAMES = {"builtin.set_parameter": "parameter_name", "builtin.shadow_output": "output_name"}


def is_program(program: Any) -> bool:
    return isinstance(program, paddle.pir.Program)


@contextmanager
def editing(program: Program) -> Iterator[None]:
    """Operators can be inserted inside, whether the caller is in dynamic or static mode."""
    with framework._dygraph_guard(None), paddle.amp.auto_cast(False), paddle.static.program_guard(program):
        yield


def insert_before(op: Operation) -> None:
    paddle.pir.set_insertion_point(op)


def insert_after(op: Operation) -> None:
    paddle.pir.set_insertion_point_after(op)


def exists(value: Value) -> bool:
    """An optional operand that was left out is a value too."""
    return value is not None and value.initialized()


def operands(op: Operation) -> dict[str, int]:
    """The positions of the operands that it has, by name."""
    names = op.get_input_names() if op.name().startswith("pd_op.") else []
    return {name: index for index, name in enumerate(names) if exists(op.operand_source(index))}


def result(op: Operation, name: str) -> Value:
    return op.result(op.get_output_names().index(name))


def is_stored(value: Value) -> bool:
    """Whether it is a variable of the scope."""
    return value.persistable and value.get_defining_op().name() in ("builtin.parameter", "pd_op.data")


def is_on_host(value: Value) -> bool:
    op = value.get_defining_op()
    return op.name() == "pd_op.data" and op.attrs()["place"].is_cpu_place()


def parameters(program: Program) -> list[Value]:
    return [op.result(0) for op in program.global_block().ops if op.name() == "builtin.parameter"]


def outputs(startup: Program) -> dict[str, Operation]:
    """The operators through which a startup program gives each variable its first value."""
    return {op.attrs()[_OUTPUT_NAMES[op.name()]]: op for op in startup.global_block().ops if op.name() in _OUTPUT_NAMES}


def set_output(op: Operation, value: Value) -> None:
    op.operand_source(0).persistable = False  # or it would stay on the device
    value.persistable = True
    op.operand(0).set_source(value)


def add_output(value: Value, name: str) -> Operation:
    value.persistable = True
    paddle._pir_ops.set_persistable_value(value, name)
    return value.all_used_ops()[0]


def variable(name: str, shape: list[int], dtype: Any, on_host: bool = False) -> Value:
    value = _C_ops.data(name, shape, dtype, paddle.CPUPlace() if on_host else core.Place())
    value.persistable = True
    return value


def declare_on_host(value: Value) -> Value:
    """The variable as one that lives on the host. Without this the executor brings it to the device before all else."""
    op = value.get_defining_op()
    insert_after(op)
    twin = variable(value.name, value.shape, value.dtype, on_host=True)
    if op.name() == "builtin.parameter":  # which has no place, and stays for the code that holds it
        return twin
    op.copy_attrs_from(twin.get_defining_op())
    twin.get_defining_op().erase()
    return value


def to_device(value: Value) -> Value:
    return value if devices.kind() == "cpu" else _C_ops.memcpy_h2d(value, 1)


def to_host(value: Value) -> Value:
    """Pageable under CUDA too: the executor cannot write a pinned value into a variable."""
    return _C_ops.memcpy(value, 0)


def write(value: Value, into: Value) -> Value:
    return _C_ops.assign_out_(value, into)


def cast(value: Value, dtype: Any) -> Value:
    return _C_ops.cast(value, dtype)


def broadcast(value: Value, ranks: Ranks, root: int) -> Value:
    if devices.kind() == "cpu" and tensors.dtype_name(value.dtype) == "bfloat16":  # gloo's operator lacks the type
        return cast(broadcast(cast(value, core.DataType.FLOAT32), ranks, root), value.dtype)
    return _C_ops.broadcast(value, ranks.group.id, root)


def average(value: Value, ranks: Ranks) -> Value:
    return _C_ops.all_reduce(
        _C_ops.scale(value, 1 / ranks.count, 0.0, True), ranks.group.id, paddle.distributed.ReduceOp.SUM
    )


def replace_by(value: Value, change: Callable[[Value], Value]) -> None:
    """Everything that reads `value` now reads `change(value)`."""
    readers = [operand for op in value.all_used_ops() for operand in op.operands() if value.is_same(operand.source())]
    insert_after(value.get_defining_op())
    changed = change(value)
    changed.persistable, value.persistable = value.persistable, False
    for operand in readers:
        operand.set_source(changed)


class Attic:
    """Takes operators out of their program. Erasing one would leave the user's `Value` of it pointing at nothing."""

    def __init__(self) -> None:
        self._program = paddle.static.Program()
        with editing(self._program):
            self._anchor = paddle.full([1], 0.0).get_defining_op()

    def take(self, value: Value) -> None:
        value.get_defining_op().move_before(self._anchor)


def scope_tensor(name: str) -> Tensor | None:
    """A variable of the current scope, over the same memory."""
    found = paddle.static.global_scope().find_var(name)
    if found is None or not found.get_tensor()._is_initialized():
        return None
    tensor = core.eager.Tensor()
    tensor.get_tensor()._share_data_with(found.get_tensor())
    return tensor


def set_scope_tensor(name: str, tensor: Tensor) -> None:
    scope = paddle.static.global_scope()
    (scope.find_var(name) or scope.var(name)).get_tensor()._share_data_with(tensor.get_tensor())


def clear_scope_tensor(name: str) -> None:
    paddle.static.global_scope().find_var(name).get_tensor()._clear()


def eagerly() -> Any:
    """A context in which operators run at once, on the current device."""
    return paddle.base.dygraph.guard(framework._current_expected_place())
