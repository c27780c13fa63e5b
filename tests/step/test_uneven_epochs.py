"""An epoch that ends within a step leaves its gradients to the next, across that epoch's evaluation and save."""

import pytest

from tests.support import Tokens, assert_close, llama, make_trainer, outcome

MIXES = [
    {"flatten_param_grads": True},
    {"offload_gradients": True, "offload_ratio": 0.5},
    {"offload_parameters": True, "offload_activations": True},
]


def uneven_epochs(folder, model=llama, **flags):
    by_epoch = {"evaluation_strategy": "epoch", "save_strategy": "epoch", "gradient_accumulation_steps": 2}
    trainer = make_trainer(folder, model, adam_epsilon=1e-4, **by_epoch, **flags)
    trainer.train_dataset = Tokens(5 * trainer.args.per_device_train_batch_size * trainer.args.dataset_world_size)
    trainer.train()
    return outcome(trainer)


@pytest.mark.parametrize("flags", MIXES, ids=" ".join)
def test_on_one_rank(npu, tmp_path, flags):
    assert_close(uneven_epochs(tmp_path / "ours", **flags), uneven_epochs(tmp_path / "stock"))
