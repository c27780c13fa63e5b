"""Offload and data parallelism for a plain training loop. The callback starts its ranks here too."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import paddle
from paddle.nn import Layer

from trainer_plugins.compat.paddle import collectives
from trainer_plugins.compat.paddle.collectives import Ranks
from trainer_plugins.compat.paddle.optimizers import AnyOptimizer
from trainer_plugins.converters import token_wise
from trainer_plugins.converters.sizes import Sizes
from trainer_plugins.foundation.log import logger
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.memory import room
from trainer_plugins.parallel import agreement
from trainer_plugins.parallel.data_parallel import Parallel, excluded_parameters, refuse_sparse
from trainer_plugins.planning.compact import EXACT
from trainer_plugins.planning.placement import Offload, Placement, Sharding, check_level, expanded
from trainer_plugins.training.run import Change, Run, configure, run_of, undoing_on_error

_DEFAULTS = {"sharding_level": 0, "offload": False, "exclude_layer": None, "sharding_mesh_dim": "dp"}


def start_on_ranks(
    model: Layer,
    optimizer: AnyOptimizer,
    change: Change,
    *,
    ranks: Ranks,
    axis: str,
    level: object,
    exclude: object,
    wrapped: bool,
) -> Run:
    """`level` and `exclude` are as the user gave them. A mistake on one rank is an error on all."""

    def attach() -> Run:
        refuse_sparse(model)
        sharding = Sharding(level=check_level(level), rank=ranks.rank, ranks=ranks.count)
        excluded = excluded_parameters(model, exclude)
        parallel = Parallel(ranks=ranks, axis=axis, model=model, excluded=excluded, wrapped=wrapped)
        return configure(optimizer, lambda placement: replace(change(placement), sharding=sharding), parallel, model)

    if earlier := run_of(optimizer):
        earlier.release_model()
    agreement.check_same_model(ranks, model)
    with undoing_on_error(optimizer):
        run = agreement.on_every_rank(ranks, attach)
    agreement.take_first_weights(ranks, axis, model)
    return run


def offload(
    model: Layer,
    optimizer: AnyOptimizer,
    update: str = "auto",
    bucket_mb: float | None = None,
    gradients: bool = False,
    directory: str | os.PathLike[str] | None = None,
    ratio: float = 1.0,
    parameters: bool = False,
    activations: bool = False,
    state_bits: int = EXACT,
    frozen_bits: int | None = None,
) -> tuple[Layer, AnyOptimizer]:
    """Offloads a plain training loop, with the options of `OffloadCallback`. Call it before the first backward pass.

    Example:
        model, optimizer = trainer_plugins.offload(model, optimizer, parameters=True, activations=True)

    Returns:
        The model and the optimizer that it was given.

    Raises:
        ValueError: An option has a bad value, or cannot work with this optimizer or model.
        MemoryError: The host cannot hold what is offloaded.
    """
    wanted = Offload(
        update=update,
        bucket_mb=bucket_mb,
        gradients=gradients,
        directory=expanded(directory),
        ratio=ratio,
        parameters=parameters,
        activations=activations,
        state_bits=state_bits,
        frozen_bits=frozen_bits,
    ).with_implied()
    if wanted.gradients and isinstance(model, paddle.DataParallel) and collectives.world_size() > 1:
        raise ValueError(
            "DataParallel cannot reduce gradients that have left the device. Use sharded_data_parallel in its place."
        )
    with undoing_on_error(optimizer):
        run = configure(optimizer, lambda placement: replace(placement, offload=wanted), model=model)
        run.prepare()
        if activations:  # the loop's own code gets the logits, so only the layers are cut
            own = Patches()  # the run may have wrapped the same methods
            run.until_the_end.also(own.undo)
            token_wise.cut_when_long(model, Sizes(room=room.for_passes(None)), own)
    return model, optimizer


def sharded_data_parallel(
    model: Layer, optimizer: AnyOptimizer = None, config: Mapping[str, Any] | None = None
) -> tuple[Layer, AnyOptimizer]:
    """Makes a plain training loop data-parallel along an axis of the mesh from `fleet.auto.set_mesh`.

    Args:
        model: Its first weights come from the axis's first rank.
        optimizer: Its `step` then averages the gradients. Without one, the backward pass does, and nothing is sharded.
        config: Any of `sharding_level` (0 to 3), `offload`, `exclude_layer` and `sharding_mesh_dim` ("dp").

    Returns:
        The model and the optimizer to train with.
    """
    if collectives.world_size() > 1:
        settings = agreement.on_every_rank(collectives.world(), lambda: _read(model, optimizer, config))
        agreement.check_alike(collectives.world(), "options", [f"the axis {settings['sharding_mesh_dim']}"])
    else:
        settings = _read(model, optimizer, config)
    axis, offload = settings["sharding_mesh_dim"], settings["offload"]

    def change(placement: Placement) -> Placement:
        return replace(placement, offload=Offload()) if offload else placement

    ranks = collectives.along(collectives.global_mesh(), axis)
    if ranks.count == 1:
        logger.info("sharded_data_parallel: the axis %s has one rank, so nothing is averaged or sharded.", axis)
        if offload:
            configure(optimizer, change).prepare()
    elif optimizer is None:
        agreement.check_same_model(ranks, model)
        model = paddle.DataParallel(model, find_unused_parameters=True, group=ranks.group)
    else:
        level, exclude = settings["sharding_level"], settings["exclude_layer"]
        start_on_ranks(
            model, optimizer, change, ranks=ranks, axis=axis, level=level, exclude=exclude, wrapped=False
        ).prepare()
    return model, optimizer


def _read(model: Layer, optimizer: AnyOptimizer, config: Mapping[str, Any] | None) -> dict[str, Any]:
    given = {key: value for key, value in (config or {}).items() if value is not None or key not in _DEFAULTS}
    if unknown := [key for key in given if key not in _DEFAULTS]:
        raise ValueError(
            f"sharded_data_parallel has no config key {unknown[0]!r}. The keys are {', '.join(_DEFAULTS)}."
        )
    settings = _DEFAULTS | given
    if (check_level(settings["sharding_level"]) or settings["offload"]) and optimizer is None:
        raise ValueError("sharding_level and offload act on the optimizer. Pass it to sharded_data_parallel.")
    excluded_parameters(model, settings["exclude_layer"])
    mesh, axis = collectives.global_mesh(), settings["sharding_mesh_dim"]
    if mesh is None:
        raise ValueError("There is no global mesh. Call fleet.auto.set_mesh before sharded_data_parallel.")
    if axis not in mesh.dim_names:
        raise ValueError(f"The global mesh has no axis {axis!r}. Set sharding_mesh_dim to one of {mesh.dim_names}.")
    return settings
