"""Moves a model's weights and large buffers to the host, from where its layers fetch them, and back."""

import sys
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from functools import partial

from paddle.nn import Layer

from trainer_plugins.compat import versions
from trainer_plugins.compat.native import references
from trainer_plugins.compat.paddle import buffers, devices, layers
from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.foundation import progress
from trainer_plugins.foundation.log import size_text
from trainer_plugins.groups import housing
from trainer_plugins.groups.group import Group
from trainer_plugins.groups.host_copy import HostCopy, Housing
from trainer_plugins.groups.host_source import HostSource
from trainer_plugins.memory.link import Link
from trainer_plugins.planning.placement import Placement
from trainer_plugins.streaming import large_buffers, rnns
from trainer_plugins.streaming.residency import Residency

_OWN_REFERENCES = 3  # to a tensor on the host: its source's, its host copy's, and the count's


def too_large(layer: str, size: int) -> MemoryError:
    return MemoryError(
        f"{layer} alone needs {size_text(size)} on the device, which has {size_text(devices.capacity())} in all. Use "
        "half precision, split the layer, or take a larger card."
    )


def residency_of(model: Layer) -> Residency | None:
    """If parts of the model have come from several `on_host`, the first takes over the others'."""
    found = list(dict.fromkeys(filter(None, map(Residency.of, _tensors_of(model)))))
    for other in found[1:]:
        found[0].absorb(other)
    return found[0] if found else None


def host_copies(model: Layer) -> list[HostCopy]:
    """Of its weights and buffers that live on the host."""
    residency = residency_of(model)
    return list(filter(None, map(residency.groups.host_copy, _tensors_of(model)))) if residency else []


def stream(model: Layer, link: Link, placement: Placement) -> None:
    """For a model that no optimizer updates."""
    viewed = set(map(id, viewed_parameters(model.parameters(), model)))
    matrices = [param for param in model.parameters() if param.ndim > 1 and id(param) not in viewed]
    residency = to_host(model, matrices, link)
    house(model, matrices, housing.for_frozen(placement.directory), unless_rounded=True)
    with _progress(residency):
        residency.regroup(placement.group_bytes)


def house(model: Layer, params: Iterable[Tensor], wanted: Housing, *, unless_rounded: bool = False) -> None:
    """It takes effect at the next `regroup`."""
    residency = residency_of(model)
    for copy in filter(None, map(residency.groups.host_copy, params)) if residency else ():
        if not (unless_rounded and copy.housing.rounding):  # it shares them with the model that is trained
            copy.housing = wanted


def announce(model: Layer, directory: str | None) -> None:
    """Flags will say where its weights go. Until then, those that are filed stay so, also if they are written."""
    for copy in host_copies(model):
        if not copy.housing.is_decided:
            copy.housing = Housing(directory, is_announced=True, is_decided=False)


def regroup(model: Layer, group_bytes: int) -> None:
    try:
        if residency := residency_of(model):
            with _progress(residency):
                residency.regroup(group_bytes)
    except housing.NotFinite as error:
        paths = {id(param): path for path, param in model.named_parameters()}
        raise housing.NotFinite(error.copy, paths.get(id(error.copy.tensor), error.copy.tensor.name)) from None


def _progress(residency: Residency) -> AbstractContextManager[None]:
    copies = residency.groups.host_copies()
    rounds = any(copy.housing.rounding and not copy.codes for copy in copies)
    return progress.bar(progress.QUANTISING if rounds else progress.LOADING, sum(copy.size for copy in copies))


def viewed_parameters(params: Iterable[Tensor], model: Layer | None) -> list[Tensor]:
    """Those of which other code has a view or a detached twin. That would not follow them to other memory."""
    found = layers.eager_layers(model) if model else []
    recurrent = {id(param) for layer in found for param in rnns.flattened_parameters(layer)}
    twins = {references.native(tensor) for tensor in layers.kept_by(found) if not layers.is_parameter(tensor)}

    def is_viewed(param: Tensor) -> bool:
        if residency := Residency.of(param):  # its group's tensors share their memory
            group = residency.groups.by_tensor[id(param)]
            is_held = group.source.stays and group.is_in_other_hands()
            return is_held or group.is_viewed() or not twins.isdisjoint(map(references.native, group.tensors))
        return references.native(param) in twins or (id(param) not in recurrent and references.is_viewed(param))

    return list(filter(is_viewed, params))


