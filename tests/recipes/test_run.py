"""`run` gives unedited recipes our flags. The oracle is the same script with no `run`."""

import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
import yaml
from paddle.distributed import fleet
from paddlenlp.transformers import Qwen2Config, Qwen2SentenceEmbedding, T5Config, T5ForConditionalGeneration

from tests import emulated_device as emu
from tests.support import SMALL, assert_close, llama
from trainer_plugins.__main__ import main
from trainer_plugins.recipes.command_line import split

SCRIPTS = Path(__file__).parent / "scripts"
ROOT = Path(__file__).parents[2]
JOB = {"device": "npu", "max_steps": 3, "per_device_train_batch_size": 2, "adam_epsilon": 1e-4, "report_to": "none"}
JOB |= {"save_strategy": "no", "disable_tqdm": True, "learning_rate": 1e-3}
# With larger buckets, the three layers of these models would be three groups, and all on the device at once.
STREAMED = ["--offload_parameters", "--offload_activations", "--optimizer_bucket_mb=0.03"]


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    paddle.set_device("cpu")
    llama(SMALL | {"num_hidden_layers": 3}).save_pretrained(str(folder))
    return str(folder)


@pytest.fixture
def recipe(npu, tmp_path, monkeypatch):
    """Runs a script in this process, through `run` unless `words` is None, and returns its output folder."""

    def recipe(script, words, suffix=".json", **settings):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        file = folder.with_suffix(suffix)
        file.write_text(
            (json.dumps if suffix == ".json" else yaml.dump)({**JOB, "output_dir": str(folder), **settings})
        )
        monkeypatch.setattr(sys, "argv", [str(SCRIPTS / script), str(file)])
        monkeypatch.setattr(sys, "path", list(sys.path))
        paddle.utils.unique_name.switch()
        emu.reset_peak()
        before = emu.live_bytes()
        if words is None:
            runpy.run_path(sys.argv[0], run_name="__main__")
        else:
            assert main(["run", *sys.argv, *words]) == 0
        recipe.peak = emu.peak_bytes() - before
        return folder

    return recipe


def saved(folder):
    (file,) = folder.glob("*_state.pdparams")
    return {key: value for key, value in paddle.load(str(file), return_numpy=True).items() if np.ndim(value)}


def test_with_no_flag_the_result_is_bit_for_bit_the_same(recipe, pretrained):
    plain, ours = (recipe("finetune.py", words, model_name_or_path=pretrained) for words in (None, []))
    assert_close(saved(ours), saved(plain), 0)
    assert b"trainer_plugins" not in (ours / "training_args.bin").read_bytes()


@pytest.mark.parametrize("lora", [False, True], ids=["SFT", "LoRA"])
def test_fine_tuning_loads_on_the_host(recipe, pretrained, lora):
    job = {"model_name_or_path": pretrained, "lora": lora}
    plain = recipe("finetune.py", None, **job)
    ours = recipe("finetune.py", STREAMED, **job)
    assert recipe.peak < Path(pretrained, "model_state.pdparams").stat().st_size / 2
    auto = recipe("finetune.py", [], offload_auto=True, **job)
    for folder in (ours, auto):
        assert_close(saved(folder), saved(plain))
        losses = [json.loads((one / "eval_results.json").read_text())["eval_loss"] for one in (folder, plain)]
        assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder, sizes = tmp_path_factory.mktemp("qwen"), SMALL | {"num_hidden_layers": 3, "max_position_embeddings": 64}
    paddle.set_device("cpu")
    paddle.seed(7)
    config = Qwen2Config(num_attention_heads=4, num_key_value_heads=2, embedding_negatives_cross_device=False, **sizes)
    Qwen2SentenceEmbedding(config).save_pretrained(str(folder))
    return str(folder)


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t5")
    paddle.set_device("cpu")
    paddle.seed(7)
    config = T5Config(vocab_size=64, d_model=256, d_kv=64, d_ff=512, num_layers=2, num_heads=4, bos_token_id=0)
    T5ForConditionalGeneration(config).save_pretrained(str(folder))
    return str(folder)


@pytest.mark.parametrize(
    ("script", "model"),
    [
        ("pretrain.py", "pretrained"),
        ("finetune.py", "pretrained"),
        ("embed.py", "encoder"),
        ("summarize.py", "translator"),
    ],
    ids=["plain", "SFT", "embedding", "seq2seq"],
)
def test_each_trainer_from_loading_to_the_final_save(recipe, request, script, model):
    """Under `--offload_auto`, with less room than the weights need."""
    source = Path(request.getfixturevalue(model))
    paddle.set_device("npu")  # the model was made on the CPU
    size = (source / "model_state.pdparams").stat().st_size
    job = {"model_name_or_path": str(source), "max_steps": 2, "gradient_accumulation_steps": 2}
    job |= {"save_strategy": "steps", "save_steps": 2}
    job |= {"predict_with_generate": True} if model == "translator" else {}
    emu.reset_peak()  # it frees what it can of earlier tests' tensors, and the rest count against the limit
    room = [f"--offload_device_memory={emu.live_bytes() + size * 9 // 10}", "--optimizer_bucket_mb=0.25"]
    ours = recipe(script, ["--offload_auto", *room], **job)
    assert 0 < recipe.peak < size
    stock = recipe(script, None, **job)
    for part in ("checkpoint-2", ""):
        assert_close(saved(ours / part), saved(stock / part))
    with pytest.raises(AssertionError):  # a trainer that learned nothing would be told apart
        assert_close(saved(source), saved(stock))


