"""`whole`: for code that gives parameters to operators while their layers are not running."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from traceback import walk_tb

from paddle.nn import Layer

from trainer_plugins.compat.paddle import layers
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.hooks import absence, hook_errors, interception


def whole(layer_or_parameters: Layer | Tensor | Iterable[Layer | Tensor]) -> AbstractContextManager[None]:
    """Inside, the parameters are ordinary tensors on the device, and changes to them are kept.

    It does nothing where they are so already.
    """
    given = [layer_or_parameters] if isinstance(layer_or_parameters, Layer | Tensor) else list(layer_or_parameters)
    if others := [item for item in given if not isinstance(item, Layer | Tensor)]:
        raise TypeError(f"whole takes a layer, a parameter or several of them, not {type(others[0]).__name__}.")
    return interception.held([p for item in given for p in (item.parameters() if isinstance(item, Layer) else [item])])


def explain(error: BaseException) -> RuntimeError | None:
    """A better error, if this one comes of an operator that was given a parameter with no memory."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    if not frames or not _is_of_an_operator(error):
        return None
    module = frames[-1].f_globals["__name__"]
    if module == hook_errors.__name__ and absence.is_cause_of(error):
        return RuntimeError(
            "The backward pass came to a weight that has no memory. That happens when a layer passes a result on "
            "unseen, as through a global list. Return the result, keep it as an attribute of that layer, or run both "
            "passes inside `with trainer_plugins.whole(layer):`."
        )
    for frame in () if module.startswith("trainer_plugins.") else frames[:-4:-1]:
        for tensor in layers.tensors_in(list(frame.f_locals.values())):
            if interception.keeper_of(tensor) and absence.is_absent(tensor):
                return RuntimeError(
                    f"An operator was given {tensor.name}, which has no memory while its layer is not running. Put "
                    "that code inside `with trainer_plugins.whole(layer_or_parameters):`."
                )
    return None


def _is_of_an_operator(error: BaseException) -> bool:
    """Paddle's C++ begins its messages with the kind of error in brackets, or with a trace."""
    return str(error).lstrip().startswith(("(", "--", "In user code"))
