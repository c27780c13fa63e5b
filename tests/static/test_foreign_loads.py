"""Weights that come through another program of the same scope are those of the very next step."""

import gc

import paddle
import pytest
from paddle.static import pir_io

from tests.support.programs import Model, Run
from trainer_plugins.static import cast_parameters_in_optimizer, foreign_loads, offload_master_parameters


def load(program, source, path):
    source.save(path)
    paddle.static.load(program, str(path))


def set_program_state(program, source, path):
    source.save(path)
    paddle.static.set_program_state(program, paddle.static.load_program_state(str(path)))


def set_state_dict(program, source, path):
    program.set_state_dict(source.model.main.state_dict("param", source.scope), paddle.static.global_scope())


@pytest.fixture(autouse=True)
def static_mode(cpu):
    paddle.enable_static()
    yield
    paddle.disable_static()


# On a custom device the stock `set_program_state` moves the variables to the CPU, and the plain program loses updates.
@pytest.mark.parametrize(("loader", "device"), [(load, "npu"), (set_state_dict, "npu"), (set_program_state, "cpu")])
@pytest.mark.parametrize("rewrite", [cast_parameters_in_optimizer, offload_master_parameters])
def test_the_next_step_uses_them(tmp_path, rewrite, loader, device):
    paddle.set_device(device)

    def losses(model):
        run = Run(model)
        before = run.losses(range(1))
        with paddle.static.scope_guard(run.scope):
            loader(Model(None).main, Run(Model(None, seed=1)), tmp_path / "other")
        return before + run.losses(range(3))

    expected = losses(Model())
    assert losses(Model().rewritten(rewrite)) == expected


def test_the_loaders_are_stock_again_when_the_programs_are_gone():
    gc.collect()
    before = foreign_loads._watchers, pir_io.set_var
    model = Model().rewritten(cast_parameters_in_optimizer)
    assert foreign_loads._watchers > before[0]
    del model
    gc.collect()
    assert (foreign_loads._watchers, pir_io.set_var) == before
