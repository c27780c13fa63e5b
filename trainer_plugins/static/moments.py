"""Adam's moments on the host."""

from trainer_plugins.compat.paddle import op_names, pir
from trainer_plugins.compat.paddle.pir import Program
from trainer_plugins.static.programs import Programs
from trainer_plugins.static.report import Report


def offload_optimizer_state(main_program: Program, startup_program: Program) -> Report:
    """Keeps the moments of Adam and AdamW on the host. Each is on the device only around its own update."""
    programs, report, wanted = Programs(main_program, startup_program), Report(), []
    for update in programs.updates:
        if update.op.name() not in op_names.ADAMS:
            report.left[update.name] = f"{update.op.name()} is not the update of Adam or AdamW"
        elif pir.is_on_host(update.stored("moment1")):
            report.left[update.name] = "the moments are on the host already"
        else:
            report.moved.append(update.name)
            wanted += [(update, operand) for operand in op_names.MOMENTS if operand in update.operands]
    programs.offload(wanted)
    return report
