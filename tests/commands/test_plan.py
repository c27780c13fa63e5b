"""`plan`'s figures beside those of the real trainer on the emulated device, with the flags that it prints."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from paddlenlp import transformers

from tests import emulated_device as emu
from tests.processes.jobs import Job
from tests.support import SMALL, TINY, llama, parameter_count
from tests.support.long_rows import without_masks
from tests.support.plans import QWEN3_32B, QWEN_7B, plan, planned_and_measured, sized
from trainer_plugins.__main__ import main
from trainer_plugins.commands import families

HEADS = {"num_attention_heads": 4, "max_position_embeddings": 256}
PLAIN = SMALL | HEADS | {"num_hidden_layers": 4}
TIED = PLAIN | {"vocab_size": 2048, "num_hidden_layers": 2, "num_key_value_heads": 2, "tie_word_embeddings": True}
ENCODER = PLAIN | {"model_type": "bert", "vocab_size": 4096, "type_vocab_size": 2, "num_labels": 64}
BUCKET = ("--bucket-mb", "0.25")


def assert_within_five_percent(row, found, ranks=1):
    print(row, found)
    assert row["device_bytes"] == pytest.approx(found["device_bytes"], rel=0.05)
    assert row["disk_bytes"] == pytest.approx(ranks * found["disk_bytes"], rel=0.05)
    if row["host_bytes"]:
        assert row["host_bytes"] == pytest.approx(ranks * found["host_bytes"], rel=0.05)


@pytest.mark.parametrize(
    ("config", "name", "argv"),
    [
        (PLAIN, "stock", ()),
        (PLAIN, "offload 0.5", BUCKET),
        (PLAIN, "offload + gradients", (*BUCKET, "--accumulation", "2")),
        (PLAIN, "offload + gradients + directory", BUCKET),
        (TIED, "flatten", ()),
        (TIED, "offload", ("--dtype", "fp32")),
        (TIED, "offload + gradients", BUCKET),
        (ENCODER, "stock", ()),
        (ENCODER, "offload", BUCKET),
        (ENCODER, "offload + gradients", BUCKET),
        (ENCODER, "offload + gradients", (*BUCKET, "--accumulation", "2")),
        (ENCODER | {"vocab_size": 64}, "offload + gradients", BUCKET),
    ],
)
def test_one_rank(npu, tmp_path, config, name, argv):
    assert_within_five_percent(*planned_and_measured(config, name, argv, tmp_path / "run"))


QWEN = TIED | {"model_type": "qwen2", "num_hidden_layers": 3}
BATCH = (*BUCKET, "--sequence-length", "128", "--batch-size", "2")


@pytest.mark.parametrize(
    ("config", "name", "argv"),
    [
        (PLAIN, "stock", ()),
        (PLAIN, "recompute", ("--dtype", "fp32")),
        (PLAIN, "offload + gradients + recompute", ()),
        (PLAIN, "offload + gradients", ("--sequence-length", "256")),
        (PLAIN, "offload + activations", ()),
        (PLAIN, "parameters + activations", ()),
        (PLAIN, "parameters + activations + recompute", ()),
        (PLAIN, "flatten", ("--lora-rank", "8")),
        (PLAIN, "parameters", ("--lora-rank", "8")),
        (QWEN, "offload", ()),
        (QWEN, "offload", ("--dtype", "fp32")),
        (QWEN, "offload + gradients + recompute", ()),
        (QWEN, "parameters + activations", ("--state-bits", "8")),
        (ENCODER, "stock", ("--dtype", "fp32")),
        (ENCODER, "offload + gradients", ()),
        (ENCODER, "parameters", ()),
    ],
    ids=lambda value: value.get("model_type", "llama") if isinstance(value, dict) else str(value),
)
def test_with_activations(npu, tmp_path, config, name, argv):
    row, found = planned_and_measured(config, name, (*BATCH, *argv), tmp_path / "run")
    assert row["device_bytes"] == pytest.approx(found["device_bytes"], rel=0.1)


LONG = PLAIN | {"num_hidden_layers": 3, "num_key_value_heads": 1, "max_position_embeddings": 512}
LONG |= {"use_flash_attention": True}
WORDY = LONG | {"num_hidden_layers": 1, "vocab_size": 8192}
LORA = ("--lora-rank", "8")
ALL_OUT = "parameters + activations + recompute"


@pytest.mark.parametrize(
    ("config", "name", "mebibytes", "argv"),
    [
        (LONG | {"max_position_embeddings": 1024}, ALL_OUT, 24, ("--sequence-length", "1024")),
        (LONG, "parameters + activations", 16, LORA),
        (WORDY | {"tie_word_embeddings": True}, ALL_OUT, 64, ()),
        (WORDY, "activations + recompute", 64, (*LORA, "--bucket-mb", "32")),
    ],
    ids=["cut", "cut with no recompute", "a large tied vocabulary", "pieces that follow the room"],
)
def test_in_pieces(gapless_device, tmp_path, config, name, mebibytes, argv):
    job = (*BUCKET, "--sequence-length", "512", "--flash-attention", "--device-memory", f"{mebibytes}MiB", *argv)
    with without_masks(), emu.capped(emu.release_cache() + mebibytes * 2**20):
        row, found = planned_and_measured(config, name, job, tmp_path / "run")
    print(row["device_bytes"], found["device_bytes"])
    assert row["device_bytes"] == pytest.approx(found["device_bytes"], rel=0.1)


RANKED = ["level 0", "level 1", "level 2", "level 3", "level 3 + offload + gradients"]


def scenarios(ranks, device):
    return {name: partial(planned_and_measured, PLAIN, name, (*BUCKET, "--ranks", str(ranks))) for name in RANKED}


def test_two_ranks(tmp_path):
    job = Job("tests.commands.test_plan", 2, "npu", tmp_path, timeout=400)
    for name in RANKED:
        for row, found in job[name]:
            assert_within_five_percent(row, found, ranks=2)


GROUPED = TINY | HEADS | {"num_key_value_heads": 2}
EXPERTS = {"moe_intermediate_size": 12, "num_experts_per_tok": 2}
LATENT = TINY | HEADS | EXPERTS | {"n_routed_experts": 4, "n_shared_experts": 2, "first_k_dense_replace": 1}
LATENT |= {"kv_lora_rank": 6, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 10, "n_group": 1}
LATENT |= {"topk_group": 1, "topk_method": "greedy", "num_nextn_predict_layers": 0}
BERT = TINY | HEADS | {"type_vocab_size": 2, "num_labels": 3}


@pytest.mark.parametrize(
    ("family", "task", "config"),
    [
        ("Llama", "CausalLM", GROUPED),
        ("Llama", "CausalLM", GROUPED | {"tie_word_embeddings": True}),
        ("Mistral", "CausalLM", GROUPED),
        ("Qwen2", "CausalLM", GROUPED),
        ("Qwen2", "CausalLM", GROUPED | {"tie_word_embeddings": True}),
        ("Mixtral", "CausalLM", GROUPED | {"num_local_experts": 3, "num_experts_per_tok": 2}),
        ("Qwen2Moe", "CausalLM", GROUPED | EXPERTS | {"num_experts": 3, "shared_expert_intermediate_size": 20}),
        ("DeepseekV2", "CausalLM", LATENT | {"q_lora_rank": None}),
        ("DeepseekV3", "CausalLM", LATENT | {"q_lora_rank": 12, "topk_method": "noaux_tc"}),
        ("Bert", "SequenceClassification", BERT),
        ("Roberta", "SequenceClassification", BERT),
        ("Ernie", "SequenceClassification", BERT | {"use_task_id": True, "task_type_vocab_size": 3}),
        ("DistilBert", "SequenceClassification", TINY | HEADS),
    ],
)
def test_shapes_are_those_of_the_real_model(family, task, config):
    model = getattr(transformers, f"{family}For{task}")(getattr(transformers, f"{family}Config")(**config))
    shape = families.FAMILIES[model.config.model_type]({**config, "model_type": model.config.model_type})
    assert shape.parameters == parameter_count(model)
    assert sorted(shape.sizes) == sorted(int(np.prod(param.shape)) for param in model.parameters())


def test_the_choice_follows_the_limits(tmp_path):
    def choice(*argv):
        return (plan(tmp_path, PLAIN, *BUCKET, *argv)["fastest"] or {}).get("name")

    assert choice() == "flatten"
    small = "--bucket-mb", "0.0625"  # so that the groups are no larger on the large device
    assert choice("--device-memory", "20MB", *small) == choice("--reserve", "980MB", *small)
    assert choice("--device-memory", "20MB", "--link-speed", "1", "--accumulation", "8") == "offload"
    assert choice("--device-memory", "20MB").startswith("parameters 0.")
    assert choice("--device-memory", "20MB", "--host-memory", "10MB") == "offload + directory"
    assert choice("--device-memory", "40MB", "--ranks", "2").startswith("level")
    assert choice("--device-memory", "1MB") is None


QWEN3_MOE = sized(2048, 6144, 48, 32, 4, model_type="qwen3_moe", head_dim=128, num_experts=128)
QWEN3_MOE |= {"moe_intermediate_size": 768, "num_experts_per_tok": 8}


@pytest.mark.parametrize(
    ("config", "published"), [(QWEN_7B, 7_615_616_512), (QWEN3_32B, 32_762_123_264), (QWEN3_MOE, 30_532_122_624)]
)
def test_published_counts(config, published):
    assert families.FAMILIES[config["model_type"]](config).parameters == published


def test_advice_for_a_24_gb_card(tmp_path):
    card = ("--device-memory", "24GB", "--sequence-length", "4096")
    report = plan(tmp_path, QWEN_7B, *card)
    assert report["activations"]["plain"] > 24e9 > report["activations"]["recompute"]
    assert {"--recompute", "--offload_activations"} & set(report["fastest"]["flags"])
    assert [row["step_seconds"] for row in report["modes"]] == sorted(row["step_seconds"] for row in report["modes"])
    adapters = plan(tmp_path, QWEN3_32B, *card, "--flash-attention", "--lora-rank", "16", "--host-memory", "128GB")
    assert "--offload_parameters" in adapters["fastest"]["flags"]
    cramped = plan(tmp_path, QWEN3_32B, *card, "--lora-rank", "16", "--host-memory", "32GB")
    assert "--offload_dir" in cramped["fastest"]["flags"]


def test_the_longest_sequence_for_lora_on_a_24_gb_card(tmp_path):
    job = ("--device-memory", "24GB", "--host-memory", "64GB", "--lora-rank", "16", "--flash-attention")
    longest = plan(tmp_path, QWEN_7B, *job)["longest_sequence"]
    assert f"{longest['tokens']:,} tokens" in (Path(__file__).parents[2] / "docs" / "commands.md").read_text()
    assert longest["tokens"] >= 128_000
    assert plan(tmp_path, QWEN_7B, *job, "--sequence-length", str(longest["tokens"]))["fastest"]
    beyond = plan(tmp_path, QWEN_7B, *job, "--sequence-length", str(longest["tokens"] + 1))["modes"]
    assert not any(row["fits"] for row in beyond if "in part" not in row["kind"])
    rows = plan(tmp_path, QWEN_7B, *job, "--sequence-length", "128000")["modes"]
    (row,) = (row for row in rows if row["name"] == ALL_OUT)
    assert row["fits"] and not row["disk_bytes"]
    assert row["host_bytes"] > 2 * (7_615_616_512 + 28 * 128_000 * 3584)  # the base, and the inputs of the layers


def test_an_mlp_in_pieces_costs_a_forward_pass(tmp_path):
    def seconds(device):
        job = ("--sequence-length", "65536", "--lora-rank", "16", "--flash-attention", "--device-memory", device)
        return next(row["step_seconds"] for row in plan(tmp_path, QWEN_7B, *job)["modes"] if row["name"] == ALL_OUT)

    flops = 65536 * 28 * 2 * 3 * 3584 * 18944
    assert seconds("24GB") - seconds("240GB") == pytest.approx(flops / 130e12, rel=0.01)


def test_rounds_follow_the_room_on_the_card_and_the_host(tmp_path):
    def row(device, *argv):
        job = ("--sequence-length", "1024", "--accumulation", "16", "--reserve", "1B", "--device-memory", device)
        rows = plan(tmp_path, QWEN_7B, *job, *argv)["modes"]
        return next(row for row in rows if row["name"] == "parameters + activations + recompute")

    roomy = row("24GB")
    cramped = row(f"{roomy['device_bytes']}B")
    small_host = row("24GB", "--host-memory", f"{roomy['host_peak_bytes'] - 1}B")
    assert (roomy["rounds"], cramped["rounds"], small_host["rounds"]) == (1, 2, 2)
    for other in (cramped, small_host):
        assert other["fits"]
        assert other["step_seconds"] > roomy["step_seconds"]
        assert other["device_bytes"] < roomy["device_bytes"]
        assert roomy["host_bytes"] - other["host_bytes"] == 8 * 28 * 1024 * 3584 * 2  # the inputs of the layers


def test_the_advice_leaves_room_for_rounds(tmp_path):
    job = ("--device-memory", "24GB", "--sequence-length", "1024", "--accumulation", "16", "--lora-rank", "16")
    report = plan(tmp_path, QWEN3_32B, *job)
    in_part = [row for row in report["modes"] if row["kind"] == "parameters, in part" and row["fits"]]
    fullest = min(in_part, key=lambda row: float(row["flags"][row["flags"].index("--offload_ratio") + 1]))
    assert report["fastest"] in in_part
    assert report["fastest"]["rounds"] < fullest["rounds"]


def test_a_reference_model_adds_its_weights(tmp_path):
    alone, both = (plan(tmp_path, PLAIN, *more) for more in ((), ("--reference-model",)))
    weights, tables = 2 * alone["parameters"], alone["buffer_bytes"]  # on the host, equal tables share one copy
    for name, key, added in (("offload", "device_bytes", weights + tables), ("parameters", "host_bytes", weights)):
        before, after = (next(row[key] for row in r["modes"] if row["name"] == name) for r in (alone, both))
        assert after - before == added


def test_another_type_is_counted_from_its_files_or_a_number(tmp_path):
    model = llama()
    model.save_pretrained(str(tmp_path), safe_serialization=True)
    report = plan(tmp_path, {"model_type": "mamba"})
    assert report["parameters"] == parameter_count(model)
    assert "its activations and logits" in report["left_out"]
    assert plan(tmp_path, {"model_type": "mamba"}, "--parameters", "7.6b")["parameters"] == 7_600_000_000


def test_the_text_has_the_flags_and_what_is_left_out(tmp_path, capsys):
    file = tmp_path / "saved on Windows.json"
    file.write_text(json.dumps({"model_type": "mistral", **PLAIN}), encoding="utf-8-sig")
    assert main(["plan", str(file), "--device-memory", "20 mib"]) == 0
    text = capsys.readouterr().out
    assert "\n  --bf16 --fp16_opt_level O2 --offload_" in text
    assert "- activations" in text
    assert f"that fits is {plan(tmp_path, PLAIN, '--device-memory', '20MiB')['longest_sequence']['tokens']:,} " in text
    assert main(["plan", str(file), "--device-memory", "1GB", "--sequence-length", "64"]) == 0
    assert "with --recompute, assuming plain attention" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "Cannot read"),
        ("{", "is not JSON"),
        ("[]", "no JSON object"),
        ('{"model_type": "mamba"}', "model_type is 'mamba'"),
        ('{"model_type": "llama"}', "hidden_size is missing"),
        ('{"model_type": "bert", "hidden_size": -1}', "hidden_size is -1"),
    ],
)
def test_a_bad_configuration(tmp_path, capsys, text, cause):
    if text:
        (tmp_path / "config.json").write_text(text)
    assert main(["plan", str(tmp_path), "--device-memory", "1GB"]) == 2
    assert cause in capsys.readouterr().err


NESTED, OTHER = "[" * 100_000 + "]" * 100_000, {"model_type": "other"}
GEMMA = {"model_type": "gemma", "num_hidden_layers": 2, "hidden_size": 64}
MIXTURE = QWEN3_MOE | {"num_hidden_layers": 2, "num_experts": 8}


def entry(shape, dtype="F16"):
    return json.dumps({"layers.0.experts.up": {"shape": shape, "dtype": dtype}})


ABSURD = {  # a configuration, a header, and the cause
    "nested": (NESTED, None, "is not JSON"),
    "layers": (QWEN_7B | {"num_hidden_layers": 10**9}, None, "from 1 to 1,024"),
    "size": (QWEN_7B | {"hidden_size": 10**40}, None, "hidden_size is 1000"),
    "parameters": (QWEN_7B | {"hidden_size": 2**26}, None, "parameters, and plan takes up to"),
    "experts": (MIXTURE | {"num_experts": 10**8}, None, "experts, and plan takes up to"),
    "text for a number": (MIXTURE | {"decoder_sparse_step": "1"}, None, "decoder_sparse_step is '1'"),
    "layers to build": (GEMMA | {"num_hidden_layers": 10**9}, None, "from 1 to 1,024"),
    "size to build": (GEMMA | {"text_config": {"head_dim": 10**40}}, None, "head_dim is 1000"),
    "parameters to build": (GEMMA | {"hidden_size": 2**26}, None, "parameters, and plan takes up to"),
    "text to build": (GEMMA | {"vocab_size": "many"}, None, "vocab_size is 'many'"),
    "nested header": (OTHER, NESTED, "no readable header"),
    "text for a shape": (OTHER, entry(["64", "64"]), "no readable header"),
    "negative shape": (OTHER, entry([-64, 64]), "no readable header"),
    "list for a type": (OTHER, entry([64, 64], []), "no readable header"),
    "empty": (OTHER, entry([0, 64]), "Cannot count"),
    "stack": (OTHER, entry([10**9, 2, 2]), "tensors, and plan takes up to"),
}


def write_files(folder, config, header):
    (folder / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    if header:
        (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header.encode())


@pytest.mark.parametrize(("config", "header", "cause"), ABSURD.values(), ids=ABSURD)
def test_an_absurd_or_damaged_model(tmp_path, capsys, config, header, cause):
    write_files(tmp_path, config, header)
    assert main(["plan", str(tmp_path), "--device-memory", "1GB"]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(("in_header", "cause"), [(False, "larger than 32 MiB"), (True, "no readable header")])
def test_too_much_json(tmp_path, capsys, in_header, cause):
    padding = " " * 2**25
    write_files(tmp_path, json.dumps(OTHER) + padding * (not in_header), entry([64, 64]) + padding * in_header)
    assert main(["plan", str(tmp_path), "--device-memory", "1GB"]) == 2
    assert cause in capsys.readouterr().err


def test_a_known_type_needs_no_sound_files(tmp_path):
    (tmp_path / "model.safetensors").write_text("version 1 of a pointer to a large file")
    assert plan(tmp_path, PLAIN)["fastest"]


@pytest.mark.parametrize("argv", [("--device-memory", "24"), ("--ranks", "0"), ("--bucket-mb", "nan")])
def test_a_bad_option(capsys, argv):
    with pytest.raises(SystemExit):
        main(["plan", ".", "--device-memory", "1GB", *argv])
    assert f"{argv[1]!r} is not a" in capsys.readouterr().err


def test_a_base_that_fits_but_for_its_rotary_tables_hardly_streams(tmp_path):
    sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
    heads = {"num_attention_heads": 28, "num_key_value_heads": 4, "max_position_embeddings": 131072}
    argv = ("--device-memory", "24GB", "--sequence-length", "2048", "--lora-rank", "16")
    flags = plan(tmp_path, {"model_type": "qwen2", **sizes, **heads}, *argv)["fastest"]["flags"]
    assert float(flags[flags.index("--offload_ratio") + 1]) < 0.1
