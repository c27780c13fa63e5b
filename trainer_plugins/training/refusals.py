"""Refusals that come before the first step."""

from collections.abc import Mapping

from trainer_plugins.compat.paddle import collectives, devices, layers, optimizers, slots, tensors
from trainer_plugins.compat.paddle.optimizer_facts import OptimizerFacts
from trainer_plugins.compat.paddle.optimizers import AnyOptimizer
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.converters import stacks
from trainer_plugins.foundation import host_limits
from trainer_plugins.foundation.host_limits import local_ranks
from trainer_plugins.foundation.log import logger, size_text
from trainer_plugins.groups import housing
from trainer_plugins.groups.host_copy import HostCopy
from trainer_plugins.memory import scratch
from trainer_plugins.planning import footprint
from trainer_plugins.planning.placement import Placement
from trainer_plugins.step.blueprint import Blueprint
from trainer_plugins.streaming import placing


def check_room(blueprint: Blueprint, *, final: bool, replaced: Blueprint | None = None) -> None:
    """Until the blueprint is `final`, another callback may yet shard the state."""
    placement, stored = blueprint.placement, footprint.stored(blueprint.plan)
    shares = 1 if final or placement.sharding else collectives.world_size()
    wanted = stored.host + (0 if placement.has_device else footprint.device_state(blueprint.plan))
    copies = {copy.tensor.name: copy for copy in placing.host_copies(blueprint.model)} if blueprint.model else {}
    if placement.directory:
        # Without our own parallelism the ranks do not wait for each other, and the others may have taken their room.
        neighbours = local_ranks() if placement.sharding or not final else 1
        stored = stored._replace(disk=max(0, stored.disk + _unplanned_disk(blueprint, copies)))
        scratch.check_room(placement.directory, stored.disk // shares * neighbours)
        if host_limits.is_in_memory(placement.directory):
            wanted += stored.disk
            if final:
                logger.warning("--offload_dir %s is in RAM (tmpfs), so it saves none. Use a disk.", placement.directory)
    present = slots.StateTables(blueprint.optimizer).contents().values()
    held = sum(tensors.size(t) for t in present if isinstance(t, Tensor) and t.is_dense() and tensors.on_host(t))
    held = max(held, footprint.by_kind(replaced.plan)["optimizer state"].host if replaced else 0)
    if blueprint.model and placement.offloads_parameters:
        planned = [copies[spec.name] for spec in blueprint.plan.specs if spec.name in copies]  # buffers are in neither
        held += sum(one.size for one in planned if not (one.is_on_disk or one.filed))
        held += sum(map(housing.bytes_of_codes_in_ram, planned))
        if not placement.directory:  # the originals stay where they are
            rounded = [spec for lane in blueprint.plan.frozen if lane.traits.frozen_bits for spec in lane.specs]
            in_ram = [spec for spec in rounded if not (spec.name in copies and copies[spec.name].filed)]
            wanted += sum(spec.weight_bytes for spec in in_ram) * placement.has_device
    needed, available = wanted // shares * local_ranks(), host_limits.memory().available + held * local_ranks()
    if needed > available and placement.offloads_parameters:
        raise MemoryError(
            f"The weights, gradients and optimizer state need {size_text(needed)} of host memory, and "
            f"{size_text(available)} is available. Put weights and state on disk with --offload_dir, shrink the state "
            "with --offload_state_bits, or train adapters, on a base that --offload_frozen_bits shrinks."
        )
    if needed > available:
        raise MemoryError(
            f"The optimizer state needs {size_text(needed)} of host memory, and {size_text(available)} is available. "
            "Put it on disk with --offload_dir, or keep a part on the device with --offload_ratio."
        )


def _unplanned_disk(blueprint: Blueprint, copies: Mapping[str, HostCopy]) -> int:
    """Frozen weights that are in a file already take no more room. Rounded ones take more, if the originals are not."""
    total = 0
    for lane in (lane for lane in blueprint.plan.frozen if lane.traits.visits and lane.traits.level < 3):
        for spec in lane.specs:
            copy = copies.get(spec.name)
            if lane.traits.frozen_bits:
                total += spec.weight_bytes * (not (copy and copy.filed))
                total -= housing.bytes_read(copy) if copy and copy.codes else 0
            elif copy and copy.filed and copy.filed.extent:
                total -= spec.weight_bytes
    return total


def check_something_to_round(blueprint: Blueprint) -> None:
    if blueprint.placement.frozen_bits and not any(lane.traits.frozen_bits for lane in blueprint.plan.frozen):
        raise ValueError(
            "--offload_frozen_bits rounds the frozen matrices of a model's repeated blocks, and this model has none. "
            "Train adapters, as LoRA does, or freeze layers with stop_gradient. Otherwise remove the flag."
        )


def watch_files(blueprint: Blueprint) -> None:
    for copy in placing.host_copies(blueprint.model) if blueprint.model else ():
        for file in copy.filed.files if copy.filed else ():
            file.watch()


def check_layers_fit(blueprint: Blueprint) -> None:
    """A streamed weight is on the device together with its gradient. Of a stack of experts, one is."""
    lanes = [lane for lane in (*blueprint.plan.lanes, *blueprint.plan.frozen) if lane.traits.visits]
    sizes = {spec.name: spec.training_bytes - spec.state_bytes for lane in lanes for spec in lane.specs}
    indexed = stacks.indexed(layers.eager_layers(blueprint.model)) if blueprint.model else {}
    names = {stack.name for own in indexed.values() for stack in own}
    for lane in (lane for lane in lanes if lane.traits.level < 3):
        for spec in (spec for spec in lane.specs if spec.name in names):
            # At level 2 the ranks reduce the gradient of the whole stack.
            whole = (sizes[spec.name] - spec.weight_bytes) * (lane.traits.level == 2)
            sizes[spec.name] = whole + (sizes[spec.name] - whole) // spec.shape[0]
    if sizes and blueprint.model and blueprint.placement.has_device and max(sizes.values()) > devices.capacity():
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
