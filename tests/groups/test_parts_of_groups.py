"""Code that touches, freezes, views or skips only a part of a group."""

import gc
from functools import partial

import paddle
import pytest
from paddle import nn
from paddle.autograd import saved_tensors_hooks
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer import Trainer as StockTrainer

import trainer_plugins
from tests import emulated_device as emu
from tests.support import Calls, assert_close, llama, weights
from tests.support.streaming import STREAMED, Block, Network, hosted, trained
from trainer_plugins.hooks import absence
from trainer_plugins.streaming import placing

pytestmark = pytest.mark.usefixtures("lazy_device")
GROUPED = {"offload_parameters": True, "optimizer_bucket_mb": 0.05}
MATRIX_BYTES = 64 * 64 * 4


def assert_as_stock(folder, model, base=lambda kind: kind, **common):
    expected = trained(folder, model, trainer_class=base(StockTrainer), **common)
    for flags in (GROUPED, GROUPED | STREAMED):
        assert_close(trained(folder, model, trainer_class=base(trainer_plugins.Trainer), **flags | common), expected)


class Indexing(nn.Layer):
    def __init__(self):
        super().__init__()
        self.gate, self.stack = self.create_parameter([64, 64]), self.create_parameter([3, 64, 64])

    def forward(self, hidden):
        return hidden + (hidden @ self.gate).sigmoid() * ((hidden @ self.stack[0]).tanh() + hidden @ self.stack[2])


def with_penalty(pick):
    def base(kind):
        class Penalizing(kind):
            def compute_loss(self, model, inputs):
                return super().compute_loss(model, inputs) + 1e-3 * sum(w.square().sum() for w in pick(self.model))

        return Penalizing

    return base


@pytest.mark.parametrize(
    ("model", "pick", "common"),
    [
        (Network, lambda model: [model.blocks[1].first.weight], {}),
        (partial(Network, Indexing, 3), lambda model: [block.gate for block in model.blocks], {}),
        (llama, lambda model: [layer.self_attn.v_proj.weight for layer in model.llama.layers], {}),
        (llama, lambda model: [layer.self_attn.v_proj.weight for layer in model.llama.layers], {"recompute": True}),
    ],
    ids=["sublayers", "views", "stock layers", "recompute"],
)
def test_a_weight_is_split_off_between_the_passes(tmp_path, model, pick, common):
    assert_as_stock(tmp_path, model, with_penalty(pick), **common)


def test_hooks_that_return_a_copy_of_a_weight(tmp_path):
    class Copying(Block):
        def forward(self, hidden):
            with saved_tensors_hooks(lambda tensor: tensor.numpy(), paddle.to_tensor):
                return super().forward(hidden)

    model = partial(Network, Copying)
    expected = trained(tmp_path, model, trainer_class=StockTrainer)
    for flags in (GROUPED, {"flatten_param_grads": True, "optimizer_bucket_mb": 1}):
        assert_close(trained(tmp_path, model, **flags), expected)


def test_a_view_that_dies_during_the_step(tmp_path):
    class Dropping(paddle.optimizer.lr.ExponentialDecay):
        def __call__(self):
            views.clear()
            return super().__call__()

    def look(model, optimizer, **_):
        state[:] = [optimizer.state_dict()]  # so that the update has ended when the step does
        with paddle.no_grad():
            views.append(model.blocks[0].first.weight[:4])

    def optimizer(model, _):
        return paddle.optimizer.AdamW(Dropping(1e-3, 0.9), parameters=model.parameters(), epsilon=1e-3)

    views, state = [], []
    assert_as_stock(tmp_path, Network, optimizer=optimizer, callbacks=[Calls(on_optimizer_begin=look)])


def test_a_part_of_a_block_is_frozen_later(tmp_path):
    def freeze(model, **_):
        for name, param in model.named_parameters():
            param.stop_gradient = "self_attn" in name

    assert_as_stock(tmp_path, llama, callbacks=[Calls(on_step_end=freeze)])


