"""Paddle's process groups, with what the gloo backend lacks filled in."""

import atexit
import os
import pickle
import socket
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.base import core

from trainer_plugins.compat.paddle import devices, gates, store_exit, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation import dtypes

_finished: deque[object] = deque(maxlen=1024)  # on a custom device, the host waits for a task that it destroys
atexit.register(_finished.clear)


class Task:
    """A collective under way. It keeps its operands alive."""

    def __init__(self, task: Any, operands: tuple[Tensor, ...]) -> None:
        self._task, self._operands = task, operands

    def precede_compute(self) -> None:
        """Makes the kernels launched from now on wait for it."""
        if self._task is not None:
            self._task.wait()
            _finished.append(self._task)
        self._task, self._operands = None, ()


@dataclass(frozen=True)
class Ranks:
    """A group of ranks. Its methods work on flat tensors on the device."""

    members: tuple[int, ...]
    group: Any = field(compare=False, repr=False)

    @property
    def rank(self) -> int:
        return self.members.index(dist.get_rank())

    @property
    def count(self) -> int:
        return len(self.members)

    @cached_property
    def _agreed(self) -> Any:
        """The group without its gate: the ranks have agreed beforehand on every collective over tensors."""
        return gates.bypass(self.group)

    def all_reduce(self, tensor: Tensor) -> None:
        """Sums in place."""
        if devices.kind() == "cpu" and (dtype := tensors.dtype_name(tensor.dtype)) in dtypes.HALF:
            wide = tensor.astype("float32")  # gloo's half-precision sums are wrong
            self.all_reduce(wide)
            tensor.copy_(wide.astype(dtype), True)
        else:
            dist.stream.all_reduce(tensor, group=self._agreed, use_calc_stream=self._on_compute_stream)

    def reduce_scatter(self, whole: Tensor) -> Tensor:
        """This rank's part of the sum. `whole` is left undefined."""
        length = tensors.count(whole) // self.count
        if devices.kind() == "cpu":  # gloo has no reduce-scatter
            self.all_reduce(whole)
            return tensors.view(whole, self.rank * length, length)
        part = paddle.empty([length], whole.dtype)
        dist.stream.reduce_scatter(part, whole, group=self._agreed, use_calc_stream=True)
        return part

    def all_gather(self, whole: Tensor, part: Tensor) -> None:
        if 0 <= part.data_ptr() - whole.data_ptr() < tensors.count(whole) * whole.element_size():
            part = part.clone()  # not every backend allows the operands to overlap
        dist.stream.all_gather(whole, part, group=self._agreed, use_calc_stream=self._on_compute_stream)

    def start_all_reduce(self, tensor: Tensor) -> Task:
        """Like the next two, it runs on the group's own stream, after the kernels launched so far."""
        if devices.kind() == "cpu":
            self.all_reduce(tensor)
            return Task(None, ())
        return Task(dist.stream.all_reduce(tensor, group=self._agreed, sync_op=False), (tensor,))

    def start_reduce_scatter(self, whole: Tensor) -> tuple[Task, Tensor]:
        if devices.kind() == "cpu":
            return Task(None, ()), self.reduce_scatter(whole)
        part = paddle.empty([tensors.count(whole) // self.count], whole.dtype)
        return Task(dist.stream.reduce_scatter(part, whole, group=self._agreed, sync_op=False), (part, whole)), part

    def start_all_gather(self, whole: Tensor, part: Tensor) -> Task:
        if devices.kind() == "cpu":
            self.all_gather(whole, part)
            return Task(None, ())
        return Task(dist.stream.all_gather(whole, part, group=self._agreed, sync_op=False), (whole, part))

    def broadcast(self, tensor: Tensor, root: int = 0) -> None:
        dist.stream.broadcast(tensor, self.members[root], group=self._agreed, use_calc_stream=self._on_compute_stream)

    def total(self, values: np.ndarray) -> np.ndarray:
        """The sum of an array of the host over the ranks, in fp32, which every backend can add."""
        tensor = paddle.to_tensor(dtypes.rounded(values, "float32"), "float32")
        self.all_reduce(tensor)
        return tensor.numpy().astype(np.float64)

    def numbers(self, number: int) -> list[int]:
        """One number from each rank."""
        gates.enter(self.group)
        gathered = paddle.empty([self.count], "int32")
        self.all_gather(gathered, paddle.full([1], number, "int32"))
        return gathered.numpy().tolist()

    def objects(self, value: Any) -> list[Any]:
        """One value from each rank."""
        text = pickle.dumps(value)
        size = -(-max(self.numbers(len(text))) // 4)
        gathered = paddle.empty([self.count * size], "int32")
        self.all_gather(gathered, paddle.to_tensor(np.frombuffer(text.ljust(4 * size), np.int32)))
        return [pickle.loads(row.tobytes()) for row in gathered.numpy().reshape(self.count, size)]

    @property
    def _on_compute_stream(self) -> bool:
        return devices.kind() != "cpu"


def world_size() -> int:
    return dist.get_world_size()


def of_all_ranks(value: Any) -> list[Any]:
    """Each rank's `value`. One rank alone starts no process group for it."""
    return world().objects(value) if world_size() > 1 else [value]


def of_group(group: Any) -> Ranks:
    return Ranks(tuple(group.ranks), group)


def world() -> Ranks:
    if world_size() == 1:
        return Ranks((0,), None)
    if not dist.is_initialized():
        dist.init_parallel_env()
    if dist.get_rank() == 0:
        store_exit.rehearse_hang_ups(store_exit.global_store())
    return Ranks(tuple(range(world_size())), dist.collective._get_global_group())


def global_mesh() -> Any:
    from paddle.distributed.fleet import auto

    return auto.get_mesh()


_subgroups: dict[tuple[tuple[int, ...], ...], Ranks] = {}


def along(mesh: Any, axis: str) -> Ranks:
    """The ranks of `mesh` that differ from this one only along `axis`. Every rank has to call it."""
    grid = np.moveaxis(np.array(mesh.process_ids).reshape(mesh.shape), mesh.dim_names.index(axis), -1)
    lines = tuple(tuple(sorted(line)) for line in grid.reshape(-1, grid.shape[-1]).tolist())
    everyone = world()
    if lines == (everyone.members,):
        return everyone
    if lines not in _subgroups:
        _subgroups[lines] = _join_one_of(lines)
    return _subgroups[lines]


def _join_one_of(lines: Sequence[tuple[int, ...]]) -> Ranks:
    if sorted(rank for line in lines for rank in line) != list(range(world_size())):
        raise ValueError(f"The global mesh has to list each of the {world_size()} ranks once.")
    own = next(line for line in lines if dist.get_rank() in line)
    if len(own) == 1:
        return Ranks(own, None)
    if devices.kind() == "cpu":
        return Ranks(own, _gloo_group(own))
    return Ranks(own, {line: dist.new_group(list(line)) for line in lines}[own])


def _gloo_group(members: tuple[int, ...]) -> Any:
    """`new_group` has all gloo groups meet under the same keys of one store, where they mix up addresses."""
    host, rank = os.environ["PADDLE_CURRENT_ENDPOINT"].rpartition(":")[0], members.index(dist.get_rank())
    with socket.create_server((host, 0)) as probe:
        port = probe.getsockname()[1]
    host, port = world().objects([host, port])[members[0]]
    store = core.TCPStore(host, port, rank == 0, len(members))
    if rank == 0:
        store_exit.rehearse_hang_ups(f"{host}:{port}")
    number = dist.collective._new_ring_id()
    group = dist.communication.group.Group(
        rank, number, list(members), core.ProcessGroupGloo.create(store, rank, len(members), number)
    )
    group.store = store  # it has to outlive the group
    return group
