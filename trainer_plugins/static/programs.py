"""A pair of programs, checked before anything is changed, and the edits that the rewrites share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from trainer_plugins.compat import names
from trainer_plugins.compat.paddle import op_names, pir, static_io
from trainer_plugins.compat.paddle.collectives import Ranks
from trainer_plugins.compat.paddle.pir import Operation, Program, Value
from trainer_plugins.static.ledger import Ledger

ALREADY_RUN = object()  # in place of a startup program whose work is done


@dataclass
class Update:
    """An optimizer's operator."""

    op: Operation
    operands: dict[str, int]

    def stored(self, operand: str) -> Value:
        """The variable behind an operand, whether or not it is fetched from the host."""
        value = self.op.operand_source(self.operands[operand])
        source = value.get_defining_op()
        return source.operand_source(0) if source.name() == op_names.FETCH else value

    def state(self) -> list[str]:
        """The operands that are variables of this update alone."""
        others = [name for name in self.operands if name not in op_names.NOT_STATE]
        return [name for name in others if pir.is_stored(self.stored(name))]

    @property
    def name(self) -> str:
        return self.stored("param").name


class Programs:
    def __init__(self, main: Program, startup: Program) -> None:
        names.require(names.Feature.STATIC)
        if not pir.is_program(main) or not (startup is ALREADY_RUN or pir.is_program(startup)):
            raise TypeError(
                "These rewrites take programs of PIR, Paddle 3's IR. For a program in the old IR, build it again "
                "without FLAGS_enable_pir_api=0 and outside OldIrGuard."
            )
        self.main, self.startup = main, None if startup is ALREADY_RUN else startup
        self.updates = _updates(main)
        self.parameters = {param.name: param for param in pir.parameters(main)}
        self.outputs = pir.outputs(startup) if self.startup else {}
        if not self.updates and static_io.attached(main) is None:
            raise ValueError("The main program has no optimizer. Call optimizer.minimize before rewriting it.")
        for update in self.updates if self.startup else ():
            for value in map(update.stored, ["param", *update.state()]):
                if value.name not in self.outputs or self.outputs[value.name].operand_source(0).shape != value.shape:
                    raise ValueError(
                        f"The startup program does not belong to the main one: it does not create {value.name} of "
                        f"shape {value.shape}. Pass the two programs of one program_guard, the main one first."
                    )

    @property
    def ledger(self) -> Ledger:
        return Ledger.of(self.main)

    def offload(self, wanted: Sequence[tuple[Update, str]]) -> None:
        """Keeps each operand on the host: it is fetched just before its update, and written back just after."""
        moved = [update.stored(operand).name for update, operand in wanted]
        with pir.editing(self.main):
            for update, operand in wanted:
                stored = update.stored(operand)
                home = pir.declare_on_host(stored)
                if not home.is_same(stored):
                    self.ledger.hidden.add(home.get_defining_op().id())
                pir.insert_before(update.op)
                update.op.operand(update.operands[operand]).set_source(pir.to_device(home))
                pir.insert_after(update.op)
                pir.write(pir.to_host(pir.result(update.op, f"{operand}_out")), home)
        self.ledger.on_host.update(moved)
        if self.startup:
            with pir.editing(self.startup):
                for output in (self.outputs[name] for name in moved):
                    pir.insert_before(output)
                    pir.set_output(output, pir.to_host(output.operand_source(0)))

    def first_value(self, name: str) -> Value:
        """A variable's value in the startup program, before any copy to the host."""
        value = self.outputs[name].operand_source(0)
        return value.get_defining_op().operand_source(0) if name in self.ledger.on_host else value

    def broadcast_at_startup(self, wanted: Sequence[tuple[str, Ranks]]) -> None:
        """Everything that reads a parameter's first value, its first cast too, then gets that of the first rank."""
        if not self.startup:
            return
        with pir.editing(self.startup):
            for name, ranks in wanted:
                if ranks.count > 1 and name in self.outputs and (name, ranks) not in self.ledger.broadcast:
                    self.ledger.broadcast.add((name, ranks))
                    pir.replace_by(self.first_value(name), partial(pir.broadcast, ranks=ranks, root=0))


def _updates(main: Program) -> list[Update]:
    updates = []
    for op in main.global_block().ops:
        operands = pir.operands(op)
        if "param" in operands and "grad" in operands:
            update = Update(op, operands)
            if not pir.is_stored(update.stored("param")):
                raise ValueError(f"{op.name()} updates several parameters, or a part of one. Turn off that fusion.")
            updates.append(update)
    return updates
