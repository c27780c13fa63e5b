"""Refusals that come before the first step."""

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakSet

import psutil

from trainer_plugins.compat import collectives, optimizers, slots, tensors
from trainer_plugins.compat.tensors import Tensor
from trainer_plugins.kernels.threads import local_ranks
from trainer_plugins.log import size_text
from trainer_plugins.step.options import Options
from trainer_plugins.step.plan import Plan
from trainer_plugins.storage import scratch
from trainer_plugins.updates.lane import Lane

WEIGHTS_CHECKED: "WeakSet[Any]" = WeakSet()  # optimizers resumed from a checkpoint whose weights fit their model
_OTHER_MODEL = (
    "The checkpoint's optimizer state belongs to another model or optimizer: {}. Resume from a checkpoint of this "
    "model, or pass --ignore_load_lr_and_optim to start with new state."
)


def check_room(plan: Plan, final: bool) -> None:
    """Until the plan is `final`, another callback may yet shard the state."""
    wanted, on_disk = plan.host_bytes(), plan.disk_bytes()
    if not final and not plan.options.parallel:
        wanted, on_disk = wanted // collectives.world_size(), on_disk // collectives.world_size()
    if plan.options.offload and plan.options.offload.directory:
        scratch.check_room(plan.options.offload.directory, on_disk)
    present = slots.Tables(plan.optimizer).contents().values()
    held = sum(
        tensors.count(t) * t.element_size()
        for t in present
        if isinstance(t, Tensor) and t.is_dense() and tensors.on_host(t)
    )
    needed, available = wanted * local_ranks(), psutil.virtual_memory().available + held * local_ranks()
    if needed > available:
        raise MemoryError(
            f"The optimizer state needs {size_text(needed)} of host memory, and {size_text(available)} is available. "
            "Put it on disk with --offload_dir, or keep a part on the device with --offload_ratio."
        )


def check_saved_state(plan: Plan, saved: Mapping[str, Any], resuming: bool) -> None:
    """`saved` holds tensors by `Slot.key`."""
    for key, value in saved.items():
        slot = plan.slots.get(key)
        if slot is None:
            # A unified checkpoint lists fp32 weights among the master weights, and XPU builds add scale values.
            if not key.endswith(("_fp32_master_0", ".SCALE_VALUE")) and key != "StructuredToParameterName@@":
                raise ValueError(_OTHER_MODEL.format(f"nothing here has the state {key}"))
        elif tuple(value.shape) != slot.shape:
            raise ValueError(_OTHER_MODEL.format(f"{key} has shape {list(value.shape)}, not {list(slot.shape)}"))
    if resuming and plan.keys and saved.keys() & plan.slots.keys() and not saved.keys() & plan.keys:
        raise ValueError(_OTHER_MODEL.format("all of its state is for parameters that are frozen here"))
    for member in (member for lane in plan.lanes for member in lane.members):
        keys = [slot.key for slot in member.slots if slot.name != slots.MASTER]
        missing = [key for key in keys if key not in saved]
        if 0 < len(missing) < len(keys):
            raise ValueError(_OTHER_MODEL.format(f"it lacks {missing[0]}"))


def check_no_stock_plugin(optimizer: Any) -> None:
    if optimizers.has_stock_plugin(optimizer):
        raise ValueError(
            "PaddleNLP's npu_accelerate_plugin has replaced optimizer.step, and so has trainer_plugins. Remove the "
            "plugin: NpuFlattenCallback, or --flatten_param_grads with trainer_plugins.TrainingArguments, does its job."
        )


def check_wrappers(optimizer: Any, options: Options) -> None:
    for wrapper in optimizers.chain(optimizer):
        if optimizers.updates_by_itself(wrapper):
            raise ValueError(
                "The optimizer of dist.shard_optimizer updates by itself, and would bypass this step. Use the plain "
                "optimizer: sharding levels 1 to 3 do the work of its stages."
            )
        if optimizers.is_look_ahead(wrapper) and options.parallel and options.parallel.level == 3:
            raise ValueError("LookAhead works on whole weights. Train at a sharding level of 2 or less.")


def check_none_taken(lanes: Sequence[Lane]) -> None:
    if any(lane.gradients.pending for lane in lanes):
        raise RuntimeError(
            "A parameter was unfrozen or added in the middle of a step whose gradients are offloaded or sharded. "
            "Do that in on_step_end or, in a plain loop, call sharded_data_parallel again afterwards."
        )


def check_no_gap(plan: Plan, loaded: list[Tensor], new: list[Tensor]) -> None:
    """The state alone cannot tell a smaller model's checkpoint from one with unused parameters.

    So this refuses what the stock optimizer refuses: in the first step, a parameter without state before one with it.
    """
    order = {id(param): index for index, param in enumerate(optimizers.parameters(plan.optimizer))}
    last = max((order[id(param)] for param in loaded), default=-1)
    for param in (param for param in new if order[id(param)] < last):
        raise ValueError(_OTHER_MODEL.format(f"it has no state for {param.name}"))
