"""Refusals that come before the first step."""

from trainer_plugins.compat.paddle import collectives, devices, optimizers, slots, tensors
from trainer_plugins.compat.paddle.optimizer_facts import OptimizerFacts
from trainer_plugins.compat.paddle.optimizers import AnyOptimizer
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation import host_limits
from trainer_plugins.foundation.host_limits import local_ranks
from trainer_plugins.foundation.log import logger, size_text
from trainer_plugins.memory import scratch
from trainer_plugins.planning import footprint
from trainer_plugins.planning.placement import Placement
from trainer_plugins.step.blueprint import Blueprint
from trainer_plugins.streaming import placing


def check_room(blueprint: Blueprint, *, final: bool) -> None:
    """Until the blueprint is `final`, another callback may yet shard the state."""
    placement, stored = blueprint.placement, footprint.stored(blueprint.plan)
    shares = 1 if final or placement.sharding else collectives.world_size()
    wanted = stored.host + (0 if placement.has_device else footprint.device_state(blueprint.plan))
    if placement.directory:
        # Without our own parallelism the ranks do not wait for each other, and the others may have taken their room.
        neighbours = local_ranks() if placement.sharding or not final else 1
        scratch.check_room(placement.directory, stored.disk // shares * neighbours)
        if host_limits.is_in_memory(placement.directory):
            wanted += stored.disk
            if final:
                logger.warning("--offload_dir %s is in RAM (tmpfs), so it saves none. Use a disk.", placement.directory)
    present = slots.StateTables(blueprint.optimizer).contents().values()
    held = sum(tensors.size(t) for t in present if isinstance(t, Tensor) and t.is_dense() and tensors.on_host(t))
    if blueprint.model and placement.offloads_parameters:
        planned = {spec.name for spec in blueprint.plan.specs}  # buffers are in neither figure
        in_ram = [one for one in placing.host_copies(blueprint.model) if not one.is_on_disk]
        held += sum(one.size for one in in_ram if one.tensor.name in planned)
    needed, available = wanted // shares * local_ranks(), host_limits.memory().available + held * local_ranks()
    if needed > available and placement.offloads_parameters:
        raise MemoryError(
            f"The weights, gradients and optimizer state need {size_text(needed)} of host memory, and "
            f"{size_text(available)} is available. Put weights and state on disk with --offload_dir, shrink the state "
            "with --offload_state_bits, or train adapters."
        )
    if needed > available:
        raise MemoryError(
            f"The optimizer state needs {size_text(needed)} of host memory, and {size_text(available)} is available. "
            "Put it on disk with --offload_dir, or keep a part on the device with --offload_ratio."
        )


def check_layers_fit(blueprint: Blueprint) -> None:
    """A streamed weight is on the device together with its gradient."""
    lanes = [lane for lane in (*blueprint.plan.lanes, *blueprint.plan.frozen) if lane.traits.streamed]
    sizes = {spec.name: spec.training_bytes - spec.state_bytes for lane in lanes for spec in lane.specs}
    if sizes and blueprint.model and max(sizes.values()) > devices.capacity():
        paths = {param.name: path for path, param in blueprint.model.named_parameters()}
        largest = max(sizes, key=sizes.__getitem__)
        raise placing.too_large(f"The layer of {paths[largest]}", sizes[largest])


def check_no_stock_plugin(optimizer: AnyOptimizer) -> None:
    if optimizers.has_stock_plugin(optimizer):
        raise ValueError(
            "PaddleNLP's npu_accelerate_plugin has replaced optimizer.step, and so has trainer_plugins. Remove the "
            "plugin: NpuFlattenCallback, or --flatten_param_grads with trainer_plugins.TrainingArguments, does its job."
        )


def check_wrappers(found: OptimizerFacts, placement: Placement) -> None:
    if found.is_bypassed:
        raise ValueError(
            "The optimizer of dist.shard_optimizer updates by itself, and would bypass this step. Use the plain "
            "optimizer: sharding levels 1 to 3 do the work of its stages."
        )
    if found.look_aheads and (placement.level == 3 or placement.offloads_parameters):
        raise ValueError(
            "LookAhead works on whole weights. Train at a sharding level of 2 or less, "
            "and without --offload_parameters."
        )
