"""`from_pretrained` inside `on_host`: matrices from safetensors files stay in their files.

Note [Initial values]
The trainers first build a model with random weights, and then overwrite those. Keeping them would take RAM for the
whole model. So they are drawn, which leaves the random generators as stock does, and thrown away. Only afterwards does
it show whether one was needed: the files may lack a weight, or a constructor may have computed something from one,
which is then NaN. Then the model is built again from the same random state, keeping the missing ones, or all.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from trainer_plugins.checkpoint import deferred, flex_loading
from trainer_plugins.compat import names, versions
from trainer_plugins.compat.paddle import beginnings, buffers, tensors
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation import dtypes, progress
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.hooks import absence, interception
from trainer_plugins.memory.filed import Filed
from trainer_plugins.memory.files import WeightsFileError
from trainer_plugins.streaming import placing
from trainer_plugins.streaming.construction import Construction, Constructions

Original = Callable[..., Any]
_NARROW = 32  # a matrix with a shorter side, such as a new classifier, is kept, which spares building twice


def leave_in_files(constructions: Constructions, patches: Patches) -> None:
    """Until `patches` are undone, for the trainers that the program has imported."""
    for package in filter(sys.modules.__contains__, versions.TRAINERS) if not versions.is_paddle_2() else ():
        models = import_module(package + names.MODELS_MODULE)
        patches.wrap_in_class(models.PretrainedModel, "from_pretrained", partial(_load, constructions, models))


def _load(constructions: Constructions, models: ModuleType, original: Original, *args: Any, **kwargs: Any) -> Any:
    if not constructions.has_device() or kwargs.get("state_dict") is not None or not paddle.in_dynamic_mode():
        return original(*args, **kwargs)
    names.require(names.Feature.STREAMING)
    rewind, call = beginnings.bookmark(), partial(original, *args, **kwargs)
    kept: set[int] | None = set()  # the numbers of the parameters whose initial values are needed; None is all
    while True:
        attempt = _Attempt(constructions, models, kept)
        try:
            model = attempt.run(call)
        except (MemoryError, WeightsFileError):
            raise
        except Exception as error:  # a model's own code may need values that it cannot have
            if not (attempt.is_deferring and (attempt.is_constructing or absence.is_cause_of(error))):
                raise
            rewind()
            return call()
        missing = attempt.construction.discarded()
        if kept is None or not (missing or (attempt.is_deferring and _has_nan(model))):
            constructions.take_over(attempt.construction)
            return model
        kept = missing if missing and not kept else None
        rewind()


class _Attempt:
    def __init__(self, constructions: Constructions, models: ModuleType, kept: set[int] | None) -> None:
        self.construction = Construction(self._discards)
        self.is_deferring, self.is_constructing = False, True
        self._constructions, self._models, self._kept = constructions, models, kept
        self._patches = Patches()

    def run(self, call: Callable[[], Layer]) -> Layer:
        with self._patches, self._constructions.using(self.construction), progress.bar(progress.BUILDING):
            self._patches.wrap_in_class(self._models.PretrainedModel, names.FILE_FINDER, self._find_files)
            model = call()
        self._before_weights()
        self.construction.finish()
        return model

    def _find_files(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        found = first, shards, *_ = original(*args, **kwargs)
        config = inspect.signature(original).bind(*args, **kwargs).arguments["config"]
        ranks = max(getattr(config, name, 1) for name in names.TENSOR_PARALLEL_RANKS)
        are_safetensors = all(str(path).endswith(".safetensors") for path in shards or [first])
        if are_safetensors and ranks <= 1 and not config.quantization_config.is_weight_quantize():
            self.is_deferring = True
            deferred.defer(self._models, self._patches, self._before_weights, self._leave)
            flex_loading.load_by_tensor(self._patches, self._before_weights, self._leave)
        return found

    def _discards(self, number: int, param: Tensor) -> bool:
        is_wanted = self._kept is None or number in self._kept or min(param.shape[-2:]) < _NARROW
        is_float = tensors.dtype_name(param.dtype) in dtypes.FLOATS
        return self.is_deferring and self.is_constructing and is_float and not is_wanted

    def _before_weights(self) -> None:
        if self.is_constructing:
            self.construction.keep_from_now_on()
            self.is_constructing = False

    def _leave(self, tensor: Tensor, values: Filed) -> bool:
        return self.construction.file(tensor, values)


def _has_nan(model: Layer) -> bool:
    """Among the values that are in memory."""
    residency_copies = {id(copy.tensor): copy for copy in placing.host_copies(model)}
    for tensor in (*model.parameters(), *buffers.of(model)):
        copy, dtype = residency_copies.get(id(tensor)), tensors.dtype_name(tensor.dtype)
        if dtype in dtypes.FLOATS and not (copy and copy.filed) and (copy or tensors.has_memory(tensor)):  # noqa: SIM102
            if any(np.isnan(piece.view(dtypes.numeric(dtype))).any() for piece in interception.pieces(tensor)):
                return True
    return False
