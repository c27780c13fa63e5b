"""A persistent half copy of each parameter, cast once after its update, and the fp32 value on the host."""

from typing import Any

from trainer_plugins.compat.paddle import collectives, op_names, pir, tensors
from trainer_plugins.compat.paddle.pir import Operation, Program
from trainer_plugins.foundation import dtypes
from trainer_plugins.static import foreign_loads
from trainer_plugins.static.ledger import HalfCopy
from trainer_plugins.static.programs import Programs, Update
from trainer_plugins.static.report import Report

HAS_COPY = "it has a half copy already"


def cast_parameters_in_optimizer(
    main_program: Program, startup_program: Program, *, dp_group: Any = None, mp_group: Any = None
) -> Report:
    """Keeps a half copy of each fp32 parameter, so that the forward and backward passes cast none.

    With process groups, the startup program first broadcasts each parameter over `dp_group`, and over `mp_group`
    unless it `is_distributed`.
    """
    programs = Programs(main_program, startup_program)
    report = keep_half_copies(programs, fusion_reads=False)
    broadcast_parameters(programs, dp_group, mp_group)
    return report


def offload_master_parameters(
    main_program: Program, startup_program: Program, *, dp_group: Any = None, mp_group: Any = None
) -> Report:
    """Keeps the fp32 parameters on the host, and half copies on the device. At O2 it moves the master weights.

    The groups are as in `cast_parameters_in_optimizer`.
    """
    programs = Programs(main_program, startup_program)
    report = offload_masters(programs, keep_half_copies(programs, fusion_reads=True))
    broadcast_parameters(programs, dp_group, mp_group)
    return report


def keep_half_copies(programs: Programs, fusion_reads: bool) -> Report:
    report, wanted = Report(), []
    for update in programs.updates:
        casts, reason = _casts_of(update, fusion_reads)
        if update.name in programs.ledger.halves and not reason:
            report.left[update.name] = HAS_COPY
        elif reason or not casts:
            report.left[update.name] = reason or "it is never cast to half precision"
        else:
            report.moved.append(update.name)
            wanted.append((update, casts))
    updated = {update.name for update in programs.updates}
    for name, param in programs.parameters.items():
        if name not in updated and any(map(_casts_to_half, param.all_used_ops())):
            report.left[name] = "no optimizer updates it"
    if wanted:
        foreign_loads.watch_while_alive(programs.ledger)
    with pir.editing(programs.main):
        for update, casts in wanted:
            _replace_casts(programs, update, casts)
    if programs.startup:
        with pir.editing(programs.startup):
            for name in report.moved:
                half = programs.ledger.halves[name].value
                pir.insert_after(programs.outputs[name])
                programs.outputs[half.name] = pir.add_output(
                    pir.cast(programs.first_value(name), half.dtype), half.name
                )
    return report


def offload_masters(programs: Programs, casts: Report) -> Report:
    """`casts` is the report of `keep_half_copies`, which gives the reasons."""
    report, wanted = Report(left=dict(casts.left)), []
    for update in programs.updates:
        operand = "master_param" if "master_param" in update.operands else "param"
        if pir.is_on_host(update.stored(operand)):
            report.left[update.name] = "its fp32 value is on the host already"
        elif operand == "master_param" or casts.left.get(update.name, HAS_COPY) == HAS_COPY:
            report.moved.append(update.name)
            report.left.pop(update.name, None)
            wanted.append((update, operand))
    programs.offload(wanted)
    return report


def broadcast_parameters(programs: Programs, dp_group: Any, mp_group: Any) -> None:
    params = programs.parameters.values()
    for group, is_mp in ((dp_group, False), (mp_group, True)):
        if group is not None:
            ranks = collectives.of_group(group)
            programs.broadcast_at_startup([(p.name, ranks) for p in params if not (is_mp and p.is_distributed)])


def _casts_of(update: Update, fusion_reads: bool) -> tuple[list[Operation], str | None]:
    """The parameter's casts to half precision, and what else keeps it from having a half copy."""
    param, casts = update.stored("param"), []
    if pir.is_on_host(param):
        return [], None
    if tensors.dtype_name(param.dtype) != "float32":
        return [], f"it is {tensors.dtype_name(param.dtype)}, not fp32"
    for op in param.all_used_ops():
        if _casts_to_half(op):
            casts.append(op)
        elif op.id() != update.op.id() and (fusion_reads or not _only_fuses(op)):
            return casts, f"{'coalesce_tensor' if _only_fuses(op) else op.name()} also reads it in fp32"
    return casts, "it is cast to both half types" if len({str(op.result(0).dtype) for op in casts}) > 1 else None


def _casts_to_half(op: Operation) -> bool:
    return op.name() == op_names.CAST and tensors.dtype_name(op.result(0).dtype) in dtypes.HALF


def _only_fuses(op: Operation) -> bool:
    """Gradient fusion takes the parameters for their shapes."""
    users = op.result(0).all_used_ops() if op.name() == op_names.COMBINE else []
    return bool(users) and all(user.name().startswith(op_names.COALESCE) for user in users)


def _replace_casts(programs: Programs, update: Update, casts: list[Operation]) -> None:
    param, dtype = update.stored("param"), casts[0].result(0).dtype
    pir.insert_after(param.get_defining_op())
    half = pir.variable(foreign_loads.half_name(param.name), param.shape, dtype)
    for cast in casts:
        cast.result(0).replace_all_uses_with(half)
        cast.erase()
    pir.insert_after(update.op)
    write = pir.write(pir.cast(pir.result(update.op, "param_out"), dtype), half).get_defining_op()
    programs.ledger.halves[param.name] = HalfCopy(half, write)
    programs.ledger.hidden.add(half.get_defining_op().id())
