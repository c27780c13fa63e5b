"""The line that tells the user what lives where."""

from typing import Any

from trainer_plugins.compat import clips, devices, optimizers
from trainer_plugins.log import size_text
from trainer_plugins.parallel.options import Parallel
from trainer_plugins.step.lane_plan import LanePlan
from trainer_plugins.step.plan import Plan
from trainer_plugins.storage.gradients import SPARSE


def describe(plan: Plan) -> str:
    options = plan.options
    parts = [
        f"--auto_dp: {_parallel(plan, options.parallel)}" if options.parallel else "",
        f"--offload_optimizer: {_offload(plan)}" if options.offload else "",
        f"--flatten_param_grads: {_flatten(plan)}" if options.flatten else "",
        *_custom_clips(plan),
    ]
    return " ".join(part for part in parts if part) or "The optimizer state is whole again."


def _custom_clips(plan: Plan) -> list[str]:
    if not any(lane.traits.level or lane.traits.host_sum for lane in plan.lanes):
        return []
    return [
        f"{type(clip).__name__} may compute anything, so whole gradients are brought to the device while it runs; "
        "paddle.nn's three clips need no such memory."
        for clip in _clips(plan)
        if clips.describe(clip).kind == clips.CUSTOM
    ]


def _clips(plan: Plan) -> list[Any]:
    return list(dict.fromkeys(optimizers.option(plan.optimizer, group, "grad_clip") for group in plan.groups))


def _parallel(plan: Plan, parallel: Parallel) -> str:
    averaged = f"gradients are averaged over {parallel.ranks.count} ranks"
    if plan.on_mesh:
        return f"{averaged}, and the stock update runs on the distributed tensors."
    sharded = ("nothing is", "the state is", "state and gradients are", "state, gradients and weights are")
    whole = f", except for {len(parallel.excluded)} excluded tensors" if parallel.excluded and parallel.level else ""
    return f"{averaged}, and {sharded[parallel.level]} sharded{whole}; this rank holds {_size(plan.lanes)} of state."


def _flatten(plan: Plan) -> str:
    joined = [lane for lane in plan.lanes if lane.traits.gradient != SPARSE]
    tensors, buckets = sum(len(lane.members) for lane in joined), sum(len(lane.layout.buckets) for lane in joined)
    notes = [f"{tensors} tensors are joined in {buckets} buckets"]
    for lane in plan.lanes:
        if not lane.rule.elementwise:
            name = type(plan.optimizer).__name__
            notes.append(f"{name} updates {len(lane.members)} tensors one by one, because {lane.rule.why_whole}")
    for clip in _clips(plan):
        if clips.describe(clip).kind in (clips.NORM, clips.CUSTOM):
            notes.append(f"{type(clip).__name__} sees each tensor by itself")
    return "; ".join(notes) + "."


def _offload(plan: Plan) -> str:
    name = type(plan.optimizer).__name__
    offloaded = [lane for lane in plan.lanes if lane.traits.offloaded]
    kept = [lane for lane in plan.lanes if not lane.traits.offloaded]
    updates = {"the fused host update" if lane.on_host else f"{name}'s own operator" for lane in offloaded or kept}
    how = " and ".join(sorted(updates)) or "no update"
    on_disk = f"in {plan.options.offload.directory}" if plan.options.offload and plan.disk_bytes() else None
    if devices.kind() == "cpu" and not on_disk:
        return f"on the CPU there is nothing to move; {_size(plan.lanes)} of {name} state gets {how} in place."
    freed = sum(lane.state_bytes for lane in offloaded)
    gradients = (
        "go to the host during the backward pass"
        if plan.options.offload and plan.options.offload.gradients
        else "stay too"
    )
    return (
        f"{_size(offloaded)} of {name} state lives {on_disk or 'in host memory'} and gets {how}, which frees "
        f"{freed:,} bytes on {devices.kind()}; weights and {_size(kept)} of state stay there, "
        f"and gradients {gradients}."
    )


def _size(lanes: list[LanePlan]) -> str:
    return size_text(sum(lane.state_bytes for lane in lanes))
