"""Which group each of a model's streamed or sharded tensors is in."""

from collections.abc import Iterable, Iterator

from trainer_plugins.compat.paddle.tensors import Tensor
from trainer_plugins.groups import housing
from trainer_plugins.groups.group import Group, Source, State
from trainer_plugins.groups.host_copy import HostCopy
from trainer_plugins.groups.host_source import HostSource


class Groups:
    def __init__(self) -> None:
        self.by_tensor: dict[int, Group] = {}  # by `id`
        self._all: dict[Group, None] = {}
        self._returning: dict[Group, None] = {}  # single tensors that go back to their origin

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
        """The groups that now have the tensors which these had when a layer noted them, each once."""
        current = [group if group in self._all or group.origin is None else group.origin for group in groups]
        return list({one: None for group in current for one in (group, *group.companions) if one in self._all})

    def host_copy(self, tensor: Tensor) -> HostCopy | None:
        group = self.by_tensor.get(id(tensor))
        return group.source.copies[group.index(id(tensor))] if group and isinstance(group.source, HostSource) else None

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

    def split_off(self, tensor: Tensor, *, for_good: bool = True) -> Group:
        """The tensor's group, which is its own from now on if it comes from the host and is not on the device."""
        group = self.by_tensor[id(tensor)]
        if len(group.tensors) > 1 and group.state is State.EVICTED and isinstance(group.source, HostSource):
            group.keep_changes()
            single = self.add(group.source.split_off(group.index(id(tensor))))
            single.origin = group
            group.companions.append(single)
            if not for_good:
                self._returning[single] = None
        return self.by_tensor[id(tensor)]

    def isolate(self, tensor: Tensor) -> Group:
        """`split_off`, even if the group has to leave the device for that."""
        group = self.by_tensor[id(tensor)]
        if len(group.tensors) > 1 and isinstance(group.source, HostSource):
            group.evict() if group.is_present else group.cancel()
        return self.split_off(tensor)

    def rejoin(self) -> None:
        """Puts the tensors that were not split off for good back into their groups, once both have left the device."""
        for single in list(self._returning):
            origin = single.origin
            if not (single in self._all and origin in self._all and origin):
                del self._returning[single]
            elif single.state is origin.state is State.EVICTED:
                assert isinstance(origin.source, HostSource) and isinstance(single.source, HostSource)
                del self._returning[single]
                self.remove(single)
                origin.companions.remove(single)
                origin.source.take_back(single.source)
                self.by_tensor[id(single.tensors[0])] = origin

    def regroup(self, wanted: Iterable[list[Tensor]]) -> None:
        """Makes a group of each list of tensors from the host. Those that are on the device keep the one they have."""
        self.rejoin()
        for listed in wanted:
            members = [tensor for tensor in listed if self.by_tensor[id(tensor)].state is State.EVICTED]
            copies = [copy for copy in map(self.host_copy, members) if copy]
            if copies:
                housing.arrange(copies)
            if members and list(map(id, self.by_tensor[id(members[0])].tensors)) != list(map(id, members)):
                for position, copy in enumerate(copies):
                    self.remove(self.split_off(copy.tensor))
                    copy.position = position
                self.add(HostSource(copies))
            for group in self.of(listed):
                if group.is_present and isinstance(group.source, HostSource):
                    housing.arrange_each(group.source.copies)
                    group.shows_originals = any(copy.codes for copy in group.source.copies)
        housing.share_the_cache(group.source.copies for group in self._all if isinstance(group.source, HostSource))
