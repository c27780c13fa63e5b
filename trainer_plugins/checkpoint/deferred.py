"""Stand-ins for the matrices of safetensors files, which the trainers' loaders rename, convert and hand to a model.

The stock loaders stay in charge of names, prefixes and messages. Only where they would read or change values, the
patches here note what is to be done, in a `Filed`. A stand-in is an absent tensor, so any other operator raises.
"""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from trainer_plugins.checkpoint import safetensors_files
from trainer_plugins.compat import names
from trainer_plugins.compat.paddle import tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation import dtypes
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.hooks import absence
from trainer_plugins.memory import filed
from trainer_plugins.memory.filed import Filed

Original = Callable[..., Any]
Leave = Callable[[Tensor, Filed], bool]  # gives a model's tensor values that stay in their files, if it can take those


class _StandIn(Tensor):
    filed: Filed

    @property
    def shape(self) -> list[int]:
        return list(self.filed.shape)

    @property
    def ndim(self) -> int:
        return len(self.filed.shape)


def defer(models: ModuleType, patches: Patches, before_weights: Callable[[], None], leave: Leave) -> None:
    """Of a trainer's module of `models`. `before_weights` is called whenever the model is about to get some."""

    def into_model(original: Original, *args: Any, **kwargs: Any) -> Any:
        before_weights()
        model, state_dict, prefix = args[:3]
        has_own_setter = type(model).set_state_dict is not Layer.set_state_dict
        _hand_over(state_dict, {} if has_own_setter else _entries(model, prefix), leave)
        return original(*args, **kwargs)

    def into_lazy_model(original: Original, *args: Any, **kwargs: Any) -> Any:
        """This one gives a weight the type that was asked for, whichever it has."""
        before_weights()
        model, state_dict, _, prefix, expected = args[:5]
        entries = {key: tensor for key, tensor in _entries(model, prefix).items() if key in expected}
        dtype = kwargs.get("dtype")
        _hand_over(
            state_dict, {key: one for key, one in entries.items() if tensors.dtype_name(one.dtype) == dtype}, leave
        )
        return original(*args, **kwargs)

    conversions = sys.modules[models.__name__.partition(".")[0] + names.CONVERSIONS_MODULE]
    patches.wrap(models, names.FILE_READER, partial(_read, getattr(conversions, names.CONVERSIONS)))
    patches.wrap(models, names.WEIGHTS_SETTER, into_model)
    patches.wrap(models, names.LAZY_WEIGHTS_SETTER, into_lazy_model)
    patches.wrap_in_class(getattr(conversions, names.CONVERSIONS), names.FUSIONS, _fusions)
    if models.__name__.startswith("paddlenlp."):
        patches.wrap(conversions, names.TORCH_READER, _read_torch)
        patches.wrap_in_class(getattr(conversions, names.NAME_MAPPING), "run", _map_name)
        patches.wrap(paddle, "save", _save_unless_deferred)


def _stand_in(values: Filed) -> _StandIn:
    tensor: Any = tensors.opened(tensors.from_array(np.zeros(1, dtypes.stored(values.dtype))), _StandIn)
    absence.make_absent_again([tensor])
    tensor.filed = values
    return tensor


def _real(value: object) -> Any:
    return _host_tensor(value.filed) if isinstance(value, _StandIn) else value


def _host_tensor(values: Filed) -> Tensor:
    return tensors.shaped(tensors.of_numbers(values.values().reshape(-1)), values.shape)


def _is_matrix(values: Filed | None) -> bool:
    return values is not None and len(values.shape) > 1 and all(values.shape) and values.dtype in dtypes.FLOATS


