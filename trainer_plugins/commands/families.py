"""The shapes of the model types that the trainers ship, worked out from a configuration."""

from collections.abc import Callable
from dataclasses import replace

from trainer_plugins.commands import limits
from trainer_plugins.commands.configs import Config, number
from trainer_plugins.commands.shapes import Shape, Weight, block, linear, vectors
from trainer_plugins.planning.activation_sizes import Architecture

GUESSED = "how its activations differ from those of a {} of its sizes"
TOWERS_LEFT_OUT = "the activations and the time of its encoders of images and sound"
_PARTS = ("text_config", "vision_config")
_WITH_TABLES = ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "deepseek_v2", "deepseek_v3")
_FUSED = ("ernie4_5", "ernie4_5_moe")  # one matrix for query, key and value, and one for up and gate
_EXPERTS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")


def _decoder(config: Config) -> Shape:
    family, hidden = config["model_type"], number(config, "hidden_size")
    heads, layers = number(config, "num_attention_heads"), number(config, "num_hidden_layers", most=limits.LAYERS)
    head = number(config, "head_dim", default=hidden // heads)
    key = number(config, "num_key_value_heads", default=heads) * head
    if config.get("kv_lora_rank"):
        attention, head = _latent_attention(config, hidden, heads), number(config, "qk_rope_head_dim")
    else:
        attention = _attention(config, hidden, heads, head, key)
    have_experts = [_has_experts(config, index) for index in range(layers)]
    experts = _experts(config, hidden, sum(have_experts)) if any(have_experts) else []
    blocks = [experts if has_experts else _feed_forward(config, hidden) for has_experts in have_experts]
    vocabulary, tied = number(config, "vocab_size"), bool(config.get("tie_word_embeddings"))
    weights = [Weight((vocabulary, hidden), use=tied)]
    for index, feed_forward in enumerate(blocks):
        weights += block(index, attention, feed_forward, vectors(hidden, hidden))
    weights += [*vectors(hidden), *[Weight((hidden, vocabulary), use=1)] * (not tied)]
    inner = round(sum(weight.size * weight.use for part in blocks for weight in part) / (3 * hidden * layers))
    query = attention[-1].shape[0] if config.get("kv_lora_rank") else heads * head
    # PaddleNLP gives each layer its own fp32 tables of sines and cosines, for every position.
    tables = layers * 2 * 4 * head * number(config, "max_position_embeddings", default=2048)
    return Shape(
        family,
        weights,
        Architecture(
            layers=layers,
            hidden=hidden,
            heads=heads,
            query=query,
            key=key,
            inner=inner,
            logits=vocabulary,
            is_decoder=True,
            cuts_loss=True,
            cuts_layers=family not in _MIXTURES,
        ),
        tied=tied,
        buffer_bytes=tables * (family in _WITH_TABLES),
        uncounted=["the layers that predict further tokens"] * bool(config.get("num_nextn_predict_layers")),
    )


def _attention(config: Config, hidden: int, heads: int, head: int, key: int) -> list[Weight]:
    family = config["model_type"]
    has_bias = bool(config.get("attention_bias") or config.get("use_bias"))
    query_bias = has_bias or family in ("qwen2", "qwen2_moe")
    sizes = [heads * head + 2 * key] if family in _FUSED else [heads * head, key, key]
    found = [weight for size in sizes for weight in linear(hidden, size, bias=query_bias)]
    found += linear(heads * head, hidden, bias=has_bias and not family.startswith("glm"))
    found += vectors(head, head) * (family.startswith("qwen3") or bool(config.get("use_qk_norm")))
    return found + vectors(heads) * (family == "gpt_oss")


def _latent_attention(config: Config, hidden: int, heads: int) -> list[Weight]:
    plain, rotary, value = (number(config, name) for name in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    query, key_rank = heads * (plain + rotary), number(config, "kv_lora_rank")
    if rank := _if_any(config, "q_lora_rank"):
        found = [*linear(hidden, rank), *vectors(rank), *linear(rank, query)]
    else:
        found = linear(hidden, query)
    found += [*linear(hidden, key_rank + rotary), *vectors(key_rank), *linear(key_rank, heads * (plain + value))]
    return found + linear(heads * value, hidden)


def _feed_forward(config: Config, hidden: int, inner: int | None = None, use: float = 1) -> list[Weight]:
    inner = inner or number(config, "intermediate_size")
    bias = bool(config.get("mlp_bias") or config.get("use_bias"))
    parts = 1 if config["model_type"] in _FUSED else 2
    return linear(hidden, 2 * inner // parts, bias=bias, use=use) * parts + linear(inner, hidden, bias=bias, use=use)


def _has_experts(config: Config, index: int) -> bool:
    if config["model_type"] not in _MIXTURES:
        return False
    first, dense = _if_any(config, "first_k_dense_replace", "moe_layer_start_index"), config.get("mlp_only_layers")
    every = _if_any(config, "decoder_sparse_step", "moe_layer_interval") or 1
    return not (index < first or (index + 1) % every or (isinstance(dense, list) and index in dense[: limits.LAYERS]))


def _experts(config: Config, hidden: int, layers: int) -> list[Weight]:
    count, inner = number(config, *_EXPERTS), number(config, "moe_intermediate_size", "intermediate_size")
    use = number(config, "num_experts_per_tok", "moe_k") / count
    limits.check(3 * count * layers, limits.TENSORS, "matrices of experts")
    if config["model_type"] == "gpt_oss":  # one tensor holds a matrix of every expert
        shapes = (count, hidden, 2 * inner), (count, inner, hidden)
        stacked = [Weight(shape, use, may_round=True, is_of_experts=True) for shape in shapes]
        biases = Weight((count, 2 * inner)), Weight((count, hidden))
        return [Weight((hidden, count), use=1), *vectors(count), *stacked, *biases]
    found = [Weight((hidden, count), use=1)]
    expert = [weight._replace(is_of_experts=True) for weight in _feed_forward(config, hidden, inner, use)]
    found += [weight for index in range(count) for weight in block(index, expert)]
    found += vectors(count) * (config.get("topk_method") == "noaux_tc" or config["model_type"] == "ernie4_5_moe")
    if shared := _if_any(config, "shared_expert_intermediate_size"):
        return [*found, *_feed_forward(config, hidden, shared), Weight((hidden, 1), use=1)]
    shared = _if_any(config, "n_shared_experts", "moe_num_shared_experts")
    return found + (_feed_forward(config, hidden, shared * inner) if shared else [])


def _encoder(config: Config) -> Shape:
    """With the head for sequence classification."""
    hidden, inner = number(config, "hidden_size", "dim"), number(config, "intermediate_size", "hidden_dim")
    tables = [number(config, "vocab_size"), number(config, "max_position_embeddings")]
    if config.get("type_vocab_size"):
        tables.append(number(config, "type_vocab_size"))
    if config.get("use_task_id"):
        tables.append(number(config, "task_type_vocab_size"))
    norm, layers = vectors(hidden, hidden), number(config, "num_hidden_layers", "n_layers", most=limits.LAYERS)
    layer = [*linear(hidden, hidden, bias=True) * 4, *norm]
    layer += [*linear(hidden, inner, bias=True), *linear(inner, hidden, bias=True), *norm]
    names = config.get("id2label")
    labels = number(config, "num_labels", default=len(names) if names and isinstance(names, dict) else 2)
    weights = [Weight((rows, hidden)) for rows in tables] + norm
    weights += [weight for index in range(layers) for weight in block(index, *([one] for one in layer))]
    weights += [Weight((hidden, hidden)), *vectors(hidden), Weight((hidden, labels)), *vectors(labels)]
    heads = number(config, "num_attention_heads", "n_heads", default=max(1, hidden // 64))
    architecture = Architecture(
        layers=layers, hidden=hidden, heads=heads, query=hidden, key=hidden, inner=inner, logits=0, is_decoder=False
    )
    return Shape(config["model_type"], weights, architecture)


def _qwen3_5(config: Config) -> Shape:
    """paddleformers builds it only with paddlefleet. Most of its layers have a gated delta rule for their attention."""
    text, vision = (part if isinstance(part := config.get(name), dict) else {} for name in _PARTS)
    family = "qwen3_moe" if str(config["model_type"]).startswith("qwen3_5_moe") else "qwen3"
    text = {**config, **text, "model_type": family}
    plain, hidden = _decoder(text), number(text, "hidden_size")
    model = plain.architecture
    assert model
    kinds, every = text.get("layer_types"), number(text, "full_attention_interval", default=4)
    if not (isinstance(kinds, list) and len(kinds) == model.layers):
        kinds = [(index + 1) % every or "full_attention" for index in range(model.layers)]
    _, *gated = _attention(text, hidden, model.heads, model.query // model.heads, model.key)
    gated = [*linear(hidden, 2 * model.query), *gated]  # each query comes with a gate
    weights = plain.weights[:1]
    experts = _experts(text, hidden, model.layers) if family == "qwen3_moe" else []
    for index in range(model.layers):
        mixer = gated if kinds[index] == "full_attention" else _delta_rule(text, hidden)
        weights += block(index, mixer, experts or _feed_forward(text, hidden), vectors(hidden, hidden))
    weights += [*plain.weights[-2 + plain.tied :], *(_vision_tower(vision) if vision else [])]
    return replace(
        plain,
        family=config["model_type"],
        weights=weights,
        architecture=replace(model, cuts_loss=False, cuts_layers=False),
        uncounted=[
            GUESSED.format("Llama"),
            "the layers that predict further tokens",
            *[TOWERS_LEFT_OUT] * bool(vision),
        ],
    )


def _delta_rule(config: Config, hidden: int) -> list[Weight]:
    heads, head = number(config, "linear_num_value_heads"), number(config, "linear_value_head_dim")
    mixed = 2 * number(config, "linear_num_key_heads") * number(config, "linear_key_head_dim") + heads * head
    found = [weight for size in (mixed, heads * head, heads, heads) for weight in linear(hidden, size)]
    found += [Weight((mixed, 1, number(config, "linear_conv_kernel_dim"))), *vectors(heads, heads, head)]
    return found + linear(heads * head, hidden)


def _vision_tower(config: Config) -> list[Weight]:
    hidden, inner = number(config, "hidden_size"), number(config, "intermediate_size")
    patch = 3 * number(config, "temporal_patch_size") * number(config, "patch_size") ** 2
    merged = hidden * number(config, "spatial_merge_size") ** 2
    sizes = (hidden, 3 * hidden), (hidden, hidden), (hidden, inner), (inner, hidden)
    layer = [*(linear(*size, bias=True, use=0) for size in sizes), vectors(*[hidden] * 4)]
    found = [Weight((patch, hidden)), *vectors(hidden), Weight((number(config, "num_position_embeddings"), hidden))]
    for index in range(number(config, "depth", most=limits.LAYERS)):
        found += block(("vision", index), *layer)
    outputs = number(config, "out_hidden_size")
    return [*found, *vectors(hidden, hidden, merged, outputs), Weight((merged, merged)), Weight((merged, outputs))]


def _if_any(config: Config, *names: str) -> int:
    return max(number(config, name, default=0, least=0) for name in names)


_MIXTURES = (
    *("mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v2", "deepseek_v3"),
    *("ernie4_5_moe", "glm4_moe", "gpt_oss", "kimi_k2", "minimax_m2"),
)
FAMILIES: dict[str, Callable[[Config], Shape]] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "ernie4_5", *_MIXTURES), _decoder),
    **dict.fromkeys(("bert", "distilbert", "ernie", "roberta", "xlm-roberta"), _encoder),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _qwen3_5),
}
