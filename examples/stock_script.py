"""A script written for PaddleNLP's own trainer. It trains a tiny Llama on the bytes of this docstring.

    python examples/stock_script.py --output_dir output/stock_script --device cpu --max_steps 20

Start it with `python -m trainer_plugins run`, and it takes `--offload_optimizer` and the other flags too.
"""

# ruff: noqa: I001
from paddlenlp.trainer import PdArgumentParser, set_seed
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

from paddlenlp.trainer import Trainer, TrainingArguments

(args,) = PdArgumentParser(TrainingArguments).parse_args_into_dataclasses()
set_seed(args.seed)
config = LlamaConfig(vocab_size=256, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
text = list(__doc__.encode())
rows = [{"input_ids": text[i : i + 16], "labels": text[i + 1 : i + 17]} for i in range(len(text) - 16)]

trainer = Trainer(model=LlamaForCausalLM(config), args=args, train_dataset=rows)
trainer.train()
trainer.save_model()
