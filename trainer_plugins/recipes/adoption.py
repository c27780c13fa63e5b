"""Makes each class of arguments and each trainer that a script uses into a subclass with our mixin."""

import operator
import shlex
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import is_dataclass
from functools import wraps
from types import ModuleType
from typing import Any

import trainer_plugins
from trainer_plugins.compat import names, versions
from trainer_plugins.foundation.patches import Patches
from trainer_plugins.recipes.command_line import CommandLine
from trainer_plugins.recipes.imports import Action, after_import


class Adoption:
    """It lasts until `patches` are undone."""

    def __init__(self, command_line: CommandLine, patches: Patches) -> None:
        self._command_line, self._patches = command_line, patches
        self._subclasses: dict[type, type] = {}
        self._stock_arguments: tuple[type, ...] = ()
        self._loading: ExitStack | None = None
        self.has_used_flags = False
        actions: dict[str, Action] = {names.FORMERS_LAUNCHER: self._relaunch}
        for package in versions.TRAINERS:
            actions[package + names.ARGUMENTS_MODULE] = self._adopt_arguments
            actions[package + names.PARSER_MODULE] = self._adopt_parser
            actions[package + names.TRAINER_MODULE] = self._adopt_trainers
        patches.also(self._end_loading)
        after_import(actions, patches)

    def _adopt_arguments(self, module: ModuleType) -> None:
        self._stock_arguments += (module.TrainingArguments,)
        self._redirect(module.TrainingArguments, self._arguments_class)

    def _adopt_parser(self, module: ModuleType) -> None:
        def begin(original: Callable[..., None], parser: object, dataclass_types: Any, **options: object) -> None:
            kinds: list[Any] = [dataclass_types] if is_dataclass(dataclass_types) else dataclass_types
            adopted = [self._arguments_class(k) if issubclass(k, self._stock_arguments) else k for k in kinds]
            original(parser, adopted, **options)

        self._wrap_init(module.PdArgumentParser, begin)

    def _adopt_trainers(self, module: ModuleType) -> None:
        def begin(original: Callable[..., None], trainer: Any, *args: object, **kwargs: object) -> None:
            self._end_loading()
            original(trainer, *args, **kwargs)
            self.has_used_flags = True

        self._wrap_init(module.Trainer, begin)
        self._redirect(module.Trainer, self._trainer_class)

    def _relaunch(self, launcher: ModuleType) -> None:
        """`paddleformers-cli` starts the file of this module on each rank, with its own command line."""
        if sys.argv[1:2] == ["train"]:
            launcher.__file__ = shlex.join(
                [sys.executable, "-m", "trainer_plugins", "run", "-m", names.FORMERS_LAUNCHER]
            )
            sys.argv += self._command_line.ours
            self.has_used_flags = True

    def _arguments_class(self, kind: type) -> type:
        mixin: Any = trainer_plugins.ArgumentsMixin
        inherited = (kind if issubclass(kind, mixin) else mixin).__post_init__  # type: ignore[union-attr]

        def finish(arguments: Any) -> None:
            for name, value in self._command_line.flags.items():
                setattr(arguments, name, value)
            names.require(names.Feature.RUN)
            inherited(arguments)
            is_auto = arguments.offload_auto or arguments.offload_device_memory
            streams = bool(arguments.offload_parameters or arguments.offload_frozen_bits)
            if (streams or is_auto) and arguments.device != "cpu":
                self._begin_loading(required=streams)

        def reduce(arguments: object) -> tuple[object, ...]:  # `training_args.bin` opens without this package
            return operator.methodcaller("__new__", kind), (kind,), vars(arguments)

        return self._subclass(kind, mixin, __post_init__=finish, __reduce__=reduce)

    def _trainer_class(self, kind: type) -> type:
        return self._subclass(kind, trainer_plugins.TrainerMixin)

    def _subclass(self, kind: type, mixin: type, **methods: object) -> type:
        """It has the name of `kind`, by which trainers tell their arguments apart."""
        if "_adopted_class" in vars(kind):
            return kind
        if kind not in self._subclasses:
            identity = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__doc__": kind.__doc__}
            bases = (kind,) if issubclass(kind, mixin) else (mixin, kind)
            self._subclasses[kind] = type(kind.__name__, bases, {**identity, **methods, "_adopted_class": kind})
        return self._subclasses[kind]

    def _begin_loading(self, *, required: bool) -> None:
        """From the arguments to the trainer, which is when scripts build their models."""
        if self._loading is None and (required or not versions.is_paddle_2()):
            self._loading = ExitStack()
            self._loading.enter_context(trainer_plugins.on_host())

    def _end_loading(self) -> None:
        loading, self._loading = self._loading, None
        if loading:
            loading.close()

    def _redirect(self, base: type, subclass_of: Callable[[type], type]) -> None:
        def new(kind: type, *args: object, **kwargs: object) -> object:
            subclass = subclass_of(kind)
            is_dataclass(subclass)  # asking completes it
            return object.__new__(subclass)

        def plain(kind: type, *args: object, **kwargs: object) -> object:  # Python cannot take a `__new__` back
            return object.__new__(kind)

        base.__new__ = staticmethod(new)  # type: ignore[assignment]
        self._patches.also(lambda: setattr(base, "__new__", staticmethod(plain)))

    def _wrap_init(self, kind: Any, wrapper: Callable[..., None]) -> None:
        original = kind.__init__
        kind.__init__ = wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
        self._patches.also(lambda: setattr(kind, "__init__", original))
