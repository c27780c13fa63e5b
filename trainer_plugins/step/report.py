"""The line that tells the user what lives where."""

from trainer_plugins.compat import devices
from trainer_plugins.log import size_text
from trainer_plugins.step.plan import LanePlan, Plan


def describe(plan: Plan) -> str:
    return "--offload_optimizer: " + _offload(plan)


def _offload(plan: Plan) -> str:
    name = type(plan.optimizer).__name__
    offloaded = [lane for lane in plan.lanes if lane.traits.offloaded]
    kept = [lane for lane in plan.lanes if not lane.traits.offloaded]
    updates = {"the fused host update" if lane.on_host else f"{name}'s own operator" for lane in offloaded or kept}
    how = " and ".join(sorted(updates)) or "no update"
    if devices.kind() == "cpu":
        return f"on the CPU there is nothing to move; {_size(plan.lanes)} of {name} state gets {how} in place."
    moved = sum(lane.state_bytes for lane in offloaded)
    return (
        f"{_size(offloaded)} of {name} state lives in host memory and gets {how}, which frees {moved:,} bytes on "
        f"{devices.kind()}; weights, gradients and {_size(kept)} of state stay there."
    )


def _size(lanes: list[LanePlan]) -> str:
    return size_text(sum(lane.state_bytes for lane in lanes))
