"""Which distributed parameters can be averaged, and which can also be put in buckets."""

from collections.abc import Sequence

from trainer_plugins.compat.paddle import collectives, meshes, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.parallel.data_parallel import Parallel


def check_averaging(params: Sequence[Tensor], parallel: Parallel) -> None:
    for param in params:
        for axis in meshes.split_axes(param):
            if axis != parallel.axis and len(meshes.ranks_along(param, axis) & set(parallel.ranks.members)) > 1:
                raise ValueError(
                    f"{param.name} is split along {axis!r}, over ranks whose gradients would be averaged. Give "
                    f"fleet.auto.set_mesh the parameters' mesh, with a separate axis {parallel.axis!r}."
                )


def obstacle(params: Sequence[Tensor], parallel: Parallel | None) -> str | None:
    """Why the ranks' parts of these distributed parameters cannot be treated as dense tensors, if they cannot."""
    for param in params:
        mesh, axes = param.process_mesh, meshes.split_axes(param)
        if mesh != params[0].process_mesh or len(mesh.process_ids) != collectives.world_size():
            return f"{param.name} is not on one mesh of all the ranks with the other parameters, as in a pipeline"
        if parallel and parallel.axis in axes:
            return f"{param.name} is already sharded along {parallel.axis!r}"
        parts = tensors.parts_of(param)
        if any(size % count for size, count in zip(param.shape, parts, strict=True)):
            return f"{param.name}, of shape {list(param.shape)}, is split unevenly"
    return None
