"""The trainer's own kinds of parallelism."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import Any

import paddle

from trainer_plugins.compat import names
from trainer_plugins.compat.paddle import callers, devices, optimizers, tensors
from trainer_plugins.compat.paddle.optimizers import AnyOptimizer
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.compat.trainers.trainer_types import AnyTrainer, Arguments
from trainer_plugins.foundation.patches import Patches

RELEASE_GRADS = "enable_release_grads"
STATE_PARTS = "optimizer.*shard*.pdopt"
_SHARDING_DEGREES = ("sharding_degree", "sharding_parallel_degree", "sharding_parallel_size")
_TUNING_FLAGS = {"sd_release_grads": RELEASE_GRADS, "stage2_overlap": "enable_stage2_overlap"}


def _degree(args: Arguments, *options: str) -> int:
    return max(getattr(args, name, None) or 1 for name in options)


def sharding_words(args: Arguments) -> list[str]:
    """Such as ["stage2", "offload"], whether or not the stock class has parsed them yet."""
    sharding = getattr(args, "sharding", None) or []
    if sharding is True:
        return ["stage1"]
    return sharding.split() if isinstance(sharding, str) else [getattr(stage, "value", stage) for stage in sharding]


def sharding_degree(args: Arguments) -> int | None:
    """The ranks in each group that shards, or None for all of them."""
    given = [degree for name in _SHARDING_DEGREES if (degree := getattr(args, name, -1)) not in (-1, None)]
    return max(1, *given) if given else None


def sharding_tuning(args: Arguments) -> list[str]:
    """The words of `--sharding_parallel_config`, with the flags into which paddleformers has turned two of them."""
    words = (getattr(args, "sharding_parallel_config", None) or "").replace(",", " ").split()
    words += [word for flag, word in _TUNING_FLAGS.items() if getattr(args, flag, False)]
    return list(dict.fromkeys(words))


def turn_sharding_off(args: Arguments) -> None:
    """Before the stock class completes the arguments, which is when it starts fleet."""
    args.sharding = ""
    vars(args).update({name: -1 for name in _SHARDING_DEGREES if name in vars(args)})


def modes(args: Arguments, optimizer: AnyOptimizer) -> list[str]:
    """The kinds in use beyond plain data parallelism, named as the user asked for them."""
    stages = sharding_words(args)
    links = optimizers.chain(optimizer) if optimizer is not None else []
    is_group_sharded = any(type(link).__name__.startswith(names.GROUP_SHARDED_PREFIX) for link in links)
    found = {
        **{f"--sharding {stage}": True for stage in stages},
        TENSOR: _degree(args, "tensor_parallel_degree", "tensor_model_parallel_size") > 1,
        PIPELINE: _degree(args, "pipeline_parallel_degree", "pipeline_model_parallel_size") > 1,
        "--sep_parallel_degree": _degree(args, "sep_parallel_degree", "sep_parallel_size") > 1,
        "--context_parallel_degree": _degree(args, "context_parallel_degree", "context_parallel_size") > 1,
        "--use_expert_parallel": getattr(args, "use_expert_parallel", False),
        "--expert_model_parallel_size": _degree(args, "expert_model_parallel_size") > 1,
        "--enable_auto_parallel": getattr(args, "enable_auto_parallel", False),
        "--split_param" if hasattr(args, "split_param") else "--sharding_parallel_config split_param": any(
            type(link).__name__.endswith(names.SPLIT_PARAM_SUFFIX) for link in links
        ),
        "fleet's tensor fusion or overlap of communication": any(
            vars(link).get(name) for link in links for name in ("tensor_fusion", "comm_overlap", "_broadcast_overlap")
        )
        or any("comm_overlap" in str(getattr(args, name, "")) for name in ("pipeline_parallel_config",))
        or (
            _degree(args, "pipeline_model_parallel_size") > 1
            and any(getattr(args, name, False) for name in ("dp_comm_overlap", "pp_sharding_comm_overlap"))
        ),
        "group_sharded_parallel": not stages and is_group_sharded,
    }
    return [name for name, used in found.items() if used]


TENSOR, PIPELINE = "--tensor_parallel_degree", "--pipeline_parallel_degree"
VERIFIED = ("--sharding stage1", TENSOR, PIPELINE)


def let_sync_reach_the_host(optimizer: AnyOptimizer, patches: Patches, limit: int) -> None:
    """`HybridParallelOptimizer` broadcasts master weights and moments, and its collectives take device tensors."""

    def insert_sync(original: Callable[..., None], tensor: Tensor, *args: Any) -> None:
        if devices.kind() == "cpu" or not tensors.on_host(tensor):
            return original(tensor, *args)
        total, step = tensors.count(tensor), max(1, limit // tensor.element_size())
        for start in range(0, total, step):
            part = tensors.view(tensor, start, min(step, total - start))
            staged = paddle.empty(part.shape, part.dtype)
            tensors.copy(staged, part, limit)
            original(staged, *args)
            tensors.copy(part, staged, limit)

    for link in optimizers.chain(optimizer):
        if hasattr(type(link), names.STATE_SYNC):
            patches.wrap(link, names.STATE_SYNC, insert_sync)


def start_on_one_rank() -> None:
    """paddleformers reads its default checkpoint format through fleet, which it starts only on several ranks."""
    if paddle.distributed.get_world_size() == 1:
        _start()


def start_on_several_ranks() -> None:
    """As plain data parallelism, for code that asks fleet for its groups."""
    if paddle.distributed.get_world_size() > 1:
        _start()


def _start() -> None:
    fleet = paddle.distributed.fleet
    if getattr(fleet.fleet, "_hcg", None) is None:
        fleet.init(is_collective=True)


def runs_the_models(trainer: AnyTrainer) -> bool:
    """Whether the trainer's passes need fleet's wrappers, as PaddleFleet's models do even on one card."""
    return bool(trainer.args.use_hybrid_parallel or getattr(trainer, "using_fleet_model", False))


