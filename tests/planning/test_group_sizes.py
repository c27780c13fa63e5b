"""A repeated block is one group while it fits the limit, and is split by sublayer when it does not."""

import random

import pytest

from trainer_plugins.planning import groups

MIB = 2**20
BLOCK, ATTENTION, QUERY, KEY, MLP, UP, DOWN = range(7)
SIZES = [10, 10, 30, 30, 5]
SCOPES = [(BLOCK, ATTENTION, QUERY), (BLOCK, ATTENTION, KEY), (BLOCK, MLP, UP), (BLOCK, MLP, DOWN), ()]


@pytest.mark.parametrize(
    ("limit", "owners", "sizes"),
    [
        (80, [BLOCK, BLOCK, BLOCK, BLOCK, None], [80, 5]),
        (79, [ATTENTION, ATTENTION, MLP, MLP, None], [20, 60, 5]),
        (59, [ATTENTION, ATTENTION, UP, DOWN, None], [20, 30, 30, 5]),
        (19, [QUERY, KEY, None, None, None], SIZES),
        (0, [None] * 5, SIZES),
    ],
)
def test_a_smaller_limit_splits_further(limit, owners, sizes):
    assert groups.owners(SIZES, SCOPES, limit) == owners
    assert groups.group_sizes(SIZES, SCOPES, limit) == sizes


@pytest.mark.parametrize("seed", range(5))
def test_only_a_single_tensor_exceeds_the_limit(seed):
    chance = random.Random(seed)
    leaves = [chance.randrange(64, 128) for _ in range(60)]  # of a binary tree, in which n is the parent of 2n
    scopes = [(leaf >> 4, leaf >> 2, leaf) for leaf in leaves]
    sizes = [chance.randint(1, 100) for _ in leaves]
    for limit in (50, 200, 800):
        found = groups.group_sizes(sizes, scopes, limit)
        assert sum(found) == sum(sizes)
        assert [size for size in found if size > limit] == [size for size in sizes if size > limit]


def test_a_layer_of_an_8b_model_is_one_group_where_there_is_room():
    layer = 416 * MIB
    assert groups.size_limit(32 * MIB, None) >= layer
    assert groups.size_limit(32 * MIB, 24 * 1024 * MIB) >= layer
    assert groups.size_limit(32 * MIB, 4 * 1024 * MIB) < layer
