"""Inside `on_host()`, matrices stay in their safetensors files, and the model is the one that stock loads."""

import os
import shutil
from functools import partial

import numpy as np
import paddle
import pytest
from paddlenlp.transformers import LlamaForCausalLM, LlamaModel

from tests import emulated_device as emu
from tests.support import SMALL, Calls, assert_close, make_trainer, train, weights
from tests.support.bases import BASE, loaded, saved, saved_for_torch, with_adapters
from tests.support.ram import added_ram
from trainer_plugins import on_host
from trainer_plugins.foundation import host_limits
from trainer_plugins.memory.files import Extent
from trainer_plugins.streaming import placing

pytestmark = pytest.mark.usefixtures("npu")
HALF = {"bf16": True, "fp16_opt_level": "O2"}
FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}


def listing(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def in_files(model):
    return {copy.tensor.name for copy in placing.host_copies(model) if copy.filed}


def matrices(model):
    return {param.name for param in model.parameters() if param.ndim > 1}


def load_both_ways(folder, **options):
    """The model from `on_host()`, which has stock's weights and names, and leaves the random numbers as stock does."""
    found = []
    for hosted in (True, False):
        paddle.utils.unique_name.switch()
        before = listing(folder)
        model = loaded(folder, hosted=hosted, **options)
        assert not hosted or listing(folder) == before
        found.append((model, paddle.rand([3]).tolist(), [param.name for param in model.parameters()]))
    (ours, *rest), (stock, *expected) = found
    assert rest == expected
    assert_close(weights(ours), weights(stock), 0)
    return ours


@pytest.mark.parametrize(
    ("save", "options"),
    [
        (saved, {}),
        (partial(saved, shard="50KB"), {}),
        (partial(saved, shard="50KB"), {"dtype": "bfloat16"}),
        (partial(saved, dtype="bfloat16"), {"dtype": "float32"}),
        (partial(saved, dtype="bfloat16"), {"dtype": "float16", "low_cpu_mem_usage": True}),
        (partial(saved, shard="50KB"), {"low_cpu_mem_usage": True}),
        (partial(saved, shard="100KB"), FUSED),
        (partial(saved, **FUSED), dict.fromkeys(FUSED, False)),
        (partial(saved, tie_word_embeddings=True), {}),
        (saved, {"kind": LlamaModel}),
        (saved_for_torch, {"convert_from_torch": True}),
        (partial(saved_for_torch, dtype="bfloat16"), {"convert_from_torch": True, "dtype": "bfloat16", **FUSED}),
        (saved_for_torch, {"convert_from_torch": True, "dtype": "bfloat16"}),
    ],
)
def test_every_matrix_stays_in_its_file(tmp_path, save, options):
    model = load_both_ways(save(tmp_path), **options)
    assert in_files(model) == matrices(model)


class WithMore(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.more = paddle.nn.Linear(64, 64)


class WithAClassifier(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.classifier = paddle.nn.Linear(64, 3)


class WithACopy(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("first_row", self.llama.embed_tokens.weight[0].clone().detach())


class Inspecting(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        assert float(self.lm_head.weight.std()) > 0


@pytest.mark.parametrize(("kind", "kept"), [(WithMore, 1), (WithAClassifier, 1), (WithACopy, 0)])
def test_initial_values_that_the_files_do_not_replace_are_stocks(tmp_path, kind, kept):
    model = load_both_ways(saved(tmp_path), kind=kind)
    assert len(matrices(model) - in_files(model)) == kept


def test_a_constructor_that_needs_its_initial_values_gets_them(tmp_path):
    load_both_ways(saved(tmp_path), kind=Inspecting)


def test_a_weight_of_another_shape_is_refused_or_drawn_as_in_stock(tmp_path):
    folder = saved(tmp_path)
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        loaded(folder, vocab_size=96)
    load_both_ways(folder, vocab_size=96, ignore_mismatched_sizes=True)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("flags", [{}, {"offload_parameters": True}, {"offload_dir": True}, {"offload_auto": True}])
@pytest.mark.parametrize("from_torch", [False, True])
def test_training_is_stocks(tmp_path, from_torch, flags, lora):
    folder = (saved_for_torch if from_torch else saved)(tmp_path / "base")
    if "offload_dir" in flags:
        flags = {"offload_parameters": True, "offload_dir": str(tmp_path / "scratch"), "recompute": True}

    def model(hosted):
        base = loaded(folder, hosted=hosted, convert_from_torch=from_torch)
        return with_adapters(base) if lora else base

    before, job = listing(folder), {"max_steps": 2, "gradient_accumulation_steps": 3, "adam_epsilon": 1e-3}
    with emu.lazy(1):
        ours = train(tmp_path, model=partial(model, True), **job, **flags)
    assert listing(folder) == before
    assert bool(in_files(ours.model)) == (lora and "offload_dir" in flags)
    assert_close(weights(ours.model), weights(train(tmp_path, model=partial(model, False), **job).model))


def test_the_trainers_change_of_type_takes_no_ram(tmp_path):
    folder, flags = saved(tmp_path / "base"), {"offload_parameters": True, "offload_dir": str(tmp_path / "scratch")}
    ours = make_trainer(tmp_path, lambda: with_adapters(loaded(folder)), **HALF, **flags)
    assert len(in_files(ours.model)) == 2 + 7 * BASE["num_hidden_layers"]
    ours.train()
    stock = train(tmp_path, model=lambda: with_adapters(loaded(folder, hosted=False)), **HALF)
    assert_close(weights(ours.model), weights(stock.model), 2e-2)


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, read = [], Extent.read_into

    def counted(extent, target, start=0):
        sizes.append(len(target))
        read(extent, target, start)

    monkeypatch.setattr(Extent, "read_into", counted)
    return sizes


def test_loading_and_wrapping_read_next_to_nothing_and_each_pass_reads_once(tmp_path, bytes_read):
    folder = saved(tmp_path / "base", SMALL, shard="4MB")
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))

    def model():
        with on_host():
            return with_adapters(LlamaForCausalLM.from_pretrained(str(folder)))

    trainer = make_trainer(tmp_path, model, offload_parameters=True, offload_dir=str(tmp_path), optimizer_bucket_mb=1)
    assert sum(bytes_read) < 0.05 * size  # the one that was drawn last is still on the device
    trainer.train()
    assert sum(bytes_read) <= 2 * 4 * size


def test_a_model_that_only_runs_stops_reading_its_files(tmp_path, bytes_read):
    folder = saved(tmp_path / "base")
    model, stock, ids = loaded(folder), loaded(folder, hosted=False), paddle.to_tensor([[1, 2, 3]])
    for _ in range(3):
        bytes_read.clear()
        np.testing.assert_array_equal(model(ids)[0].numpy(), stock(ids)[0].numpy())
    assert not bytes_read


def test_ram_stays_far_below_the_size_of_the_base(tmp_path):
    """A run on a small base first loads the modules and kernels."""

    def run(folder):
        flags = {"offload_parameters": True, "offload_dir": str(tmp_path), "optimizer_bucket_mb": 1, "max_steps": 2}
        train(tmp_path, model=lambda: with_adapters(loaded(folder)), **flags)

    folder = saved(tmp_path / "base", SMALL | {"num_hidden_layers": 64}, shard="40MB")
    run(saved(tmp_path / "small"))
    share = added_ram(partial(run, folder)) / sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    print(share)
    assert share <= 0.3


def test_the_cache_keeps_a_fixed_share_that_is_spread_over_the_layers(tmp_path, monkeypatch):
    folder = saved(tmp_path / "base", BASE | {"num_hidden_layers": 12})
    size, left = (folder / "model.safetensors").stat().st_size, []
    monkeypatch.setattr(host_limits, "memory", lambda: host_limits.Memory(size, size // 2))
    monkeypatch.setattr(Extent, "leave_the_cache", lambda extent: left.append(extent.size))
    flags = {"offload_parameters": True, "offload_dir": str(tmp_path), "optimizer_bucket_mb": 0.1}
    trainer = train(tmp_path, model=lambda: with_adapters(loaded(folder)), **flags)
    copies = {copy.tensor.name: copy for copy in placing.host_copies(trainer.model)}
    names = [dict.get(layer.mlp.up_proj._parameters, "weight").name for layer in trainer.model.model.llama.layers]
    kept = "".join("x" if copies[name].is_cached else "-" for name in names)
    assert 4 <= kept.count("x") <= 5 and "xx" not in kept and "---" not in kept
    assert 0.5 < sum(left) / (8 * size) < 0.7


def truncate(path):
    os.truncate(path, path.stat().st_size - 100)


def alter(path):
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\0\0\0\0")


@pytest.mark.parametrize("from_torch", [False, True])
def test_a_truncated_file_is_named_as_it_loads(tmp_path, from_torch):
    truncate((saved_for_torch if from_torch else saved)(tmp_path) / "model.safetensors")
    with pytest.raises(OSError, match=r"model\.safetensors is truncated or damaged.*Download or copy it again"):
        loaded(tmp_path, convert_from_torch=from_torch)


@pytest.mark.parametrize("flags", [{"offload_dir": "scratch"}, {"offload_frozen_bits": 4}])
@pytest.mark.parametrize(
    ("damage", "event", "step"),
    [
        (truncate, "changed", 0),
        (alter, "changed", 0),
        (truncate, "changed", 2),
        (alter, "changed", 2),
        (os.remove, "vanished", 2),
    ],
)
def test_a_file_that_changes_stops_the_run(tmp_path, monkeypatch, damage, event, flags, step):
    monkeypatch.chdir(tmp_path)
    path = saved(tmp_path / "base") / "model.safetensors"
    at_the_step = Calls(on_step_end=lambda state, **_: state.global_step == step and damage(path))
    trainer = make_trainer(
        tmp_path, lambda: with_adapters(loaded(path.parent)), [at_the_step], offload_parameters=True, **flags
    )
    if step == 0:
        damage(path)
    with pytest.raises(OSError, match=rf"base/model\.safetensors has {event}.*Restore the file"):
        trainer.train()
    assert trainer.state.global_step == step


@pytest.mark.parametrize("flags", [{}, {"offload_dir": "scratch"}])
def test_a_model_may_be_loaded_from_a_folder_that_is_removed_before_it_trains(tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    folder = saved(tmp_path / "base")
    stock = train(tmp_path, model=lambda: with_adapters(loaded(folder, hosted=False)), adam_epsilon=1e-3)
    ours = make_trainer(
        tmp_path, lambda: with_adapters(loaded(folder)), offload_parameters=True, adam_epsilon=1e-3, **flags
    )
    shutil.rmtree(folder)
    ours.train()
    assert_close(weights(ours.model), weights(stock.model))


def half_frozen(folder, **options):
    model = loaded(folder, **options)
    for param in model.llama.layers[:2].parameters():
        param.stop_gradient = True
    return model


@pytest.mark.parametrize("flags", [{"offload_dir": "scratch"}, {"offload_frozen_bits": 8}])
def test_saving_over_its_own_files_loses_nothing(tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    for save in (
        lambda one, to: one.save_model(to),
        lambda one, to: one.model.save_pretrained(to, safe_serialization=1),
    ):
        shutil.rmtree("base", ignore_errors=True)
        folder = saved(tmp_path / "base")
        trainer = train(tmp_path, model=partial(half_frozen, folder), offload_parameters=True, **flags)
        expected = weights(trainer.model)
        save(trainer, str(folder))
        assert_close(weights(trainer.model), expected, 0)
    assert_close(weights(loaded(folder, hosted=False)), expected, 0)


def test_the_checkpoint_that_it_was_loaded_from_may_be_deleted_as_too_old(tmp_path):
    folder = saved(tmp_path / "checkpoint-0")
    job = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1, "adam_epsilon": 1e-3}
    stock = train(tmp_path / "stock", model=partial(half_frozen, folder, hosted=False), **job)
    flags = {"offload_parameters": True, "offload_dir": str(tmp_path / "scratch")}
    ours = train(tmp_path, model=partial(half_frozen, folder), **job, **flags)
    assert not folder.exists()
    assert_close(weights(ours.model), weights(stock.model))


def test_a_disk_without_room_is_refused_only_for_what_has_to_be_copied(tmp_path, monkeypatch):
    plain, turned = saved(tmp_path / "plain"), saved_for_torch(tmp_path / "torch")
    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    flags = {"offload_parameters": True, "offload_dir": str(tmp_path / "scratch"), "max_steps": 1}
    train(tmp_path, model=lambda: with_adapters(loaded(plain)), **flags)
    with pytest.raises(OSError, match=r"cannot take what is offloaded.*Choose a writable directory"):
        train(tmp_path, model=lambda: with_adapters(loaded(turned, convert_from_torch=True)), **flags)


class Pair(paddle.nn.Layer):
    def __init__(self, folder):
        super().__init__()
        self.before = paddle.nn.Linear(64, 64)
        self.first, self.second = LlamaModel.from_pretrained(folder), WithMore.from_pretrained(folder)
        self.after = paddle.nn.Linear(64, 64)

    def forward(self, ids):
        return self.after(self.before(self.first(ids)[0])) + self.second(ids)[0]


def test_two_models_load_inside_a_constructor_and_inside_two_blocks(tmp_path):
    folder, ids = str(saved(tmp_path)), paddle.to_tensor([[1, 2, 3]])
    paddle.seed(3)
    stock = Pair(folder)
    paddle.seed(3)
    with on_host(), on_host():
        ours = Pair(folder)
    assert len(matrices(ours) - in_files(ours)) == 3
    np.testing.assert_array_equal(ours(ids).numpy(), stock(ids).numpy())
    assert_close(weights(ours), weights(stock), 0)


def test_equal_buffers_share_their_ram_until_one_is_written(tmp_path):
    model = loaded(saved(tmp_path, SMALL))
    first, second = (layer.self_attn.rotary_emb for layer in model.llama.layers[:2])
    assert len({copy.home.data_ptr() for copy in placing.host_copies(model) if not copy.filed}) == 2  # cos and sin
    expected = second.cos_cached.numpy()
    first.cos_cached.scale_(2)
    model(paddle.to_tensor([[1]]))
    np.testing.assert_array_equal(first.cos_cached.numpy(), 2 * expected)
    np.testing.assert_array_equal(second.cos_cached.numpy(), expected)
