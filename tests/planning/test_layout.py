"""Random layouts, checked by painting each element with its parameter and its offset in it."""

import numpy as np
import pytest

from trainer_plugins.planning.layout import ALIGNMENT, ROW, Layout, Span

seeds = pytest.mark.parametrize("seed", range(12))


def random_layouts(seed):
    """The sizes, the owners, and the layout of each rank."""
    random = np.random.default_rng(seed)
    sizes = random.choice([1, 7, 64, 65, 200, 1000], 20).tolist()
    owners = np.sort(random.integers(0, 4, len(sizes))).tolist()
    capacity, ranks = int(random.integers(50, 700)), 1 + seed % 3
    settings = {"split": seed % 4 != 0, "ranks": ranks, "owners": owners}
    return sizes, owners, [Layout(sizes, capacity, rank=rank, **settings) for rank in range(ranks)]


def painted(layout):
    """For each block, the parameter and the offset of each element. Padding has -1 for both."""
    blocks = [np.full((block.size, 2), -1) for block in layout.blocks]
    for param, place in enumerate(layout.places):
        elements = blocks[place.block][place.start : place.start + place.length]
        assert (elements == -1).all()
        elements[:, 0], elements[:, 1] = param, np.arange(place.length)
    return blocks


def stored(layout):
    """What the rank holds of each block: its shares, end to end."""
    return [
        np.concatenate([block[bucket.share.start :][: bucket.share.length] for bucket in buckets])
        for block, buckets in zip(painted(layout), layout.buckets_of, strict=True)
    ]


def named_by(span):
    return [[span.param, span.offset + index] for index in range(span.length)]


def test_small_parameters_share_a_block_and_a_large_one_is_cut():
    layout = Layout([10, 20, 300, 5], 128)
    assert [(block.params, block.size) for block in layout.blocks] == [([0, 1], 84), ([2], 300), ([3], 5)]
    assert [bucket.whole.length for bucket in layout.buckets] == [84, 128, 128, 44, 5]
    assert [bucket.whole.length for bucket in Layout([10, 20, 300, 5], 128, split=False).buckets] == [84, 300, 5]


@seeds
def test_parameters_lie_in_order_aligned_and_apart_from_other_owners(seed):
    sizes, owners, (layout, *_) = random_layouts(seed)
    params = np.concatenate(painted(layout))[:, 0]
    assert params[params >= 0].tolist() == np.repeat(range(len(sizes)), sizes).tolist()
    assert all(place.start % ALIGNMENT == 0 for place in layout.places)
    for block in layout.blocks:
        assert len({owners[param] for param in block.params}) == 1
        assert len(block.params) == 1 or block.size <= layout.capacity


@seeds
def test_each_element_is_in_one_segment_of_one_rank(seed):
    sizes, _, layouts = random_layouts(seed)
    found = []
    for layout in layouts:
        blocks, shares = painted(layout), stored(layout)
        assert layout.lengths(whole=False) == list(map(len, shares))
        for param, segments in enumerate(layout.segments):
            for span in segments:
                assert span.param == param
                assert blocks[span.block][span.start :][: span.length].tolist() == named_by(span)
                assert shares[span.block][span.local :][: span.length].tolist() == named_by(span)
                found += named_by(span)
    assert sorted(found) == [[param, offset] for param, size in enumerate(sizes) for offset in range(size)]


@seeds
def test_what_is_counted_before_the_buckets_are_cut_is_true_of_them(seed):
    for layout in random_layouts(seed)[2]:
        assert layout.bucket_count == len(layout.buckets)
        assert layout.largest_share == max(bucket.share.length for bucket in layout.buckets)
        assert layout.size == layout.ranks * sum(bucket.share.length for bucket in layout.buckets)


@seeds
def test_the_owners_of_a_range_hold_it(seed):
    sizes, _, layouts = random_layouts(seed)
    shares, random = list(map(stored, layouts)), np.random.default_rng(seed)
    for param, size in enumerate(sizes):
        first, last = sorted(random.choice(size + 1, 2, replace=False).tolist())
        spans = layouts[-1].owners(param, first, last)
        found = np.concatenate([shares[rank][span.block][span.local :][: span.length] for rank, span in spans])
        assert found.tolist() == [[param, offset] for offset in range(first, last)]


@seeds
def test_every_rank_touches_the_buckets_of_the_chosen_parameters(seed):
    sizes, _, layouts = random_layouts(seed)
    chosen = np.random.default_rng(seed).permutation(len(sizes)) < 4
    blocks = {layouts[0].places[param].block for param in np.flatnonzero(chosen)}
    expected = [bucket.whole for bucket in layouts[0].buckets if bucket.whole.block in blocks]
    for layout in layouts:
        assert [bucket.whole for bucket in layout.touched(chosen)] == expected


def test_runs_join_neighbours_of_one_kind_and_leave_out_the_idle():
    (bucket,) = Layout([10] * 5, 1000).buckets
    kinds = np.array([0, 0, -1, 0, 1])
    assert [span.param for span in bucket.runs(kinds, joined=False)] == [0, 1, 3, 4]
    assert [(span.start, span.length) for span in bucket.runs(kinds, joined=True)] == [(0, 74), (192, 10), (256, 10)]


def test_rows_are_found_by_position():
    rows = Layout([5, 2 * ROW + 3], 4 * ROW, owners=[0, 1]).rows
    assert rows.length.tolist() == [5, ROW, ROW, 3]
    assert rows.offset[rows.within(Span(1, 1, 2 * ROW, 1))].tolist() == [ROW, 2 * ROW]
    assert rows.around(Span(1, ROW - 1, 2, ROW - 1)).offset.tolist() == [0, ROW]
