"""Fine-tune SmolLM2-135M-Instruct on the Python language reference, which comes with Python.

    python examples/finetune_causal_lm.py --offload_optimizer
    python examples/finetune_causal_lm.py --offload_optimizer --bf16 --fp16_opt_level O2 --max_steps 200

Every trainer flag works, and overrides the defaults below. `--help` lists them.
"""

import random
import resource
import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics

import joblib
import paddle
from huggingface_hub import snapshot_download
from paddlenlp.trainer import PdArgumentParser, set_seed
from paddlenlp.transformers import AutoModelForCausalLM, PretrainedModel
from paddlenlp.utils.log import logger
from tokenizers import Tokenizer

from trainer_plugins import Trainer, TrainingArguments

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_FLAGS = [
    f"--device={paddle.get_device().split(':')[0]}",
    "--output_dir=output/finetune_causal_lm",
    "--max_steps=24",
    "--per_device_train_batch_size=1",
    "--per_device_eval_batch_size=1",
    "--learning_rate=5e-5",
    "--warmup_ratio=0.1",
    "--logging_steps=8",
    "--save_strategy=no",
    "--report_to=none",
]

Example = dict[str, list[int]]


@dataclass
class DataArguments:
    sequence_length: int = field(default=128, metadata={"help": "Tokens in a sequence."})
    held_out_sequences: int = field(default=8, metadata={"help": "Sequences to measure the held-out loss on."})


def load_model(snapshot: Path, args: TrainingArguments) -> PretrainedModel:
    dtype = "float32"
    if (args.bf16 or args.fp16) and args.fp16_opt_level == "O2" and args.device != "cpu":
        dtype = "bfloat16" if args.bf16 else "float16"
    # The conversion writes into the model's folder, so it gets a copy and the Hugging Face cache stays as it is.
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(snapshot, folder, dirs_exist_ok=True)
        # PaddleNLP reports `lm_head.weight` as newly initialized. It is tied to the embedding, which does load.
        return AutoModelForCausalLM.from_pretrained(folder, convert_from_torch=True, dtype=dtype)


def load_text(tokenizer: Tokenizer, data: DataArguments) -> tuple[list[Example], list[Example]]:
    """Return training and held-out sequences. Topics quote each other, so each paragraph is kept only once."""
    paragraphs = dict.fromkeys(paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    tokens = tokenizer.encode("\n\n".join(paragraphs)).ids
    length = data.sequence_length
    # PaddleNLP's models leave it to the caller to shift the labels.
    examples = [
        {"input_ids": tokens[start : start + length], "labels": tokens[start + 1 : start + length + 1]}
        for start in range(0, len(tokens) - length, length)
    ]
    random.Random(0).shuffle(examples)
    return examples[data.held_out_sequences :], examples[: data.held_out_sequences]


def peak_memory(device: str) -> str:
    if device == "cpu":
        unit = 1 if sys.platform == "darwin" else 1024
        return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30:.2f} GiB in this process"
    index = int(paddle.get_device().split(":")[1])
    return f"{paddle.device.max_memory_allocated(index) / 2**30:.2f} GiB on {paddle.get_device()}"


def main() -> None:
    parser = PdArgumentParser((DataArguments, TrainingArguments))
    data, args = parser.parse_args_into_dataclasses(DEFAULT_FLAGS + sys.argv[1:])
    logger.set_level("INFO")
    paddle.set_device(args.device)
    # Paddle computes on one core unless it is told otherwise.
    paddle.base.core.set_num_threads(max(1, joblib.cpu_count() // args.world_size))
    set_seed(args.seed)

    snapshot = Path(snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors", "tokenizer.json"]))
    train_set, held_out_set = load_text(Tokenizer.from_file(str(snapshot / "tokenizer.json")), data)
    trainer = Trainer(model=load_model(snapshot, args), args=args, train_dataset=train_set, eval_dataset=held_out_set)

    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    after = trainer.evaluate()["eval_loss"]

    print(f"\nHeld-out loss: {before:.3f} before, {after:.3f} after")
    print(f"Peak memory:   {peak_memory(args.device)}")


if __name__ == "__main__":
    main()
