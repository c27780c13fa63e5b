"""Where `--offload_auto` may put things, and where it starts."""

from collections.abc import Callable
from dataclasses import replace

from paddle.nn import Layer

from trainer_plugins.callbacks.base import ours
from trainer_plugins.compat import versions
from trainer_plugins.compat.paddle import collectives, devices, layers, optimizers, tensors
from trainer_plugins.compat.paddle.callers import Caller
from trainer_plugins.compat.paddle.optimizers import AnyOptimizer
from trainer_plugins.foundation.sizes import parse_size
from trainer_plugins.memory.pressure import Pressure
from trainer_plugins.planning import fitting
from trainer_plugins.planning.compact import EXACT
from trainer_plugins.planning.fitting import Choices
from trainer_plugins.planning.placement import DEFAULT_BUCKET_MB, Offload, Yielding
from trainer_plugins.runtime.keeping import Spares
from trainer_plugins.streaming import placing
from trainer_plugins.training.auto_fit import AutoFit, keep_spares
from trainer_plugins.training.run import Run

Attach = Callable[[Offload, Yielding], Run | None]
_RATIOS_FOR_A_SMALL_HOST = (0.9, 0.75, 0.5, 0.25, 0.0)


def budget_of(size: str | int | None) -> int | None:
    try:
        return None if size is None else parse_size(size)
    except ValueError as error:
        raise ValueError(f"--offload_device_memory (device_memory): {error}") from None


def begin(
    given: Offload, wanted_budget: int | None, loop: Caller, optimizer: AnyOptimizer, attach: Attach
) -> AutoFit | None:
    trainer, args, budget = loop.owner, loop.owner.args, _agreed_budget(wanted_budget)
    if (bucket := getattr(args, "optimizer_bucket_mb", DEFAULT_BUCKET_MB)) != DEFAULT_BUCKET_MB:
        given = replace(given, bucket_mb=given.bucket_mb or bucket)
    allowed = _choices(
        given,
        trainer.model,
        optimizer,
        budget,
        keeps_state=getattr(args, "offload_optimizer", False) and not getattr(args, "_has_implied_offload", False),
        has_own_ranks=any(callback.flag == "auto_dp" for callback in ours(loop)),
    )
    run = _attach_safest(allowed, attach)
    return AutoFit(run, allowed, budget, trainer, is_limit=budget == wanted_budget) if run else None


def before_training(wanted_budget: int | None, model: Layer) -> None:
    """A model from `on_host()` may be evaluated, or sampled from, with no training before."""
    if devices.kind() != "cpu" and placing.residency_of(model) and devices.tap():
        budget = _own_budget(wanted_budget)
        keep_spares(model, Spares(Pressure(budget, is_limit=budget == wanted_budget)))


def _own_budget(wanted: int | None) -> int:
    return min(wanted or devices.capacity(), fitting.default_budget(devices.capacity()))


def _agreed_budget(wanted: int | None) -> int:
    return min(collectives.of_all_ranks(_own_budget(wanted)))


def can_stream(*, has_own_ranks: bool) -> bool:
    return not versions.is_paddle_2() and (has_own_ranks or collectives.world_size() == 1)


def _choices(
    given: Offload, model: Layer, optimizer: AnyOptimizer, budget: int, *, keeps_state: bool, has_own_ranks: bool
) -> Choices:
    """What the user has asked for stays. With `keeps_state` that includes the whole state."""
    # Rounded state must not depend on the card: the result would.
    is_fixed = keeps_state or given.parameters or given.state_bits != EXACT or given.ratio != 1
    given = given.with_implied()
    weight_bytes = sum(map(tensors.size, model.parameters()))
    given = replace(given, bucket_mb=given.bucket_mb or fitting.bucket_mb(budget, weight_bytes))
    is_look_ahead = any(map(optimizers.is_look_ahead, optimizers.chain(optimizer)))
    most = replace(
        given,
        gradients=given.gradients or has_own_ranks or collectives.world_size() == 1,
        parameters=given.parameters or (can_stream(has_own_ranks=has_own_ranks) and not is_look_ahead),
        activations=given.activations or not (versions.is_paddle_2() or layers.is_compiled(model)),
    )
    return Choices(most, given, given.ratio if is_fixed else None)


def _attach_safest(allowed: Choices, attach: Attach) -> Run | None:
    """Attaches the placement that leaves the most room on the device, of those that the host can hold."""
    in_ram = replace(allowed.most, directory=None)
    smaller = [replace(in_ram, ratio=ratio) for ratio in _RATIOS_FOR_A_SMALL_HOST if allowed.fixed_ratio is None]
    errors: list[MemoryError] = []
    for offload in dict.fromkeys([in_ram, allowed.most, *smaller]):
        try:
            # A host that is too small for the weights and the state is no place for weights to give way to.
            weights = allowed.most.parameters and offload not in smaller
            run, error = attach(offload, Yielding(gradients=allowed.most.gradients, weights=weights)), None
        except MemoryError as caught:
            run, error = None, caught
        reasons = collectives.of_all_ranks(error)
        if not any(reasons):
            return run
        errors += filter(None, reasons)
        if "host memory" not in str(errors[-1]):
            break
    raise errors[0]
