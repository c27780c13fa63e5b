"""Warnings about arguments that will not do what they seem to."""

from collections.abc import Collection

from trainer_plugins.compat import trainers
from trainer_plugins.compat.trainer_types import Arguments, Control, State
from trainer_plugins.compat.trainers import TrainerCallback
from trainer_plugins.log import logger
from trainer_plugins.planning.placement import DEFAULT_BUCKET_MB

IMPLYING_OFFLOAD = {
    "offload_gradients": False,
    "offload_dir": None,
    "offload_ratio": 1.0,
    "offload_parameters": False,
    "offload_state_bits": 32,
    "offload_auto": False,
    "offload_device_memory": None,
}  # with their defaults
_FEATURES = ("offload_optimizer", "flatten_param_grads", "auto_dp")
_OPTIONS = {  # each one's default, and the flags of which it needs one
    **{name: (default, _FEATURES[:1]) for name, default in IMPLYING_OFFLOAD.items()},
    "offload_update": ("auto", _FEATURES[:1]),
    "auto_dp_sharding_level": (0, _FEATURES[2:]),
    "auto_dp_exclude_layer": (None, _FEATURES[2:]),
    "optimizer_bucket_mb": (DEFAULT_BUCKET_MB, _FEATURES),
}


def due(args: Arguments, flags: Collection[str]) -> list[str]:
    """The warnings, where `flags` are the features that are on."""
    return [
        f"--{name} has no effect without {' or '.join(f'--{flag}' for flag in needed)}."
        for name, (default, needed) in _OPTIONS.items()
        if getattr(args, name, default) not in (default, [])
        and not any(flag in flags for flag in needed)
        and not (name == "optimizer_bucket_mb" and getattr(args, "offload_activations", False))
    ]


def warn(args: Arguments, flags: Collection[str]) -> None:
    for text in due(args, flags):
        logger.warning(text)


class NoticeCallback(TrainerCallback):
    """Gives the warnings where no feature's callback is there to."""

    def on_train_begin(self, args: Arguments, state: State, control: Control, **kwargs: object) -> None:
        loop = trainers.calling(state)
        callbacks = loop.owner.callback_handler.callbacks if loop else []
        if not any(isinstance(callback, TrainerCallback) and hasattr(callback, "flag") for callback in callbacks):
            warn(args, ())
