"""Options whose feature is off, and which would not do what they seem to."""

from collections.abc import Collection

from trainer_plugins.compat.trainers import trainers
from trainer_plugins.compat.trainers.trainer_types import Arguments, Control, State
from trainer_plugins.compat.trainers.trainers import TrainerCallback
from trainer_plugins.foundation.log import logger
from trainer_plugins.planning.placement import DEFAULT_BUCKET_MB

IMPLYING_OFFLOAD = {
    "offload_gradients": False,
    "offload_dir": None,
    "offload_ratio": 1.0,
    "offload_parameters": False,
    "offload_state_bits": 32,
    "offload_frozen_bits": None,
    "offload_auto": False,
    "offload_device_memory": None,
}  # with their defaults
_BUCKET = "optimizer_bucket_mb"
_FEATURES = ("offload_optimizer", "flatten_param_grads", "auto_dp")
_OPTIONS = {  # each one's default, and the flags of which it needs one
    **{name: (default, _FEATURES[:1]) for name, default in IMPLYING_OFFLOAD.items()},
    "offload_trace": (None, _FEATURES[:1]),
    "offload_update": ("auto", _FEATURES[:1]),
    "auto_dp_sharding_level": (0, _FEATURES[2:]),
    "auto_dp_exclude_layer": (None, _FEATURES[2:]),
    _BUCKET: (DEFAULT_BUCKET_MB, _FEATURES),
}


def due(args: Arguments, flags: Collection[str]) -> dict[str, str]:
    """The options that would do nothing, each with the flags of which it needs one. `flags` are those that are on."""
    return {
        name: " or ".join(f"--{flag}" for flag in needed)
        for name, (default, needed) in _OPTIONS.items()
        if getattr(args, name, default) not in (default, [])
        and not any(flag in flags for flag in needed)
        and not (name == _BUCKET and getattr(args, "offload_activations", False))
    }


def check(args: Arguments, flags: Collection[str]) -> None:
    """As training begins, since a callback that is added after the arguments are made turns its feature on too.

    The bucket's size is only a limit on transfers, which a run that makes none keeps. Every other option asks for
    something that would not happen.
    """
    for name, needed in due(args, flags).items():
        if name != _BUCKET:
            raise ValueError(f"--{name} has no effect without {needed}. Add {needed}, or remove --{name}.")
        logger.warning("--%s has no effect without %s.", name, needed)


class NoticeCallback(TrainerCallback):
    """Checks the options where no feature's callback is there to."""

    def on_train_begin(self, args: Arguments, state: State, control: Control, **kwargs: object) -> None:
        loop = trainers.calling(state)
        callbacks = loop.owner.callback_handler.callbacks if loop else []
        if not any(isinstance(callback, TrainerCallback) and hasattr(callback, "flag") for callback in callbacks):
            check(args, ())
