"""Train a small Llama on the bytes of the Python language reference, which comes with Python.

The script is written for one card. The launcher and two flags spread it over two ranks:

    python examples/train_on_two_ranks.py
    python -m paddle.distributed.launch --nproc_per_node 2 examples/train_on_two_ranks.py \\
        --auto_dp --auto_dp_sharding_level 3

Every trainer flag works, and overrides the defaults below. `--help` lists them.
"""

from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM
from toolkit import python_docs, runs
from toolkit.sequences import cut
from toolkit.splits import hold_out

from trainer_plugins import Trainer

MODEL = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 344, "num_hidden_layers": 2}
SEQUENCE_LENGTH = 64
HELD_OUT_SEQUENCES = 64
DEFAULT_FLAGS = [
    "--output_dir=output/train_on_two_ranks",
    "--max_steps=100",
    "--per_device_train_batch_size=4",
    "--learning_rate=3e-3",
    "--logging_steps=20",
    "--save_strategy=no",
    "--disable_tqdm=true",
]


def main() -> None:
    (args,) = runs.start(DEFAULT_FLAGS)
    model = LlamaForCausalLM(LlamaConfig(num_attention_heads=4, **MODEL))
    sequences = cut(python_docs.reference_text().encode(), SEQUENCE_LENGTH)
    train_set, held_out_set = hold_out(sequences, HELD_OUT_SEQUENCES)
    trainer = Trainer(model=model, args=args, train_dataset=train_set, eval_dataset=held_out_set)
    report = runs.train(trainer, "loss")
    if trainer.is_world_process_zero():
        print(report)


if __name__ == "__main__":
    main()