def held_parameters(params: Iterable[Tensor]) -> list[Tensor]:
    """Those of a group on whose memory other code counts. They would not follow it into a page."""
    kept = [(param, residency) for param in params if (residency := Residency.of(param))]
    for residency in dict.fromkeys(residency for _, residency in kept):
        residency.settle()
    return [param for param, residency in kept if residency.groups.by_tensor[id(param)].is_in_other_hands()]


def to_host(model: Layer, params: Iterable[Tensor], link: Link) -> Residency:
    """Moves these of the model's parameters, unless they are there already, and its large buffers."""
    versions.require_paddle_3("--offload_parameters")
    residency = residency_of(model) or Residency()
    residency.unpage(partial(add_to_host, residency, link=link))
    residency.settle()
    try:
        for layer in layers.eager_layers(model):
            rnns.unflatten(layer)
        for param in params:
            if id(param) not in residency.groups.by_tensor:
                add_to_host(residency, param, link)
        for layer in layers.eager_layers(model):
            buffers_to_host(layer, residency, link)
        drop_replaced(residency, residency.groups)
    finally:
        residency.include(model)
    for copy in residency.groups.host_copies():
        copy.link = link
    return residency


def to_device(model: Layer, staying: Collection[int] = (), *, with_buffers: bool = True) -> None:
    """Moves what the model has on the host, except for the parameters whose `id` is `staying`."""
    if not (residency := residency_of(model)):
        return
    residency.unpage()
    residency.settle()
    wanted = _tensors_of(model) if with_buffers else model.parameters()
    moving = [copy for tensor in wanted if id(tensor) not in staying and (copy := residency.groups.host_copy(tensor))]
    try:
        for copy in moving:
            _leave_the_host(residency, copy, staying)
    except MemoryError as error:
        raise MemoryError(
            f"The model was made under on_host(), and its {size_text(sum(copy.size for copy in moving))} do not fit on "
            "the device. Add --offload_parameters, which leaves them on the host."
        ) from error
    finally:
        residency.include(model) if residency.groups else residency.release()


def add_to_host(residency: Residency, tensor: Tensor, link: Link, *, discards: bool = False) -> Group:
    return residency.add(HostSource([HostCopy(tensor, link, discards=discards)]))


def buffers_to_host(layer: Layer, residency: Residency, link: Link) -> None:
    for buffer in large_buffers.opened(layer):
        add_to_host(residency, buffer, link)
        housing.share_with_equals(list(filter(None, [residency.groups.host_copy(buffer)])))
        residency.watch(layer)


def drop_replaced(residency: Residency, groups: Iterable[Group]) -> None:
    """Lets go of the tensors whose layers have got others, as those of LoRA do."""
    for group in groups:
        if len(group.tensors) == 1 and sys.getrefcount(group.tensors[0]) <= _OWN_REFERENCES:
            residency.remove(group)


def _leave_the_host(residency: Residency, copy: HostCopy, staying: Collection[int]) -> None:
    """The tensors of a borrowed group leave together, in the memory that they have, which other code may be viewing."""
    if id(copy.tensor) not in residency.groups.by_tensor:
        return
    group = residency.groups.split_off(copy.tensor)
    if any(id(tensor) in staying for tensor in group.tensors):
        group = residency.groups.isolate(copy.tensor)
    if group.is_rounded:
        group.switch(for_pass=False)
    if not group.is_present:
        group.prefetch()
        group.wait()
    if copy.upload:
        copy.upload.wait()  # the host's memory is about to go
    residency.remove(group)


def _tensors_of(model: Layer) -> list[Tensor]:
    return [*model.parameters(), *buffers.of(model)]
