"""Train a small Llama on the bytes of the Python language reference, which comes with Python.

The script is written for one card. The launcher and two flags spread it over two ranks:

    python examples/train_on_two_ranks.py
    python -m paddle.distributed.launch --nproc_per_node 2 examples/train_on_two_ranks.py \\
        --auto_dp --auto_dp_sharding_level 3

Every trainer flag works, and overrides the defaults below. `--help` lists them.
"""

import random
import sys
from pydoc_data.topics import topics

import paddle
from paddlenlp.trainer import PdArgumentParser, set_seed
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM
from paddlenlp.utils.log import logger

from trainer_plugins import Trainer, TrainingArguments

MODEL = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 344, "num_hidden_layers": 2}
SEQUENCE_LENGTH = 64
HELD_OUT_SEQUENCES = 64
DEFAULT_FLAGS = [
    f"--device={paddle.get_device().split(':')[0]}",
    "--output_dir=output/train_on_two_ranks",
    "--max_steps=100",
    "--per_device_train_batch_size=4",
    "--learning_rate=3e-3",
    "--warmup_ratio=0.1",
    "--logging_steps=20",
    "--save_strategy=no",
    "--report_to=none",
    "--disable_tqdm=true",
]

Example = dict[str, list[int]]


def load_text() -> tuple[list[Example], list[Example]]:
    """Return training and held-out sequences. Topics quote each other, so each paragraph is kept only once."""
    paragraphs = dict.fromkeys(paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    tokens = list("\n\n".join(paragraphs).encode())
    rows = [tokens[end - SEQUENCE_LENGTH : end + 1] for end in range(SEQUENCE_LENGTH, len(tokens), SEQUENCE_LENGTH)]
    random.Random(0).shuffle(rows)
    # PaddleNLP's models leave it to the caller to shift the labels.
    examples = [{"input_ids": row[:-1], "labels": row[1:]} for row in rows]
    return examples[HELD_OUT_SEQUENCES:], examples[:HELD_OUT_SEQUENCES]


def main() -> None:
    (args,) = PdArgumentParser(TrainingArguments).parse_args_into_dataclasses(DEFAULT_FLAGS + sys.argv[1:])
    logger.set_level("INFO")
    paddle.set_device(args.device)
    set_seed(args.seed)

    model = LlamaForCausalLM(LlamaConfig(num_attention_heads=4, **MODEL))
    train_set, held_out_set = load_text()
    trainer = Trainer(model=model, args=args, train_dataset=train_set, eval_dataset=held_out_set)

    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    after = trainer.evaluate()["eval_loss"]

    if trainer.is_world_process_zero():
        print(f"\nHeld-out loss: {before:.3f} before, {after:.3f} after")


if __name__ == "__main__":
    main()
