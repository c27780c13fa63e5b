"""The flags, and how they become callbacks in any trainer."""

import inspect
import sys
from copy import copy
from dataclasses import MISSING, Field, dataclass, field, fields, is_dataclass
from typing import Any, ClassVar

from trainer_plugins.callbacks import auto_dp, notices, offload, stock_sharding
from trainer_plugins.callbacks.flatten import NpuFlattenCallback
from trainer_plugins.callbacks.offload_activations import ActivationsCallback
from trainer_plugins.compat import names
from trainer_plugins.compat.trainers import fleet, packages
from trainer_plugins.compat.trainers.packages import Package
from trainer_plugins.flags import Flags, is_null
from trainer_plugins.foundation import progress
from trainer_plugins.planning.placement import check_bucket, check_level

_CALLBACKS = {
    "offload_optimizer": offload.OffloadCallback,
    "flatten_param_grads": NpuFlattenCallback,
    "auto_dp": auto_dp.AutoDPCallback,
    "offload_activations": ActivationsCallback,
}
_PREFIX, _NOTICES = "trainer_plugins.", "notices"


def _register_callbacks(package: Package) -> None:
    package.integrations.update({_PREFIX + flag: callback for flag, callback in _CALLBACKS.items()})
    package.integrations[_PREFIX + _NOTICES] = notices.NoticeCallback


class _FieldsOnDemand:
    """Stands for the fields of a class until `@dataclass` replaces it, and applies that if nobody has."""

    def __init__(self, owner: type) -> None:
        self._owner = owner

    def __get__(self, *_: object) -> dict[str, Field[Any]]:
        return dataclass(self._owner).__dataclass_fields__  # type: ignore[attr-defined]


