"""The line that tells the user what lives where."""

from trainer_plugins.compat.paddle import clips, devices
from trainer_plugins.foundation.log import size_text
from trainer_plugins.parallel.data_parallel import Parallel
from trainer_plugins.planning.compact import EXACT
from trainer_plugins.planning.planner import LanePlan, Tier
from trainer_plugins.planning.specs import SPARSE
from trainer_plugins.step.blueprint import Blueprint


def describe(blueprint: Blueprint) -> str:
    parts = [
        f"--auto_dp: {_parallel(blueprint, blueprint.parallel)}" if blueprint.parallel else "",
        f"--offload_optimizer: {_offload(blueprint)}" if blueprint.placement.offload else "",
        _streaming(blueprint),
        _rounding(blueprint),
        _rounded_weights(blueprint),
        f"--flatten_param_grads: {_flatten(blueprint)}" if blueprint.placement.flatten else "",
        *_custom_clips(blueprint),
    ]
    return " ".join(part for part in parts if part) or "The optimizer state is whole again."


def _rounding(blueprint: Blueprint) -> str:
    offload = blueprint.placement.offload
    if offload is None or offload.state_bits == EXACT:
        return ""
    count = sum(len(lane.specs) for lane in blueprint.plan.lanes if lane.traits.state_bits != EXACT)
    return (
        f"--offload_state_bits {offload.state_bits} rounds the state of {count} tensors, which changes the mathematics."
    )


def _rounded_weights(blueprint: Blueprint) -> str:
    if not (lanes := [lane for lane in blueprint.plan.frozen if lane.traits.frozen_bits]):
        return ""
    exact, rounded = sum(spec.weight_bytes for lane in lanes for spec in lane.specs), sum(x.weight_bytes for x in lanes)
    return (
        f"--offload_frozen_bits {blueprint.placement.frozen_bits} rounds {sum(len(lane.specs) for lane in lanes)} "
        f"frozen matrices from {size_text(exact)} to {size_text(rounded)}, which changes the mathematics."
    )


def _streaming(blueprint: Blueprint) -> str:
    placement, lanes = blueprint.placement, (*blueprint.plan.lanes, *blueprint.plan.frozen)
    streamed = sum(lane.weight_bytes for lane in lanes if lane.traits.streamed)
    where = placement.directory or "host memory"
    found = [f"--offload_parameters: {size_text(streamed)} of weights stream from {where}."] * bool(streamed)
    if placement.offload and placement.offload.activations and placement.has_device:
        found.append("--offload_activations: what the backward pass needs waits in host memory.")
    return " ".join(found)


def _custom_clips(blueprint: Blueprint) -> list[str]:
    if not any(lane.traits.level or lane.traits.host_sum for lane in blueprint.plan.lanes):
        return []
    return [
        f"{type(clip).__name__} may compute anything, so whole gradients are brought to the device while it runs; "
        "paddle.nn's three clips need no such memory."
        for clip in _clips(blueprint)
        if clips.describe(clip).kind == clips.CUSTOM
    ]


def _clips(blueprint: Blueprint) -> list[clips.GradientClip | None]:
    return list(dict.fromkeys(blueprint.clips()))


def _parallel(blueprint: Blueprint, parallel: Parallel) -> str:
    averaged = f"gradients are averaged over {parallel.ranks.count} ranks"
    if blueprint.on_mesh:
        return f"{averaged}, and the stock update runs on the distributed tensors."
    sharded = ("nothing is", "the state is", "state and gradients are", "state, gradients and weights are")
    whole = (
        f", except for {len(parallel.excluded)} excluded tensors"
        if parallel.excluded and blueprint.placement.level
        else ""
    )
    held = _size(blueprint.plan.lanes)
    return f"{averaged}, and {sharded[blueprint.placement.level]} sharded{whole}; this rank holds {held} of state."


def _flatten(blueprint: Blueprint) -> str:
    joined = [lane for lane in blueprint.plan.lanes if lane.traits.gradient != SPARSE]
    tensors, buckets = sum(len(lane.specs) for lane in joined), sum(lane.layout.bucket_count for lane in joined)
    notes = [f"{tensors} tensors are joined in {buckets} buckets"]
    for lane in blueprint.plan.lanes:
        if lane.traits.why_whole:
            name = type(blueprint.optimizer).__name__
            notes.append(f"{name} updates {len(lane.specs)} tensors one by one, because {lane.traits.why_whole}")
    for clip in _clips(blueprint):
        if clips.describe(clip).kind in (clips.NORM, clips.CUSTOM):
            notes.append(f"{type(clip).__name__} sees each tensor by itself")
    return "; ".join(notes) + "."


def _offload(blueprint: Blueprint) -> str:
    name = type(blueprint.optimizer).__name__
    offloaded = [lane for lane in blueprint.plan.lanes if lane.traits.offloaded]
    kept = [lane for lane in blueprint.plan.lanes if not lane.traits.offloaded]
    updates = {"the fused host update" if lane.host_update else f"{name}'s own operator" for lane in offloaded or kept}
    how = " and ".join(sorted(updates)) or "no update"
    on_disk = (
        f"in {blueprint.placement.directory}"
        if any(lane.traits.state_tier is Tier.DISK and lane.state_bytes for lane in offloaded)
        else None
    )
    if devices.kind() == "cpu" and not on_disk:
        return (
            f"on the CPU there is nothing to move; {_size(blueprint.plan.lanes)} of {name} state gets {how} in place."
        )
    if not any(lane.state_bytes for lane in offloaded) and any(lane.state_bytes for lane in kept):
        moved = f"all {_size(kept)} of {name} state stays on {devices.kind()}"
    else:
        moved = f"{_size(offloaded)} of {name} state lives {on_disk or 'in host memory'} and gets {how}"
        moved += f"; {_size(kept)} stays on {devices.kind()}" * any(lane.state_bytes for lane in kept)
    return moved + "; gradients go to the host during the backward pass" * blueprint.placement.offloads_gradients + "."


def _size(lanes: list[LanePlan]) -> str:
    return size_text(sum(lane.state_bytes for lane in lanes))