def _read(conversions: Any, original: Original, *args: Any, **kwargs: Any) -> dict[str, Any]:
    call = inspect.signature(original).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    path, wanted = given["checkpoint_file"], given[names.KEY_FILTER]
    if not path.endswith(".safetensors") or given["tensor_parallel_split_mapping"] or given["device"] != "cpu":
        return original(*args, **kwargs)
    entries = {key: one for key, one in safetensors_files.entries(path).items() if wanted is None or key in wanted}
    matrices = {key: one for key, one in entries.items() if one and _is_matrix(one)}
    given[names.KEY_FILTER] = entries.keys() - matrices.keys()
    found = original(*call.args, **call.kwargs)
    if given.get("convert_from_hf"):  # the stock function also takes arrays, and so shows which it would turn
        probes = {key: np.empty([1] * (len(one.shape) - 1) + [2]) for key, one in matrices.items()}
        turned = getattr(conversions, names.TRANSPOSER)(dict(probes), given["transpose_weight_keys"])
        matrices = {key: one if turned[key] is probes[key] else one.transposed() for key, one in matrices.items()}
    return found | {key: _stand_in(one) for key, one in matrices.items()}


def _read_torch(original: Original, path: str, **options: Any) -> dict[str, Any]:
    entries = safetensors_files.entries(path) if path.endswith(".safetensors") else {}
    known = {key: one for key, one in entries.items() if one and all(one.shape)}
    if not entries or len(known) < len(entries):
        return original(path, **options)
    return {key: _stand_in(one) if _is_matrix(one) else _host_tensor(one) for key, one in known.items()}


def _save_unless_deferred(original: Original, state: object, *args: Any, **kwargs: Any) -> None:
    """`convert_from_torch` would write a second copy of the model into the user's folder."""
    if not (isinstance(state, dict) and any(isinstance(value, _StandIn) for value in state.values())):
        original(state, *args, **kwargs)


def _map_name(original: Original, mapping: Any, state_dict: dict[str, Any], name: str) -> Any:
    source = state_dict[name]
    if not isinstance(source, _StandIn) or mapping.action is None:
        return original(mapping, state_dict, name)
    if mapping.action == "transpose" and source.ndim == 2:
        return _stand_in(state_dict.pop(name).filed.transposed())
    own = {name: _probe(source.filed)}
    original(mapping, own, name)
    if name not in own:  # the parts of a tensor that is split leave it there for each other
        del state_dict[name]
    return _applied(lambda values: original(mapping, {name: values}, name), [source])


def _fusions(original: Original, *args: Any, **kwargs: Any) -> tuple[dict[Any, Original], Any]:
    """One that joins gets a list of tensors, and one that splits returns one."""

    def apply(action: Original, given: Any) -> Any:
        if isinstance(given, list):
            return _applied(lambda *parts: action(list(parts)), given)
        return _applied(action, [given])

    actions, others = original(*args, **kwargs)
    return {keys: partial(apply, action) for keys, action in actions.items()}, others


def _applied(function: Original, parts: list[Any]) -> Any:
    """What `function` makes of the parts: a tensor, or several. Arrays with no memory show their shapes."""
    if not all(isinstance(part, _StandIn) for part in parts):
        return function(*map(_real, parts))
    sources = [part.filed for part in parts]

    def result(probe: np.ndarray, pick: Callable[[Any], np.ndarray]) -> _StandIn:
        return _stand_in(filed.derived(probe.shape, probe.dtype.name, sources, lambda *own: pick(function(*own))))

    found = function(*map(_probe, sources))
    if isinstance(found, np.ndarray):
        return result(found, lambda whole: whole)
    return [result(probe, partial(_item, number)) for number, probe in enumerate(found)]


def _item(number: int, values: list[np.ndarray]) -> np.ndarray:
    return values[number]


def _probe(values: Filed) -> np.ndarray:
    return np.broadcast_to(np.zeros((), dtypes.numeric(values.dtype)), values.shape)


def _entries(model: Layer, prefix: str) -> dict[str, Tensor]:
    """By their keys in the file."""
    return {prefix + key: tensor for key, tensor in model.state_dict().items()}


def _hand_over(state_dict: dict[str, Any], entries: Mapping[str, Tensor], leave: Leave) -> None:
    """What no tensor takes as it lies is read, for the stock code to set, ignore or refuse."""
    for key, tensor in entries.items():
        value = state_dict.get(key)
        dtype = tensors.dtype_name(tensor.dtype)
        if isinstance(value, _StandIn) and value.shape == tensor.shape and dtype in dtypes.FLOATS:  # noqa: SIM102
            if leave(tensor, value.filed.cast(dtype)):
                del state_dict[key]
    state_dict.update({key: _real(value) for key, value in state_dict.items()})