class ArgumentsMixin(Flags):
    """Gives a class of training arguments our flags, and keeps its defaults. `@dataclass` is optional.

    Example:
        class Arguments(ArgumentsMixin, SFTConfig): ...

    Raises:
        ValueError: A flag has a bad value, or cannot be combined with another.
    """

    _default_sharding: ClassVar[str] = ""
    _has_implied_offload = False  # whether `offload_optimizer` is on only for the sake of another flag
    _taken_sharding: str | None = None  # the `--sharding` that `--auto_dp` runs in fleet's place

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if len(cls.__bases__) == 1:
            return
        for package in packages.in_use():
            _register_callbacks(package)
        own = inspect.get_annotations(cls)
        redeclared = _nearest_of_rival_fields(cls)
        # paddleformers shards by default, which has to give way to `--auto_dp`.
        if isinstance(sharding := getattr(cls, "sharding", None), str) and sharding and "sharding" not in vars(cls):
            cls._default_sharding = sharding
            text = f"stage1, stage2 or stage3. The default is {sharding} without --auto_dp."
            unset: Any = field(default=None, metadata={"help": text})
            unset.type, redeclared["sharding"] = str, unset
        for name, declared in redeclared.items():
            if name not in own and name not in vars(cls):
                cls.__annotations__[name] = declared.type
                setattr(cls, name, copy(declared))
        cls.__dataclass_fields__ = _FieldsOnDemand(cls)  # type: ignore[assignment]

    def __new__(cls, *args: object, **kwargs: object) -> "ArgumentsMixin":
        fields(cls)  # which gives the class its `__init__`
        return super().__new__(cls)

    def __post_init__(self) -> None:
        if getattr(self, "sharding", "") is None:
            self.sharding = "" if self.auto_dp else self._default_sharding
        check_level(self.auto_dp_sharding_level)
        if taken := stock_sharding.take_over(self):
            self._taken_sharding = taken
        check_bucket(self.optimizer_bucket_mb)
        progress.follow(self)
        offload.from_flags(self)
        if self.offload_optimizer:
            offload.refuse_rivals(self)
        if self.auto_dp:
            auto_dp.refuse_other_parallelism(self)
        if isinstance(report_to := vars(self).get("report_to"), tuple):  # stock would take it for one name
            self.report_to = list(report_to)
        flatten, self.flatten_param_grads = self.flatten_param_grads, False  # stock refuses it off the NPU
        to_static = getattr(self, "to_static", False)
        self.to_static = to_static and not self.auto_dp  # and this on several ranks, for the sake of its own reduction
        super().__post_init__()  # type: ignore[misc]
        self.flatten_param_grads, self.to_static = flatten, to_static
        if taken:  # a recipe that was written for sharding may ask fleet for its groups
            fleet.start_on_several_ranks()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FLAGS and is_null(value):  # see Note [Null in a job file]
            # A subclass may have its own default, which code that later sets the flag to None means to be rid of.
            value = getattr(Flags if name in vars(self) else type(self), name)
        super().__setattr__(name, value)
        if name == "offload_optimizer":
            vars(self).pop("_has_implied_offload", None)
        elif (
            name in notices.IMPLYING_OFFLOAD and value != notices.IMPLYING_OFFLOAD[name] and not self.offload_optimizer
        ):
            vars(self).update(offload_optimizer=True, _has_implied_offload=True)
        if name in _WATCHED and all(flag in vars(self) for flag in _CALLBACKS):
            self._list_callbacks()

    def to_dict(self) -> dict[str, Any]:
        """`SFTTrainer` rebuilds arguments of this name as an `SFTConfig`, which knows our flags only under `run`."""
        caller = sys._getframe(1)
        is_in_sft = caller.f_globals.get("__name__", "").endswith(names.SFT_MODULE)
        is_rebuilding = is_in_sft and caller.f_code.co_name == names.SFT_REBUILDER
        if is_rebuilding and not hasattr(self, "_adopted_class"):
            raise TypeError(
                "SFTTrainer needs an SFTConfig, and would drop the flags of trainer_plugins.TrainingArguments. Use "
                "`class Arguments(trainer_plugins.ArgumentsMixin, SFTConfig): ...`, or start the unedited script "
                "with `python -m trainer_plugins run`."
            )
        values: dict[str, Any] = super().to_dict()  # type: ignore[misc]
        if is_rebuilding:  # the copy has to tell what was asked for from what follows, as these arguments did
            values["sharding"] = self._taken_sharding or " ".join(fleet.sharding_words(self))
            values["offload_optimizer"] = self.offload_optimizer and not self._has_implied_offload
        return values

    def _list_callbacks(self) -> None:
        """`report_to` is the one argument through which a stock trainer takes callbacks."""
        listed = vars(self).get("report_to")
        if isinstance(listed, list | tuple) and list(listed) not in (["all"], ["none"]):
            flags = [flag for flag in _CALLBACKS if getattr(self, flag)]
            ours = [_PREFIX + name for name in flags or [_NOTICES] * bool(notices.due(self, ()))]
            super().__setattr__("report_to", ours + [name for name in listed if not name.startswith(_PREFIX)])


def _nearest_of_rival_fields(cls: type) -> dict[str, Field[Any]]:
    """`@dataclass` would take each field from the first base that has it, even if that one has only inherited it."""
    rivals: dict[str, list[Field[Any]]] = {}
    for base in filter(is_dataclass, cls.__bases__):
        for declared in fields(base):
            rivals.setdefault(declared.name, []).append(declared)
    declarers = [base for base in cls.__mro__[1:] if is_dataclass(base)]

    def distance(declared: Field[Any]) -> tuple[bool, int]:
        holders = [n for n, base in enumerate(declarers) if base.__dataclass_fields__.get(declared.name) is declared]
        return declared.default == getattr(Flags, declared.name, MISSING), holders[-1]  # a changed default of ours wins

    return {name: nearest for name, found in rivals.items() if (nearest := min(found, key=distance)) is not found[0]}


_FLAGS = {option.name for option in fields(Flags)}
_WATCHED = {"report_to", *_FLAGS}
