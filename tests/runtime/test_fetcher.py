"""Which groups are on the device, and which on their way, at each point of a pass. Each letter is a group."""

import random

import paddle
import pytest

from tests import emulated_device as emu
from tests.support import leftovers
from trainer_plugins.groups.group import State
from trainer_plugins.groups.host_copy import HostCopy
from trainer_plugins.groups.host_source import HostSource
from trainer_plugins.groups.registry import Groups
from trainer_plugins.memory.link import Link
from trainer_plugins.runtime.fetcher import Fetcher

pytestmark = pytest.mark.usefixtures("gapless_device", "lazy_device")
SIZE = 2**18  # the bytes of a group


class Model:
    def __init__(self, ahead):
        groups, link = Groups(), Link(SIZE)
        self.groups = {
            name: groups.add(HostSource([HostCopy(paddle.full([SIZE // 4], ord(name), "float32"), link)]))
            for name in "abcdef"
        }
        self.fetcher = Fetcher(groups)
        self.fetcher.ahead = ahead * SIZE

    def those(self, state):
        return "".join(name for name, group in self.groups.items() if group.state is state)

    def need(self, name, backward=False):
        """Returns the groups that are then on their way."""
        self.fetcher.for_pass([self.groups[name]], backward=backward)
        assert self.groups[name].tensors[0].min().item() == ord(name)
        return self.those(State.LOADING)

    def run(self, names, backward=False):
        loading = []
        for name in names:
            loading.append(self.need(name, backward))
            assert self.those(State.RESIDENT) == name
        self.fetcher.end_pass()
        self.fetcher.evict_unused()
        assert self.those(State.EVICTED) == "abcdef"
        return loading


@pytest.mark.parametrize("ahead", range(4))
def test_from_the_second_step_the_next_groups_are_on_their_way(ahead):
    model, order = Model(ahead), random.Random(ahead).sample("abcdef", 6)
    passes = [(order, False), (order[::-1], True)]
    for names, backward in passes:
        assert model.run(names, backward) == [""] * 6
    for names, backward in passes:
        emu.reset_counters()
        assert model.run(names, backward) == ["".join(sorted(names[index + 1 :][:ahead])) for index in range(6)]
        assert emu.counters()["h2d_bytes"] == 6 * SIZE


def test_a_wrong_guess_is_cancelled():
    model = Model(ahead=2)
    model.run("abcd")
    assert model.run("aef") == ["bc", "", ""]
    assert model.run("a") == ["ef"]


def test_a_held_group_stays_and_is_not_fetched_again():
    model = Model(ahead=0)
    model.need("a")
    model.groups["a"].holders.add("a call")
    model.need("b")
    assert model.those(State.RESIDENT) == "ab"
    emu.reset_counters()
    model.need("a")
    assert (model.those(State.RESIDENT), emu.counters()["h2d_bytes"]) == ("a", 0)


def test_a_fetch_for_the_user_does_not_change_the_order():
    model = Model(ahead=2)
    model.need("a")
    model.fetcher.for_user(model.groups["f"], "f")
    assert model.those(State.RESIDENT) == "af"
    model.run("bc")
    assert model.run("abc") == ["bc", "c", ""]


def test_only_the_nearest_groups_that_have_room_are_prefetched():
    model = Model(ahead=3)
    model.run("abcdef")
    _fillers = leftovers.fill_gaps()  # an earlier test's remains may have gone only now
    with emu.capped(emu.release_cache() + 2.5 * SIZE):
        emu.reset_counters()
        assert model.need("a") == "b"
        assert emu.counters()["failed_allocations"] == 0
    model.run("bcdef")


def test_no_room_for_a_needed_group_is_explained():
    model = Model(ahead=0)
    with emu.capped(emu.release_cache() + SIZE // 2), pytest.raises(MemoryError, match=r"no room for .* 256.00 KiB"):
        model.need("a")
    model.run("a")


def test_the_layer_after_the_experts_is_on_its_way_whichever_of_them_run():
    model = Model(ahead=1)
    model.fetcher.has_experts = True
    for name in "bcde":
        model.groups[name].is_routed = True
    model.run("abcf")
    model.run("adef")
    assert model.run("acdf") == ["f", "f", "f", ""]
