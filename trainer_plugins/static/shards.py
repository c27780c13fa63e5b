"""Each parameter has one owner, which updates it, casts it and broadcasts the half copy."""

import heapq
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from trainer_plugins.compat.paddle import collectives, op_names, pir
from trainer_plugins.compat.paddle.collectives import Ranks
from trainer_plugins.compat.paddle.pir import Operation, Program, Value
from trainer_plugins.static.casts import HAS_COPY, broadcast_parameters, keep_half_copies, offload_masters
from trainer_plugins.static.programs import Programs, Update
from trainer_plugins.static.report import Report


def shard_parameter_casts(
    main_program: Program,
    startup_program: Program,
    *,
    group: Any = None,
    owners: Mapping[str, int] | None = None,
    offload: bool = False,
    dp_group: Any = None,
    mp_group: Any = None,
) -> Report:
    """Leaves each parameter's fp32 value and state on one rank. The others hold only its half copy.

    Gradients are averaged over the ranks before they are unscaled and clipped, unless the program reduces them already.

    Args:
        group: The ranks that share the parameters. The default is all.
        owners: Each parameter's rank in `group`, by name. The default balances the bytes.
        offload: Whether the owner keeps the fp32 value on the host.
        dp_group, mp_group: As in `cast_parameters_in_optimizer`.
    """
    programs = Programs(main_program, startup_program)
    ranks = collectives.world() if group is None else collectives.of_group(group)
    for update in programs.updates if owners is not None else ():
        if (owners or {}).get(update.name) not in range(ranks.count):
            raise ValueError(
                f"Parameter {update.name} has no owner. Give it a rank from 0 to {ranks.count - 1} in owners."
            )
    report, ledger = keep_half_copies(programs, fusion_reads=True), programs.ledger
    if offload:
        offload_masters(programs, report)
    broadcast_parameters(programs, dp_group, mp_group)
    broadcast_parameters(programs, ranks.group, None)
    shardable = [update for update in programs.updates if report.left.get(update.name, HAS_COPY) == HAS_COPY]
    wanted = [update for update in shardable if ledger.halves[update.name].owner is None and ranks.count > 1]
    owners = owners or _balanced(wanted, ranks)
    left = report.left | {
        u.name: "it has an owner already" if ranks.count > 1 else "there is one rank" for u in shardable
    }
    report = Report([update.name for update in wanted], left)
    with pir.editing(programs.main):
        for update in programs.updates if ranks.count > 1 else ():
            gradient = _before_clipping(update.op.operand_source(update.operands["grad"]))
            if gradient.get_defining_op().name() not in op_names.REDUCTIONS:
                pir.replace_by(gradient, partial(pir.average, ranks=ranks))
        for update in wanted:
            del report.left[update.name]
            ledger.ranks = ranks
            _shard(programs, update, ranks, owners[update.name])
    return report


def _balanced(updates: list[Update], ranks: Ranks) -> dict[str, int]:
    loads, owners = [(0, rank) for rank in range(ranks.count)], {}
    for size, name in sorted(((math.prod(u.stored("param").shape), u.name) for u in updates), reverse=True):
        load, owners[name] = loads[0]
        heapq.heapreplace(loads, (load + size, owners[name]))
    return owners


def _before_clipping(gradient: Value) -> Value:
    """Follows an update's gradient back to where the backward pass left it. That has only `_grad` forms of these."""
    op = gradient.get_defining_op()
    if op.name() == op_names.SPLIT:  # a result of the loss scaler's operators, which work in place on a list
        position = next(index for index, value in enumerate(op.results()) if value.is_same(gradient))
        while op.name() != op_names.COMBINE:
            op = op.operand_source(0).get_defining_op()
        return _before_clipping(op.operand_source(position))
    if op.name() == op_names.ADD_ALL and _is_penalty(
        (terms := op.operand_source(0).get_defining_op()).operands_source()[-1]
    ):
        return _before_clipping(terms.operand_source(0))
    return _before_clipping(op.operand_source(0)) if op.name() in op_names.CLIPS else gradient


def _is_penalty(value: Value) -> bool:
    while value.get_defining_op().name() in op_names.PENALTY_TERMS:
        value = value.get_defining_op().operand_source(0)
    return pir.is_stored(value)


def _shard(programs: Programs, update: Update, ranks: Ranks, owner: int) -> None:
    half = programs.ledger.halves[update.name]
    variables = [update.stored(operand) for operand in ("param", *update.state())]
    declared = programs.parameters[update.name]  # of which `variables[0]` is the twin on the host, after offload
    half.owner, half.shared = owner, [declared, *variables[1:]]
    pir.insert_before(half.write)
    fresh = half.write.operand_source(0) if ranks.rank == owner else half.value
    half.write.operand(0).set_source(pir.broadcast(fresh, ranks, owner))
    if ranks.rank == owner:
        return
    fetches = [
        source
        for value in update.op.operands_source()
        if pir.exists(value) and (source := value.get_defining_op()).name() == op_names.FETCH
    ]
    _erase_with_users(update.op)
    for fetch in fetches:
        fetch.erase()
    for value in variables[1:]:  # Adamax advances its power in an operator of its own
        while users := value.all_used_ops():
            _erase_with_users(users[0])
    for value in (declared, *variables):
        programs.ledger.attic.take(value)
    for name in {value.name for value in variables}:
        programs.ledger.on_host.discard(name)
        if output := programs.outputs.pop(name, None):
            output.operand_source(0).persistable = False
            output.erase()


def _erase_with_users(op: Operation) -> None:
    for value in op.results():
        while pir.exists(value) and (users := value.all_used_ops()):
            _erase_with_users(users[0])
    op.erase()