def test_generation_with_flags_from_yaml(recipe, translator, caplog):
    job = {"model_name_or_path": translator, "predict_with_generate": True, "max_steps": 1}
    plain = recipe("summarize.py", None, ".yaml", **job)
    ours = recipe("summarize.py", [], ".yaml", offload_parameters=True, **job)
    assert "of weights stream from host memory" in caplog.text
    assert_close(saved(ours), saved(plain))
    assert np.array_equal(np.load(ours / "generated.npy"), np.load(plain / "generated.npy"))


def test_dpo_on_one_card_streams_its_reference_model_too(recipe, pretrained, monkeypatch, tmp_path):
    job = {"model_name_or_path": pretrained, "save_strategy": "steps", "save_steps": 2}
    streamed = recipe("dpo.py", STREAMED, **job)
    assert recipe.peak < Path(pretrained, "model_state.pdparams").stat().st_size / 2
    shutil.copytree(streamed / "checkpoint-2", (resumed := tmp_path / "resumed") / "checkpoint-2")
    recipe("dpo.py", ["--offload_auto"], **job | {"output_dir": str(resumed), "save_steps": 1})
    assert not (resumed / "checkpoint-1").exists()
    monkeypatch.setattr(fleet, "distributed_model", lambda model: model)  # on one rank it takes only pipelines
    plain = recipe("dpo.py", None, **job)
    for folder in (streamed, resumed):
        assert_close(saved(folder), saved(plain))
        assert np.array_equal(np.load(folder / "generated-3.npy"), np.load(plain / "generated-3.npy"))


def test_under_paddles_launcher(tmp_path):
    launcher = [sys.executable, "-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--nproc_per_node", "2"]
    script = [ROOT / "examples/stock_script.py", "--output_dir", "out", "--device", "cpu", "--max_steps", "2"]
    script += ["--report_to", "none"]
    ours = [sys.executable, "-m", "trainer_plugins", "run", *script, "--auto_dp", "--auto_dp_sharding_level", "3"]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUSTOM_DEVICE_ROOT": "", "PYTHONPATH": str(ROOT)}
    ended = subprocess.run(
        ["timeout", "200", *launcher, *ours], cwd=tmp_path, env=variables, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stdout[-3000:]
    assert "gradients are averaged over 2 ranks" in (tmp_path / "log/workerlog.1").read_text()
    assert saved(tmp_path / "out")


def command(folder, source, *words):
    (folder / "script.py").write_text(source)
    argv = [Path(sys.executable).with_name("trainer-plugins"), "run", *words]
    return subprocess.run(argv, cwd=folder, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("source", "status"),
    [("pass", 0), ("raise SystemExit(7)", 7), ("1 / 0", 1), ("import os; os.kill(os.getpid(), 15)", -signal.SIGTERM)],
)
def test_the_exit_status_is_the_scripts(tmp_path, source, status):
    assert command(tmp_path, source, "script.py").returncode == status


@pytest.mark.parametrize("how", [["script.py"], ["-m", "script"]])
def test_the_script_sees_what_python_would_show_it(tmp_path, how):
    (tmp_path / "neighbour.py").touch()
    source = "import sys, neighbour; print(__name__, sys.argv[1:], 'paddle' in sys.modules)"
    ended = command(tmp_path, source, *how, "a.json", "--help", "--offload_ratio", "0.5", "-m", "x y")
    assert ended.stdout == "__main__ ['a.json', '--help', '-m', 'x y'] False\n"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["script.py", "--offload_auto"], "made no Trainer in this process, so --offload_auto did nothing"),
        (["missing.py"], "no file or command 'missing.py'"),
        (["-m", "missing"], "no module 'missing'"),
        (["script.py", "--offload_ratio", "half"], "--offload_ratio takes a number, not 'half'"),
        (["script.py", "--offload_dir"], "--offload_dir needs a value"),
    ],
)
def test_bad_input(tmp_path, words, cause):
    ended = command(tmp_path, "pass", *words)
    assert (ended.returncode, cause in ended.stderr) == (2, True), ended.stderr


def test_our_flags_are_read_as_the_trainers_parser_reads_them():
    words = "--offload_auto job.json --auto_dp False --auto_dp_exclude_layer a b --lr 1 --offload_state_bits=8"
    flags = {"offload_auto": True, "auto_dp": False, "auto_dp_exclude_layer": ["a", "b"], "offload_state_bits": 8}
    assert split(words.split())[::2] == (flags, ["job.json", "--lr", "1"])
