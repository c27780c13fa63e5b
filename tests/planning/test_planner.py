"""From shapes and a placement to lanes, with no tensor."""

import random
from dataclasses import replace

import pytest

from trainer_plugins.planning.placement import Offload, Placement, Sharding
from trainer_plugins.planning.planner import Tier, plan
from trainer_plugins.planning.specs import SPARSE, ParamSpec, SlotSpec, UpdateSpec

MOMENTS = (SlotSpec("moment1", "float32", 1), SlotSpec("moment2", "float32", 1))
FROZEN = {"gradient": None, "slots": ()}
STREAMING = Offload(parameters=True, gradients=True)
seeds = pytest.mark.parametrize("seed", range(10))


def param(name, shape=(64, 64), **fields):
    return ParamSpec(name, shape, **{"dtype": "float32", "gradient": "float32", "slots": MOMENTS, "layer": 0, **fields})


def random_model(chance):
    def one(number):
        shape, layer = chance.choice([(8,), (300,), (8, 8), (64, 64), (100, 130)]), chance.randrange(12)
        kind = chance.choice([{}, {}, FROZEN, {"dtype": "bfloat16", "gradient": "bfloat16"}, {"gradient": SPARSE}])
        return param(str(number), shape, layer=layer, scopes=(layer // 3 * 3, layer), treatment=(number % 2,), **kind)

    return [one(number) for number in range(40)]


def by_name(specs, **placement):
    """The lane of each parameter that is in one."""
    made = plan(specs, Placement(**placement))
    return {spec.name: lane for lane in made.lanes + made.frozen for spec in lane.specs}


def names(lanes, trait):
    return {name for name, lane in lanes.items() if getattr(lane.traits, trait)}


def sharded(level):
    return Sharding(level=level, rank=1, ranks=2)


@seeds
@pytest.mark.parametrize(
    "offload", [None, Offload(ratio=0.5), replace(STREAMING, ratio=0.7)], ids=["no", "half", "all"]
)
def test_each_trained_parameter_is_in_one_lane_of_its_like(seed, offload):
    specs = random_model(random.Random(seed))
    made = plan(specs, Placement(offload=offload, sharding=sharded(seed % 4), default_bucket_mb=0.02))
    trained = [number for number, spec in enumerate(specs) if spec.gradient]
    assert sorted(number for lane in made.lanes for number in lane.numbers) == trained
    for lane in made.lanes + made.frozen:
        assert lane.specs == [specs[number] for number in lane.numbers]
        assert {(spec.dtype, spec.gradient) for spec in lane.specs} == {(lane.traits.dtype, lane.traits.gradient)}
        assert [place.length for place in lane.layout.places] == [spec.size for spec in lane.specs]
        assert max(4 * bucket.whole.length for bucket in lane.layout.buckets) <= made.placement.bucket_bytes
    offloaded = [lane.traits.offloaded for lane in made.lanes]
    assert offloaded == sorted(offloaded)


@seeds
def test_the_ratio_is_kept_to_within_one_parameter(seed):
    chance = random.Random(seed)
    specs, ratio = random_model(chance), chance.random()
    moved = names(by_name(specs, offload=Offload(ratio=ratio)), "offloaded")
    staying = [spec.state_bytes for spec in specs if spec.gradient and spec.name not in moved]
    spare = sum(staying) - (1 - ratio) * sum(spec.state_bytes for spec in specs)
    assert 0 <= spare < min(staying)


@seeds
@pytest.mark.parametrize("placement", [{"offload": STREAMING}, {"sharding": sharded(3)}], ids=["streamed", "level 3"])
def test_fetched_weights_lie_in_the_order_of_the_pass_and_by_block(seed, placement):
    lanes = by_name(random_model(random.Random(seed)), **placement).values()
    fetched = {lane for lane in lanes if lane.traits.streamed or lane.traits.level == 3}
    assert fetched
    for lane in fetched:
        layers = [spec.layer for spec in lane.specs]
        assert layers == sorted(layers)
        assert all(len({lane.specs[param].block for param in block.params}) == 1 for block in lane.layout.blocks)


def test_parameters_that_are_treated_alike_are_neighbours():
    specs = [param(str(number), treatment=(number % 2,)) for number in range(4)]
    assert by_name(specs, flatten=True)["0"].numbers == [0, 2, 1, 3]


def test_only_matrices_that_a_layer_fetches_are_streamed():
    specs = [param("matrix"), param("frozen", **FROZEN), param("vector", (64,)), param("of the loss", layer=None)]
    specs += [param("sparse", gradient=SPARSE), param("viewed", viewed=True), param("excluded", may_offload=False)]
    assert names(by_name(specs, offload=STREAMING), "streamed") == {"matrix", "frozen"}
    assert not names(by_name(specs, offload=STREAMING, has_device=False), "streamed")


def test_small_adapters_stay_on_the_device():
    specs = [param("base", **FROZEN), param("adapter", (64, 2))]
    assert names(by_name(specs, offload=STREAMING), "streamed") == {"base"}


def test_frozen_weights_and_the_last_layers_are_the_first_to_leave():
    specs = [param("last", layer=3), param("frozen", **FROZEN), param("first", layer=1), param("second", layer=2)]
    for ratio, expected in {0.05: {"frozen"}, 0.3: {"frozen", "last"}, 0.6: {"frozen", "last", "second"}}.items():
        assert names(by_name(specs, offload=replace(STREAMING, ratio=ratio)), "streamed") == expected


def test_levels():
    specs = [param("matrix"), param("of the loss", layer=None), param("viewed", viewed=True)]
    specs += [param("excluded", may_shard=False), param("frozen", **FROZEN), param("statistics", (64,), **FROZEN)]
    levels = {name: lane.traits.level for name, lane in by_name(specs, sharding=sharded(3)).items()}
    assert levels == {"matrix": 3, "of the loss": 2, "viewed": 0, "excluded": 0, "frozen": 3}


def test_a_viewed_parameter_has_a_block_to_itself():
    specs = [param(str(number), viewed=number == 2) for number in range(4)]
    assert [block.params for block in by_name(specs, flatten=True)["0"].layout.blocks] == [[0, 1], [2], [3]]


def test_an_update_that_needs_whole_tensors_gets_them():
    specs = [param("split"), param("whole", update=UpdateSpec(why_whole="a norm", why_no_kernel="Lamb"))]
    lanes = by_name(specs, offload=Offload(bucket_mb=2**-8))
    assert {name: (lane.layout.bucket_count, lane.host_update) for name, lane in lanes.items()} == {
        "split": (4, True),
        "whole": (1, False),
    }


@pytest.mark.parametrize(("accumulates", "expected"), [(True, "float32"), (False, "bfloat16")])
def test_half_gradients_add_up_in_fp32(accumulates, expected):
    specs = [param("half", dtype="bfloat16", gradient="bfloat16")]
    assert by_name(specs, offload=Offload(gradients=True), accumulates=accumulates)["half"].traits.host_sum == expected


@pytest.mark.parametrize(("bits", "each"), [(32, 8), (16, 4), (8, 2)])
def test_only_large_matrices_get_compact_state(bits, each):
    lanes = by_name([param("matrix"), param("vector", (4096,))], offload=Offload(state_bits=bits, directory="state"))
    assert (lanes["matrix"].traits.state_bits, lanes["vector"].traits.state_bits) == (bits, 32)
    assert sum(lane.state_bytes for lane in set(lanes.values())) == 4096 * (each + 8)
    assert {lane.traits.state_tier for lane in lanes.values()} == {Tier.DISK}


@pytest.mark.parametrize("offload", [Offload(update="host"), Offload(state_bits=8)], ids=["host", "compact"])
def test_a_missing_kernel_is_refused(offload):
    with pytest.raises(ValueError, match="has no kernel for Lamb"):
        by_name([param("matrix", update=UpdateSpec(why_no_kernel="Lamb"))], offload=offload)
