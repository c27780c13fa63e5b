"""The real `paddleformers-cli train`, through `run`, beside the same command alone."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests import emulated_device as emu
from tests.pairings import installed

pytestmark = [
    installed.long,
    pytest.mark.skipif(installed.TRAINERS != ["paddleformers"], reason="it is paddleformers'"),
]
BIN = Path(sys.executable).parent
JOB = {
    "model_name_or_path": "../model",
    "stage": "SFT",
    "fine_tuning": "full",
    "_attn_implementation": "eager",
    "use_attn_mask_startend_row_indices": False,
    **{f"{part}_dataset_path": "../data.jsonl" for part in ("train", "eval")},
    **{f"{part}_dataset_type": "erniekit" for part in ("train", "eval")},
    **{f"{part}_dataset_prob": "1.0" for part in ("train", "eval")},
    "template_backend": "jinja",
    "max_seq_len": 32,
    "random_shuffle": False,
    "output_dir": "out",
    "device": "npu",
    "do_train": True,
    "max_steps": 3,
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-4,
    "per_device_train_batch_size": 1,
    "compute_type": "float32",
    "fp16_opt_level": "O1",
    "amp_master_grad": False,
    "save_strategy": "steps",
    "save_steps": 2,
    "save_hf_steps": 2,
    "logging_steps": 1,
    "report_to": "none",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import paddle
    from paddleformers.transformers import LlamaConfig, LlamaForCausalLM
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder, words = tmp_path_factory.mktemp("cli"), ["<unk>", "<s>", "</s>", *map(str, range(61))]
    (folder / "model").mkdir()
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "model/tokenizer.json"))
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 44, "num_hidden_layers": 2}
    files = {
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", **special},
        "config.json": {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "num_attention_heads": 4,
            "fuse_rms_norm": False,
            **sizes,
        },
    }
    for name, content in files.items():
        (folder / "model" / name).write_text(json.dumps(content))
    paddle.set_device("cpu")
    paddle.seed(7)
    LlamaForCausalLM(LlamaConfig.from_pretrained(str(folder / "model"))).save_pretrained(str(folder / "model"))
    (folder / "data.jsonl").write_text((json.dumps({"src": ["1 2 3"], "tgt": ["4 5 6"]}) + "\n") * 16)  # for any ranks
    return folder


def train(folder, name, ranks, flags):
    import yaml
    from safetensors.numpy import load_file

    (own := folder / name).mkdir()
    (own / "job.yaml").write_text(yaml.dump(JOB | (flags or {})))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    variables = emu.ranks.child_variables() | emu.environment(count=ranks) | {"EMU_CCL_DIR": str(own)}
    variables |= {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "MASTER_PORT": str(port), "POD_IP": "127.0.0.1"}
    prefix = [] if flags is None else [sys.executable, "-m", "trainer_plugins", "run"]
    argv = ["timeout", "280", *prefix, "paddleformers-cli", "train", "job.yaml"]
    ended = subprocess.run(argv, cwd=own, env=variables, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout[-5000:] + ended.stderr[-2000:]
    files = [*(own / "out").glob("model*.safetensors"), *(own / "out/hf_checkpoint-2").glob("model*.safetensors")]
    saved = {(file.parent.name, key): array for file in files for key, array in load_file(file).items()}
    assert {name for name, _ in saved} == {"out", "hf_checkpoint-2"}
    return saved, (own / "paddleformers_dist_log/workerlog.0").read_text()


@pytest.fixture(scope="module")
def stock(folder):
    return train(folder, "stock", 1, None)[0]


@pytest.mark.parametrize(
    ("ranks", "flags", "line"),
    [
        (1, {"offload_auto": True}, "All of it fits on the device"),
        (2, {"auto_dp": True, "auto_dp_sharding_level": 3, "offload_parameters": True}, "averaged over 2 ranks"),
    ],
)
def test_flags_in_the_yaml(folder, stock, ranks, flags, line):
    from tests.pairings.runs import assert_close

    found, log = train(folder, f"{ranks} ranks", ranks, flags)
    assert line in log
    assert_close(found, stock, 1e-4)
