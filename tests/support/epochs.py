"""A run whose epochs end within a step."""

from tests.support import Tokens, llama, make_trainer, outcome


def uneven_epochs(folder, model=llama, **flags):
    by_epoch = {"evaluation_strategy": "epoch", "save_strategy": "epoch", "gradient_accumulation_steps": 2}
    trainer = make_trainer(folder, model, adam_epsilon=1e-4, **by_epoch, **flags)
    trainer.train_dataset = Tokens(5 * trainer.args.per_device_train_batch_size * trainer.args.dataset_world_size)
    trainer.train()
    return outcome(trainer)
