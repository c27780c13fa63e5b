"""Describes the live parameters of an optimizer, and of its model, for the planner."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from paddle.nn import Layer

from trainer_plugins.compat.paddle import grads, meshes, slots, tensors
from trainer_plugins.compat.paddle.optimizers import Group, Optimizer
from trainer_plugins.compat.paddle.slots import Slot
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.gradients.gradients import DISTRIBUTED
from trainer_plugins.planning import rounding
from trainer_plugins.planning.specs import ParamSpec, SlotSpec, UpdateSpec
from trainer_plugins.runtime.outline import Outline
from trainer_plugins.updates.registry import Rule
from trainer_plugins.updates.settings import Settings


class Member(NamedTuple):
    """A parameter of the optimizer, with the state that it would get."""

    param: Tensor
    group: int
    slots: list[Slot]


def members_of(optimizer: Optimizer, groups: list[Group]) -> list[Member]:
    members: dict[int, Member] = {}
    declared = slots.Declarations(optimizer)
    for number, group in enumerate(groups):
        for param in group.params:
            if id(param) in members:
                raise ValueError(
                    f"The optimizer lists parameter {param.name} twice, so Paddle would update it twice a step. "
                    "List a tied parameter once."
                )
            if tensors.count(param):
                members[id(param)] = Member(param, number, declared.of(group, param))
    _refuse_shared_memory([member.param for member in members.values()])
    return list(members.values())


def _refuse_shared_memory(params: list[Tensor]) -> None:
    users: dict[int, Tensor] = {}
    for param in params:
        address = param.is_dense() and tensors.has_memory(param) and param.data_ptr()
        other = users.setdefault(address or id(param), param)
        if other is not param:
            raise ValueError(
                f"Parameters {other.name} and {param.name} share their memory, which these flags cannot keep. "
                "Tie them by using one parameter in both layers."
            )


class Survey:
    """Turns parameters into the planner's `ParamSpec`.

    Args:
        model: Given where weights are fetched layer by layer, so that each parameter's layer is known.
        excluded: The names of the parameters that must not be sharded.
        viewed: The names of those of which other code has a view, so that they must keep their memory.
    """

    def __init__(self, model: Layer | None, excluded: frozenset[str], viewed: frozenset[str]) -> None:
        self._excluded, self._viewed, self._outline = excluded, viewed, Outline([model] if model else [])
        self._paths = {id(param): path for path, param in model.named_parameters()} if model else {}

    def frozen(self, param: Tensor) -> ParamSpec:
        return ParamSpec(
            name=param.name,
            shape=tuple(tensors.own_shape(param)),
            dtype=tensors.dtype_name(param.dtype),
            layer=self._outline.first_user(param),
            scopes=self._outline.scopes(param),
            tied=self._outline.is_tied(param),
            viewed=param.name in self._viewed,
            may_offload=getattr(param, "is_offload_opt", True),
            may_shard=param.name not in self._excluded,
            may_round=self._may_round(param),
        )

    def _may_round(self, param: Tensor) -> bool:
        if not (param.stop_gradient and self._outline.is_inner(param)):
            return False
        (layer,) = self._outline.users(param)
        if rounding.is_quantised(tensors.dtype_name(one.dtype) for one in self._outline.used_by[layer] if one.ndim > 1):
            return False
        path = f"{type(layer).__name__}.{self._paths.get(id(param))}"
        return rounding.suits(path, param.shape, tensors.dtype_name(param.dtype))

    def trained(
        self, members: list[Member], general: Rule, settings: Settings, forms: Mapping[str, str]
    ) -> list[ParamSpec]:
        """`forms` holds the gradients, by parameter name, that turned out sparse or of an unexpected type."""
        name = type(settings.optimizer).__name__
        regularizers, regularizer_of = settings.regularizers()
        specs = []
        for member, treatment, index in zip(members, settings.kinds().tolist(), regularizer_of, strict=True):
            param, spec = member.param, self.frozen(member.param)
            form = forms.get(param.name, DISTRIBUTED)
            form = grads.expected_dtype(param) if form == DISTRIBUTED else form
            state = tuple(SlotSpec(slot.name, slot.dtype, slot.width) for slot in member.slots)
            rule = general.narrowed(form, state)
            specs.append(
                replace(
                    spec,
                    gradient=form,
                    slots=state,
                    update=UpdateSpec(
                        rule.why_whole,
                        rule.why_no_kernel(name, spec.dtype, state, regularizers[index]),
                        rule.why_exact(name, spec.dtype),
                    ),
                    treatment=tuple(treatment),
                    main_grad=grads.has_main_grad(param),
                    split_axes=meshes.split_axes(param),
                )
            )
        return specs
