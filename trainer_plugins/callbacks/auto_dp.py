"""`--auto_dp`."""

from collections.abc import Iterable
from typing import Any

import paddle
from paddle.nn import Layer

from trainer_plugins.callbacks import master_gradients
from trainer_plugins.callbacks.base import StepCallback, with_common_flags
from trainer_plugins.compat.paddle import collectives, layers
from trainer_plugins.compat.paddle.callers import Caller
from trainer_plugins.compat.paddle.optimizers import AnyOptimizer
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.compat.trainers import fleet, trainers
from trainer_plugins.compat.trainers.trainer_types import Arguments, Control, State
from trainer_plugins.foundation.log import logger
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.hooks import layer_hooks
from trainer_plugins.parallel import agreement
from trainer_plugins.parallel.data_parallel import excluded_parameters
from trainer_plugins.planning.placement import check_level
from trainer_plugins.training.plain_loop import start_on_ranks
from trainer_plugins.training.run import Run


class AutoDPCallback(StepCallback):
    """Trains on all the ranks of `paddle.distributed.launch` as one rank would on their batches together.

    An argument that is left out takes the value of its flag.

    Args:
        sharding_level: 0, the default, only averages gradients. 1 shards the optimizer state, 2 the gradients too,
            and 3 the parameters too.
        exclude_layer: Layers that stay whole: paths such as "llama.norm", class names, classes or the layers.
    """

    flag = "auto_dp"

    def __init__(self, sharding_level: int | None = None, exclude_layer: object = None) -> None:
        self._level = None if sharding_level is None else check_level(sharding_level)
        self._exclude = exclude_layer
        self._on_one_rank = Patches()

    def on_init_end(
        self, args: Arguments, state: State, control: Control, model: Layer = None, **kwargs: object
    ) -> None:
        # The trainer's `DataParallel` comes before `on_train_begin`, and would hang on models that differ.
        self.check_models(model)
        super().on_init_end(args, state, control)

    def on_step_begin(self, args: Arguments, state: State, *others: Any, **kwargs: Any) -> None:
        super().on_step_begin(args, state, *others, **kwargs)
        master_gradients.unscale_without_a_step(args, state, self._on_one_rank)

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._on_one_rank.undo()
        super().on_train_end(*args, **kwargs)

    def check_models(self, model: Layer) -> None:
        if collectives.world_size() > 1:
            agreement.check_same_model(collectives.world(), model)
            _refuse_distributed(model.parameters())

    def _start(self, args: Arguments, optimizer: AnyOptimizer, model: Layer | None, loop: Caller | None) -> Run | None:
        self._on_one_rank.undo()
        refuse_other_parallelism(args, optimizer)
        if model is None:
            raise ValueError("AutoDPCallback got no model. Add it to a Trainer, or pass model=.")
        level = getattr(args, "auto_dp_sharding_level", 0) if self._level is None else self._level
        exclude = getattr(args, "auto_dp_exclude_layer", None) if self._exclude is None else self._exclude
        if collectives.world_size() == 1:
            excluded_parameters(model, exclude)
            logger.info("--auto_dp: there is one rank, so nothing changes. Start more with paddle.distributed.launch.")
            return None
        mesh = collectives.global_mesh()
        ranks = collectives.along(mesh, "dp") if mesh is not None and "dp" in mesh.dim_names else collectives.world()
        steps = getattr(args, "gradient_accumulation_steps", 1)
        agreement.check_alike(ranks, "options", [f"--gradient_accumulation_steps {steps}"])
        wrapper = loop.owner.model_wrapped if loop else None
        wrapped = isinstance(wrapper, paddle.DataParallel)
        run = start_on_ranks(
            model,
            optimizer,
            lambda placement: with_common_flags(placement, args),
            ranks=ranks,
            axis="dp",
            level=level,
            exclude=exclude,
            wrapped=wrapped,
        )
        if wrapped and run.parallel:
            run.parallel.syncing.silence(wrapper, run.until_the_end)
            layer_hooks.after_forward(model, _check_outputs, run.until_the_end)
        if loop:  # `load_best_model_at_end` comes before `on_train_end`, and may load on the first rank alone
            trainers.before_loading_weights(loop.owner, run.release_model, run.until_the_end)
        return run


def _check_outputs(model: Layer, inputs: object, outputs: object) -> None:
    _refuse_distributed(layers.tensors_in(outputs))


def _refuse_distributed(values: Iterable[Tensor]) -> None:
    if any(value.is_dist() for value in values):
        raise ValueError(
            "The model has or makes distributed tensors, on which the trainer's DataParallel crashes. Use dense "
            "tensors, or train in a loop of your own with sharded_data_parallel."
        )


def refuse_other_parallelism(args: Arguments, optimizer: AnyOptimizer = None) -> None:
    if modes := fleet.modes(args, optimizer):
        raise ValueError(
            f"--auto_dp cannot be combined with {modes[0]}. Remove one of them. --sharding runs as a level of "
            "--auto_dp if that flag is given when the arguments are made."
        )
