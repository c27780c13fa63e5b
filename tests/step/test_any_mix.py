"""A seeded property: whatever the model and whichever callbacks, in any order, the result is the stock optimizer's."""

from itertools import permutations

import paddle
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from paddle import nn

from tests import emulated_device as emu
from tests.support import assert_close, loops
from trainer_plugins import NpuFlattenCallback, OffloadCallback

CLIPS = [None, nn.ClipGradByGlobalNorm(0.7), nn.ClipGradByNorm(1.5), nn.ClipGradByValue(0.8)]
OPTIMIZERS = ["AdamW", "Adam", "Momentum", "Lamb"]


@st.composite
def cases(draw):
    shapes = draw(st.lists(st.lists(st.integers(1, 12), max_size=3).map(tuple), min_size=2, max_size=8))
    indices = st.integers(0, len(shapes) - 1)
    kind = draw(st.sampled_from(OPTIMIZERS))
    # Of Paddle's CPU operators, only those of Adam keep master weights on the emulated device.
    half = draw(st.sampled_from(["float32", "bfloat16", "float16"] if "Adam" in kind else ["float32"]))
    return {
        "kind": kind,
        "form": {"shapes": shapes, "dtypes": [draw(st.sampled_from(["float32", half])) for _ in shapes]},
        "used": draw(st.lists(st.sets(indices), min_size=2, max_size=5)),
        "release": draw(st.booleans()),
        "cut": draw(indices),
        "clips": [draw(st.sampled_from(CLIPS)) for _ in range(2)],
        "special": {name: draw(st.sets(indices, max_size=2)) for name in ("frozen", "unclipped", "fast", "undecayed")},
        "bucket_mb": draw(st.sampled_from([64, 500, 3000, 2**20])) / 2**20,
        "device": "npu" if half != "float32" else draw(st.sampled_from(["npu", "cpu"])),
        "lazy": draw(st.integers(0, 2)),
    }


def optimizer_of(case, params):
    special, cut = case["special"], case["cut"]
    listed = [{"params": params[:cut], "grad_clip": case["clips"][1], "learning_rate": 0.3}, {"params": params[cut:]}]
    options = {"parameters": listed if cut else params, "grad_clip": case["clips"][0], "multi_precision": True}
    if case["kind"] == "AdamW":
        options |= {
            "weight_decay": 0.4,
            "apply_decay_param_fun": lambda name: int(name[1:]) not in special["undecayed"],
        }
    optimizer = getattr(paddle.optimizer, case["kind"])(0.05, **options)
    for index, param in enumerate(params):
        param.stop_gradient, param.need_clip = index in special["frozen"], index not in special["unclipped"]
        param.optimize_attr["learning_rate"] *= 2.0 if index in special["fast"] else 1.0
    return optimizer


def mixes(kind):
    yield [NpuFlattenCallback()]
    for update in ("auto", "device") if "Adam" in kind else ("auto",):
        yield [OffloadCallback(update)]
        yield [OffloadCallback(update, gradients=True, ratio=0.5)]
        yield from permutations([OffloadCallback(update), NpuFlattenCallback()])


@settings(max_examples=80, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(cases())
def test_every_mix_of_callbacks(case):
    paddle.set_device(case["device"])
    loop = {"used": case["used"], "release": case["release"], "bucket_mb": case["bucket_mb"], **case["form"]}
    expected = loops.run(lambda params: optimizer_of(case, params), **loop)
    # A half-precision norm keeps 8 bits, and is rounded once a tensor in stock but once a bucket when flat.
    tolerance = 1e-5 if set(case["form"]["dtypes"]) == {"float32"} else 3e-2
    for callbacks in mixes(case["kind"]):
        with emu.lazy(case["lazy"]):
            found = loops.run(lambda params: optimizer_of(case, params), callbacks, **loop)
        assert_close(found, expected, tolerance)