def without_wrapping() -> Patches:
    """Until they are undone, fleet gives a model back as it is."""
    patches = Patches()
    patches.wrap(paddle.distributed.fleet, names.FLEET_WRAPPER, lambda _, model: model)
    return patches


class _WithoutReducer(paddle.DataParallel):
    """It neither broadcasts the model's weights nor reduces its gradients."""

    def __init__(self, layers: paddle.nn.Layer, **options: Any) -> None:
        with paddle.utils.unique_name.guard("trainer_plugins_"):
            decoy = paddle.nn.PReLU()
        super().__init__(decoy, **options)
        self._layers, self.grad_need_sync = layers, False


class _PaddleWithoutReducer(ModuleType):
    DataParallel = _WithoutReducer

    def __getattr__(self, name: str) -> Any:
        return getattr(paddle, name)


@contextmanager
def without_reducer(stock_trainer: type) -> Iterator[None]:
    with optimizers.replaced(sys.modules[stock_trainer.__module__], paddle=_PaddleWithoutReducer("paddle")):
        yield


class Syncing:
    """When the trainer's `DataParallel` would have averaged the gradients."""

    def __init__(self) -> None:
        self.is_local = False  # whether each rank would now have its own
        self._depth = 0

    def silence(self, wrapper: paddle.DataParallel, patches: Patches) -> None:
        """Keeps the wrapper from reducing gradients, and the trainer from reducing those of `wrapper.parameters()`."""
        patches.set(wrapper, "grad_need_sync", False)
        patches.wrap(wrapper, "no_sync", self._no_sync)
        patches.wrap(wrapper, "parameters", self._parameters)

    def begin_backward(self) -> None:
        self.is_local = self._depth > 0

    @contextmanager
    def _no_sync(self, original: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
        self._depth += 1
        try:
            with original():
                yield
        finally:
            self._depth -= 1

    def _parameters(self, original: Callable[..., list[Tensor]], *args: object, **kwargs: object) -> list[Tensor]:
        if not callers.in_trainer(callers.outside(sys._getframe())):
            return original(*args, **kwargs)
        self.is_local = False
        return []
