"""The keys of config.json that only some families have. Each function completes a config that has the common ones."""

from dataclasses import replace

from checkpoints_convert.config import DeltaNet, LayerKind, ModelConfig, Multipliers
from checkpoints_convert.settings import Settings

HYBRID_LAYER_TYPES: dict[str, LayerKind] = {"full_attention": "attention", "linear_attention": "delta_net"}
GRANITE_ATTENTION = ("attention", "full_attention")  # as transformers 4 and 5 write it


def granite(settings: Settings, config: ModelConfig) -> ModelConfig:
    multipliers = Multipliers(
        embedding=settings.positive("embedding_multiplier", 1),
        residual=settings.positive("residual_multiplier", 1),
        attention=settings.positive("attention_multiplier", 1),
        logits=1 / settings.positive("logits_scaling", 1),
    )
    return replace(config, multipliers=multipliers)


def granite4(settings: Settings, config: ModelConfig) -> ModelConfig:
    """Its dense releases share a model_type with those that have Mamba layers and experts."""
    remedy = 'Choose a dense release, which has no "-h-" in its name'
    if not set(settings.texts("layer_types") or ["mamba"]) <= set(GRANITE_ATTENTION):
        raise settings.unsupported("layer_types", "Mamba layers", remedy)
    if settings.get("num_local_experts"):
        raise settings.unsupported("num_local_experts", "Granite's experts", remedy)
    if settings.get("position_embedding_type") != "rope":
        config = replace(config, layers_without_rope=frozenset(range(config.layers)))
    return granite(settings, config)


def internlm3(settings: Settings, config: ModelConfig) -> ModelConfig:
    return replace(config, qkv_bias=settings.flag("qkv_bias"))


def smollm3(settings: Settings, config: ModelConfig) -> ModelConfig:
    rotates = settings.get("no_rope_layers")  # Despite the name, 1 marks a layer with RoPE.
    if rotates is None:
        interval = settings.count("no_rope_layer_interval", 4)
        return replace(config, layers_without_rope=frozenset(range(interval - 1, config.layers, interval)))
    if not isinstance(rotates, list) or len(rotates) < config.layers or any(flag not in (0, 1) for flag in rotates):
        raise settings.invalid("no_rope_layers", f"a list with a 0 or a 1 for each of the {config.layers} layers")
    return replace(config, layers_without_rope=frozenset(i for i in range(config.layers) if not rotates[i]))


def qwen_hybrid(settings: Settings, config: ModelConfig) -> ModelConfig:
    if not settings.flag("attn_output_gate", True):
        raise settings.unsupported("attn_output_gate", "a hybrid whose attention has no gate")
    if settings.text("output_gate_type", "swish") not in ("silu", "swish"):
        raise settings.unsupported("output_gate_type", "a gate other than silu on Gated DeltaNet")
    if config.experts:
        shared_size = settings.count("shared_expert_intermediate_size")
        config = replace(config, experts=replace(config.experts, shared_size=shared_size))
    pattern = _layer_pattern(settings, config.layers)
    return replace(
        config,
        layer_pattern=pattern,
        delta_net=_delta_net(settings) if "delta_net" in pattern else None,
        gated_attention=True,
        zero_centred_norms=True,
        has_mtp=bool(settings.get("mtp_num_hidden_layers")),
    )


def qwen3_5_moe(settings: Settings, config: ModelConfig) -> ModelConfig:
    """Its router always normalises, whatever norm_topk_prob says."""
    assert config.experts is not None
    return qwen_hybrid(settings, replace(config, experts=replace(config.experts, normalize=True)))


def _layer_pattern(settings: Settings, layers: int) -> tuple[LayerKind, ...]:
    """The shortest that repeats to give every layer's kind."""
    pattern: tuple[LayerKind, ...]
    if settings.get("layer_types") is None:
        key = "num_hidden_layers"
        interval = min(settings.count("full_attention_interval", 4), layers + 1)
        pattern = tuple("attention" if index == interval - 1 else "delta_net" for index in range(interval))
    else:
        key = "layer_types"
        kinds = tuple(HYBRID_LAYER_TYPES[name] for name in settings.texts(key))
        if len(kinds) != layers:
            raise settings.invalid(key, f"a list with an entry for each of the {layers} layers")
        periods = (period for period in range(1, layers + 1) if layers % period == 0)
        pattern = next(kinds[:period] for period in periods if kinds[:period] * (layers // period) == kinds)
    if pattern[(layers - 1) % len(pattern)] != "attention":
        raise settings.unsupported(key, "a hybrid whose last layer is not attention", "Choose a model that ends in one")
    return pattern


def _delta_net(settings: Settings) -> DeltaNet:
    sizes = DeltaNet(
        key_heads=settings.count("linear_num_key_heads", 16),
        value_heads=settings.count("linear_num_value_heads", 32),
        key_dim=settings.count("linear_key_head_dim", 128),
        value_dim=settings.count("linear_value_head_dim", 128),
        conv_size=settings.count("linear_conv_kernel_dim", 4),
    )
    if sizes.value_heads % sizes.key_heads:
        raise settings.invalid("linear_num_key_heads", f"a divisor of linear_num_value_heads, {sizes.value_heads}")
    return sizes
