"""Runs each feature beside its stock run, and reaches one verdict on all ranks."""

import faulthandler
import math
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

import numpy as np

from trainer_plugins.commands import static_run, trainer_run
from trainer_plugins.commands.cases import Case, Job
from trainer_plugins.commands.runs import Run, Unavailable
from trainer_plugins.commands.verdicts import CRASHED, DIFFERENT, SAME, SKIPPED, Row
from trainer_plugins.compat import versions
from trainer_plugins.compat.paddle.collectives import Ranks

_TIME_LIMIT = 300  # seconds for one feature; a rank whose peer has failed would otherwise wait for ever
_WORST_FIRST = (CRASHED, DIFFERENT, SKIPPED, SAME)


def compare(cases: Sequence[Case], ranks: Ranks) -> Iterator[Row]:
    stock_runs: dict[tuple[bool, Job], Run | str] = {}  # or the reason why there is none
    for case in cases:
        if case.needs_ranks and ranks.count == 1:
            yield Row(case.name, SKIPPED, "needs 2 or more ranks: use paddle.distributed.launch")
            continue
        if case.is_frozen and versions.is_paddle_2():
            yield Row(case.name, SKIPPED, f"needs Paddle 3, and this is {versions.paddle_version()}")
            continue
        with _time_limit():
            key = bool(case.rewrites), case.job
            if key not in stock_runs:
                stock_runs[key] = _stock_run(case, ranks)
            row = _judge(case, stock_runs[key], ranks)
            if ranks.count > 1:
                rows = [Row(**fields) for fields in ranks.objects(asdict(row))]
                row = min(rows, key=lambda row: (_WORST_FIRST.index(row.result), -(row.difference or 0)))
        yield row


def _stock_run(case: Case, ranks: Ranks) -> Run | str:
    try:
        run = static_run.train(case.dtype, ()) if case.rewrites else trainer_run.train(case.job, {})
        finite = all(np.isfinite(value.astype(np.float32)).all() for value in run.values.values())
        reason = "" if finite else "the stock run ends with NaN or infinity"
    except Unavailable as error:
        reason = str(error)
    except Exception as error:
        reason = f"the stock run fails: {_brief(error)}"
    # All ranks skip a feature, or none does.
    return max(ranks.objects(reason) if ranks.count > 1 else [reason]) or run


def _judge(case: Case, stock: Run | str, ranks: Ranks) -> Row:
    try:
        if case.rewrites and case.needs_ranks:
            static_run.require_collectives()
    except Unavailable as error:
        stock = str(error)
    if isinstance(stock, str):
        # Without the plain fp32 run of the trainer nothing has been verified, whatever else may pass.
        return Row(case.name, SKIPPED if case.rewrites or case.dtype != "float32" else CRASHED, stock)
    try:
        if case.rewrites:
            run = static_run.train(case.dtype, case.rewrites, split_batch=case.needs_ranks)
        else:
            run = trainer_run.train(case.job, case.flags_on(ranks.count))
    except Exception as error:
        print(f"{case.name}, on rank {ranks.rank}:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
        return Row(case.name, CRASHED, _brief(error))
    (name, difference), tolerance = run.furthest_from(stock), case.tolerance(ranks.count)
    fault = f"is off by more than {tolerance:g}" if math.isfinite(difference) else "is missing, misshapen or not finite"
    return Row(
        case.name,
        SAME if difference <= tolerance else DIFFERENT,
        None if difference <= tolerance else f"{name} {fault}",
        difference if math.isfinite(difference) else None,
        tolerance,
        run.device_bytes,
        stock.device_bytes,
        run.step_seconds,
        stock.step_seconds,
    )


def _brief(error: Exception) -> str:
    """Paddle puts a stack trace before its own messages."""
    text = " ".join(str(error).rpartition("Error Message Summary:\n----------------------")[2].split())
    return f"{type(error).__name__}: {text[:160]}"


@contextmanager
def _time_limit() -> Iterator[None]:
    faulthandler.dump_traceback_later(_TIME_LIMIT, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
