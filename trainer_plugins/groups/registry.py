"""Which group each of a model's streamed or sharded tensors is in."""

from collections.abc import Iterable, Iterator

from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.groups import host_copy
from trainer_plugins.groups.group import Group, Source, State
from trainer_plugins.groups.host_copy import HostCopy
from trainer_plugins.groups.host_source import HostSource


class Groups:
    def __init__(self) -> None:
        self.by_tensor: dict[int, Group] = {}  # by `id`
        self._all: dict[Group, None] = {}

    def __iter__(self) -> Iterator[Group]:
        return iter(list(self._all))

    def __len__(self) -> int:
        return len(self._all)

    def __contains__(self, group: Group) -> bool:
        return group in self._all

    def of(self, values: Iterable[Tensor]) -> list[Group]:
        """Each once. Other tensors are passed over."""
        return list(dict.fromkeys(filter(None, map(self.by_tensor.get, map(id, values)))))

    def with_companions(self, groups: Iterable[Group]) -> list[Group]:
        """Each once, and without those that have been removed since a layer noted them."""
        return list({one: None for group in groups for one in (group, *group.companions) if one in self._all})

    def host_copy(self, tensor: Tensor) -> HostCopy | None:
        group = self.by_tensor.get(id(tensor))
        return group.source.copies[group.index(tensor)] if group and isinstance(group.source, HostSource) else None

    def host_copies(self) -> list[HostCopy]:
        return [copy for group in self._all if isinstance(group.source, HostSource) for copy in group.source.copies]

    def add(self, source: Source) -> Group:
        """The source has the values of its tensors, which are in no group."""
        group = Group(source)
        self._all[group] = None
        self.by_tensor.update(dict.fromkeys(map(id, source.tensors), group))
        return group

    def remove(self, group: Group) -> None:
        group.cancel()
        del self._all[group]
        group.abandon()
        for tensor in group.tensors:
            del self.by_tensor[id(tensor)]

    def split_off(self, tensor: Tensor) -> Group:
        """The tensor's group, which is its own from now on if it comes from the host and is not on the device."""
        group = self.by_tensor[id(tensor)]
        if len(group.tensors) > 1 and group.state is State.EVICTED and isinstance(group.source, HostSource):
            group.keep_changes()
            group.companions.append(self.add(group.source.split_off(group.index(tensor))))
        return self.by_tensor[id(tensor)]

    def regroup(self, wanted: Iterable[list[Tensor]]) -> None:
        """Makes a group of each list of tensors from the host. Those that are on the device keep the one they have."""
        for listed in wanted:
            members = [tensor for tensor in listed if self.by_tensor[id(tensor)].state is State.EVICTED]
            if members and list(map(id, self.by_tensor[id(members[0])].tensors)) != list(map(id, members)):
                copies = [copy for copy in map(self.host_copy, members) if copy]
                for tensor in members:
                    self.remove(self.split_off(tensor))
                host_copy.join(copies)
                self.add(HostSource(copies))
