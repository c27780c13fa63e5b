"""Builds a trainer's model with parameters that have shapes and no memory. It leaves Paddle unfit for anything else."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

import paddle
from paddle.base.framework import EagerParamBase
from paddle.nn import Layer

from trainer_plugins.compat.paddle import tensors

_TASKS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel", "ForSequenceClassification")
_WITHOUT_FLEET = "Deprecated"  # paddleformers' name for a model's version that needs no paddlefleet
_LARGE_BYTES = 1 << 20


class Builder:
    def __init__(self) -> None:
        self.buffer_bytes = 0  # of the large buffers, which are emptied as they come
        self._recent: list[Layer] = []
        paddle.set_device("cpu")
        begin_layer = Layer.__init__

        def note(layer: Layer, *args: object, **kwargs: object) -> None:
            begin_layer(layer, *args, **kwargs)
            self._recent.append(layer)

        Layer.__init__ = note
        Layer.apply = lambda layer, _: layer  # with which models draw their weights a second time
        EagerParamBase.set_value = lambda *_: None
        paddle.nn.initializer.Initializer.__call__ = lambda *_, **__: self._empty_buffers()

    def build(self, package: str, settings: Mapping[str, Any]) -> Layer:
        """Only the classes of that package of a trainer are looked at, whatever the settings name."""
        base = import_module(f"{package.rpartition('.')[0]}.model_utils").PretrainedModel
        module = import_module(f"{package}.modeling")
        classes: dict[str, Any] = {
            name: one for name, one in vars(module).items() if isinstance(one, type) and issubclass(one, base)
        }
        classes |= {name.removesuffix(_WITHOUT_FLEET): one for name, one in classes.items() if _WITHOUT_FLEET in name}
        if not (name := next(_candidates(settings.get("architectures"), list(classes)), None)):
            raise LookupError(f"{module.__name__} has no model with a head")
        config = classes[name].config_class.from_dict(dict(settings))
        for part in (config, *(one for one in vars(config).values() if hasattr(one, "model_type"))):
            part.dtype = "float32"  # a model makes each of its parts in that one's type, which may be missing
        model = classes[name](config)
        self._empty_buffers()
        return model

    def _empty_buffers(self) -> None:
        """Rotary tables, of which PaddleNLP has a pair in each layer."""
        recent, self._recent = self._recent, []
        for buffer in (one for layer in recent for one in layer._buffers.values() if one is not None):
            if tensors.has_memory(buffer) and tensors.size(buffer) >= _LARGE_BYTES:
                self.buffer_bytes += tensors.size(buffer)
                buffer._clear_dataptr()


def _candidates(architectures: object, names: list[str]) -> Iterator[str]:
    yield from (name for name in names if isinstance(architectures, list) and name in architectures)
    yield from (name for task in _TASKS for name in names if name.endswith(task))
