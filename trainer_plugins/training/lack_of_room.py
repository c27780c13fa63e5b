"""What to tell a user whose device has run out of memory."""

from trainer_plugins.compat.paddle import devices, grads, optimizers, slots, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.compat.trainers.trainer_types import AnyTrainer
from trainer_plugins.foundation.log import size_text
from trainer_plugins.gradients import borrowed_gradients
from trainer_plugins.planning import footprint
from trainer_plugins.planning.placement import Offload
from trainer_plugins.training.run import Run


def explain(error: BaseException, trainer: AnyTrainer, run: Run | None) -> MemoryError | None:
    """A better error, if this one is Paddle's own for a full device."""
    if not isinstance(error, MemoryError) or error.__cause__ is not None or devices.kind() == "cpu":
        return None
    lent = [param for lane in run.step.lanes for param in lane.gradients.lent_parameters()] if run and run.step else []
    if len(lent) > 1:  # the gradients that the user's code holds leave no room for what it computes from them
        return borrowed_gradients.no_room(lent[-1].name, len(lent) - 1)
    if "ResourceExhausted" not in str(error):
        return None
    held = _held(trainer, run)
    rest = max(0, devices.live_bytes() - sum(held.values()))
    parts = ", ".join(f"{size_text(size)} of {kind}" for kind, size in held.items() if size)
    return MemoryError(
        f"The device is out of memory. Of its {size_text(devices.capacity())}, it holds {parts or 'no weights'}, and "
        f"{size_text(rest)} of activations and other tensors. {_remedy(trainer, run, rest > max(held.values()))}"
    )


def _held(trainer: AnyTrainer, run: Run | None) -> dict[str, int]:
    if run and run.cache:  # a plan would count what has given way
        return {"weights": _on_device(trainer.model.parameters())}
    if run and (step := run.active_step()):
        planned = {kind: places.device for kind, places in footprint.by_kind(step.blueprint.plan).items()}
        return planned | {"weights": _on_device(trainer.model.parameters()) or planned["weights"]}
    params = trainer.model.parameters()
    state = slots.StateTables(optimizers.innermost(trainer.optimizer)).contents() if trainer.optimizer else {}
    return {
        "weights": _on_device(params),
        "gradients": _on_device(list(map(grads.of, params))),
        "optimizer state": _on_device(list(state.values())),
    }


def _on_device(values: list[Tensor]) -> int:
    dense = (value for value in values if isinstance(value, Tensor) and value.is_dense() and tensors.has_memory(value))
    return sum(tensors.size(value) for value in dense if not tensors.on_host(value))


def _remedy(trainer: AnyTrainer, run: Run | None, is_mostly_activations: bool) -> str:
    offload, args = run.placement.offload if run else None, trainer.args
    if run and run.cache and run.placement.pages_weights:  # all that could has given way
        offload = Offload(gradients=True, parameters=True, activations=True)
    for_the_model = {
        "--offload_optimizer": offload is not None,
        "a higher --offload_ratio": offload is None or offload.ratio == 1,
        "--offload_gradients": offload and offload.gradients,
        "--offload_parameters": offload and offload.parameters,
    }
    for_activations = {
        "--recompute": getattr(args, "recompute", False),
        "--offload_activations": getattr(args, "offload_activations", False) or (offload and offload.activations),
    }
    steps = for_activations | for_the_model if is_mostly_activations else for_the_model | for_activations
    untried = [flag for flag, is_on in steps.items() if not is_on]
    if not untried:
        return "Use a smaller batch or shorter sequences, with more --gradient_accumulation_steps."
    return f"Try {untried[0]} next" + ("." if getattr(args, "offload_auto", False) else ", or --offload_auto.")
