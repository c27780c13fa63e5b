"""The rewrites for a model from `dist.to_static`, whose startup program has already run."""

from collections.abc import Callable
from functools import partial
from typing import Any

from trainer_plugins.compat.paddle import dist_models, pir, tensors
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.static.ledger import Ledger
from trainer_plugins.static.moments import offload_optimizer_state
from trainer_plugins.static.programs import ALREADY_RUN
from trainer_plugins.static.report import Report
from trainer_plugins.static.shards import shard_parameter_casts


def rewrite_dist_model(model: Any, *rewrites: Callable[..., Report]) -> list[Report]:
    """Applies `rewrites`, by default `offload_optimizer_state`, and moves the state that the model already has."""
    if any(getattr(rewrite, "func", rewrite) is shard_parameter_casts for rewrite in rewrites):
        raise ValueError("A model from dist.to_static is sharded by its placements. Use dist.shard_optimizer for that.")
    program = dist_models.training_program(model)
    reports = [rewrite(program, ALREADY_RUN) for rewrite in rewrites or [offload_optimizer_state]]
    ledger = Ledger.of(program)
    ledger.after_load()
    for param in dist_models.parameters(model):  # the layer shares their memory, and would keep it on the device
        if param.name in ledger.on_host:
            tensors.replace_memory(param, pir.scope_tensor(param.name))
    patches = Patches()
    patches.wrap(model, "set_state_dict", partial(_load, ledger))
    for mode in ("eval", "predict"):
        patches.wrap(model, mode, partial(_switch, model, ledger))
    return reports


def _load(ledger: Ledger, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    ledger.after_load()


def _switch(model: Any, ledger: Ledger, original: Callable[[], None]) -> None:
    """The programs for evaluation share the scope, and have to fetch what is now on the host."""
    original()
    program = dist_models.current_program(model)
    with pir.editing(program):
        for param in pir.parameters(program):
            if param.name in ledger.on_host and param.all_used_ops():
                param.replace_all_uses_with(pir.to_device(pir.declare_on_host(param)))
