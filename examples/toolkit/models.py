"""Loads a Hugging Face model into PaddleNLP, and saves one that needs only PaddleNLP."""

import atexit
import shutil
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.transformers import PretrainedModel

from trainer_plugins import TrainingArguments, on_host

TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "vocab.*",
    "merges.txt",
]


@dataclass
class CausalArguments:
    model_name_or_path: str = field(
        default="HuggingFaceTB/SmolLM2-135M-Instruct", metadata={"help": "A name on the Hugging Face Hub, or a folder."}
    )
    lora: bool = field(default=False, metadata={"help": "Train LoRA adapters on the projections, and nothing else."})
    lora_rank: int = field(default=8, metadata={"help": "The rank of the adapters."})


def find(model: str) -> Path:
    """The folder of `model`, which is a folder or a name on the Hugging Face Hub."""
    if Path(model).is_dir():
        return Path(model)
    try:
        return Path(snapshot_download(model, allow_patterns=["config.json", "model*.safetensors*", *TOKENIZER_FILES]))
    except (OSError, ValueError) as error:
        raise SystemExit(f"{model} is no folder, and the Hugging Face Hub did not supply it: {error}") from None


def load(model_class: Any, folder: Path, args: TrainingArguments, **config: Any) -> PretrainedModel:
    dtype = "float32"
    if (args.bf16 or args.fp16) and args.fp16_opt_level == "O2" and args.device != "cpu":
        dtype = "bfloat16" if args.bf16 else "float16"
    may_stream = args.offload_parameters or args.offload_auto or args.offload_device_memory
    with on_host() if may_stream or args.offload_frozen_bits or args.offload_dir else nullcontext():
        if any(folder.glob("model_state*.pdparams")):
            return model_class.from_pretrained(str(folder), dtype=dtype, **config)
        links = _linked(folder)
        model = model_class.from_pretrained(str(links), convert_from_torch=True, dtype=dtype, **config)
        (links / "model_state.pdparams").unlink(missing_ok=True)
        return model


def _linked(folder: Path) -> Path:
    """A folder of links to the model's files, into which the conversion may write its copy of the weights.

    It lasts as long as the process, because weights that were loaded under `on_host` are still read from their files.
    """
    links = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, links, ignore_errors=True)
    for file in folder.iterdir():
        (links / file.name).symlink_to(file.resolve())
    return links


def with_lora(model: PretrainedModel, rank: int) -> LoRAModel:
    dtype = str(model.parameters()[0].dtype).removeprefix("paddle.")
    return LoRAModel(model, LoRAConfig(target_modules=[r".*_proj"], r=rank, lora_alpha=2 * rank, dtype=dtype))


def check_checkpoint(args: TrainingArguments, *, lora: bool) -> None:
    """From one of the other kind, the trainer would load no weights, and go on from its step."""
    checkpoint = args.resume_from_checkpoint
    if checkpoint and lora != (Path(checkpoint) / "lora_config.json").exists():
        raise SystemExit(f"{checkpoint} was saved {'without' if lora else 'with'} --lora. Resume it that way.")


def save_causal(model: PretrainedModel | LoRAModel, source: Path, args: TrainingArguments) -> str:
    """Adapters are saved alone, and merged into the model. Returns the report's lines that say where."""
    report = ""
    if isinstance(model, LoRAModel):
        adapter = Path(args.output_dir) / "adapter"
        model.save_pretrained(str(adapter))
        model.merge()
        model, report = model.model, f"\nAdapter:       {adapter}"
    return f"{report}\nModel:         {save(model, source, args)}"


def save(model: PretrainedModel, source: Path, args: TrainingArguments) -> Path:
    """Writes the model with the tokenizer of `source`. `Trainer.save_model` would also pickle the arguments."""
    folder = Path(args.output_dir) / "model"
    # Merged adapters are left out here, since `LoRAModel.restore_original_model` would give every layer a bias.
    weights = model.state_dict()
    for key in [key for key in weights if ".lora_" in key]:
        del weights[key]
    model.save_pretrained(str(folder), state_dict=weights)
    if not folder.samefile(source):
        for pattern in TOKENIZER_FILES:
            for file in source.glob(pattern):
                shutil.copyfile(file, folder / file.name)
    return folder