def test_one_of_two_backward_passes_skips_a_weight():
    class Optional(nn.Layer):
        def __init__(self):
            super().__init__()
            self.first, self.second = (self.create_parameter([64, 64]) for _ in range(2))

        def forward(self, hidden, is_deep):
            hidden = (hidden @ self.first).tanh()
            return hidden @ self.second if is_deep else hidden

    def run(offloads):
        model = Network(Optional)
        optimizer = paddle.optimizer.AdamW(parameters=model.parameters(), epsilon=1e-3)
        if offloads:
            trainer_plugins.offload(model, optimizer, parameters=True, bucket_mb=0.05)
        hiddens = [model.embedding(paddle.arange(8))] * 2
        for block in model.blocks:
            hiddens = [block(hidden, is_deep) for is_deep, hidden in enumerate(hiddens)]
        for hidden in hiddens:
            hidden.square().mean().backward(retain_graph=True)
        optimizer.step()
        return weights(model)

    assert_close(run(True), run(False))


class FrozenDecoder(Network):
    def __init__(self, layers):
        super().__init__(partial(nn.TransformerDecoderLayer, 64, 2, 64, dropout=0.0), layers)
        self.adapter = nn.Linear(64, 64)
        for param in self.blocks.parameters():
            param.stop_gradient = True

    def forward(self, input_ids, labels):
        hidden = self.embedding(input_ids)
        memory = self.adapter(hidden)
        for block in self.blocks:
            hidden = block(hidden, memory)
        return (nn.functional.cross_entropy(self.head(hidden), labels),)


def peak_of(action):
    gc.collect()
    emu.reset_peak()
    before = emu.live_bytes()
    action()
    return emu.peak_bytes() - before


def test_frozen_blocks_leave_before_the_encoders_states_have_their_gradient(tmp_path):
    models = [partial(FrozenDecoder, layers) for layers in (6, 14)]
    few, many = (peak_of(partial(trained, tmp_path, hosted(model), **GROUPED | STREAMED)) for model in models)
    assert many - few < 8 * MATRIX_BYTES  # each further block has ten
    assert_as_stock(tmp_path, models[0])


@pytest.mark.parametrize("keep", [lambda weight: weight.detach(), lambda weight: weight[:2]], ids=["twin", "view"])
def test_what_is_kept_between_two_runs_holds_only_its_own_weight(tmp_path, keep):
    def twice(**flags):
        model = Network(layers=8)
        trained(tmp_path, lambda: model, **flags)
        for block in model.blocks:
            block.kept = [keep(block.first.weight)]
        trained(tmp_path, lambda: model, **flags)
        return model, weights(model) | {"kept": model.blocks[3].kept[0].numpy()}

    model, found = twice(**GROUPED)
    assert_close(found, twice(trainer_class=StockTrainer)[1])
    absent = [absence.is_absent(block.second.parameters()[0]) for block in model.blocks]
    assert absent[:-1] == [True] * 7


def test_adapters_that_are_added_on_the_host_leave_the_blocks_whole():
    with trainer_plugins.on_host():
        model = LoRAModel(llama(), LoRAConfig(target_modules=[".*_proj"], r=2, dtype="float32"))
    model.mark_only_lora_as_trainable()
    trainer_plugins.offload(model, paddle.optimizer.SGD(parameters=model.parameters()), parameters=True)
    frozen = [param for param in model.model.llama.layers[0].parameters() if param.ndim > 1 and param.stop_gradient]
    assert len(frozen) == 7
    assert len(placing.residency_of(model).groups.of(frozen)) == 1


def test_groups_are_whole_again_after_every_weight_was_read(tmp_path):
    def copies(read):
        def note(model, state, **_):
            counts.append(emu.counters()["h2d_copies"])
            read(model)
            emu.reset_counters()

        counts = []
        trained(tmp_path, partial(llama, num_hidden_layers=6), callbacks=[Calls(on_step_end=note)], **GROUPED)
        return counts[-1]

    assert copies(weights) <= copies(lambda model: None) + 4  # the loader's thread uploads batches at any time
