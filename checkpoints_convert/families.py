"""How the supported families differ: their tensor names, their defaults and the settings that only they have."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from checkpoints_convert import family_settings
from checkpoints_convert.config import ModelConfig
from checkpoints_convert.settings import Settings


@dataclass(frozen=True)
class Fused:
    """A stored matrix that holds several of ours: runs of rows, each with an equal share of every part in turn."""

    name: str
    parts: tuple[str, ...]
    runs: Callable[[ModelConfig], int] = lambda config: 1

    def by_part(self) -> dict[str, "Fused"]:
        return dict.fromkeys(self.parts, self)


Names = Mapping[str, str | Fused]  # from our names to the checkpoint's, which follow "model.layers.N."


def _key_heads(config: ModelConfig) -> int:
    assert config.delta_net is not None
    return config.delta_net.key_heads


_LLAMA_SHARED = {
    "embedding": "model.embed_tokens.weight",
    "final_norm": "model.norm.weight",
    "head": "lm_head.weight",
}
_LLAMA_LAYER: Names = {
    "attention_norm": "input_layernorm.weight",
    "mlp_norm": "post_attention_layernorm.weight",
    **{name: f"self_attn.{name}_proj.weight" for name in "qkvo"},
    **{f"{name}_bias": f"self_attn.{name}_proj.bias" for name in "qkv"},
    **{f"{name}_norm": f"self_attn.{name}_norm.weight" for name in "qk"},
    **{name: f"mlp.{name}_proj.weight" for name in ("gate", "up", "down")},
    "router": "mlp.gate.weight",
}
_INTERNLM2_SHARED = {
    "embedding": "model.tok_embeddings.weight",
    "final_norm": "model.norm.weight",
    "head": "output.weight",
}
_INTERNLM2_LAYER: Names = {
    "attention_norm": "attention_norm.weight",
    "mlp_norm": "ffn_norm.weight",
    **Fused("attention.wqkv.weight", ("q", "k", "v"), lambda config: config.kv_heads).by_part(),
    "o": "attention.wo.weight",
    "gate": "feed_forward.w1.weight",
    "up": "feed_forward.w3.weight",
    "down": "feed_forward.w2.weight",
}
_GRANITE4_LAYER: Names = {
    **_LLAMA_LAYER,
    **Fused("shared_mlp.input_linear.weight", ("gate", "up")).by_part(),
    "down": "shared_mlp.output_linear.weight",
}
_HYBRID_LAYER: Names = {
    **_LLAMA_LAYER,
    **Fused("self_attn.q_proj.weight", ("q", "q_gate"), lambda config: config.query_heads).by_part(),
    **{f"shared_{name}": f"mlp.shared_expert.{name}_proj.weight" for name in ("gate", "up", "down")},
    "shared_router": "mlp.shared_expert_gate.weight",
}
_QWEN3_5_DELTA_NET: Names = {
    **Fused("linear_attn.in_proj_qkv.weight", ("q", "k", "v")).by_part(),
    **{name: f"linear_attn.in_proj_{name}.weight" for name in "zab"},
    "conv": "linear_attn.conv1d.weight",
    "a_log": "linear_attn.A_log",
    "dt_bias": "linear_attn.dt_bias",
    "delta_norm": "linear_attn.norm.weight",
    "o": "linear_attn.out_proj.weight",
}
_NEXT_DELTA_NET: Names = {
    **_QWEN3_5_DELTA_NET,
    **Fused("linear_attn.in_proj_qkvz.weight", ("q", "k", "v", "z"), _key_heads).by_part(),
    **Fused("linear_attn.in_proj_ba.weight", ("b", "a"), _key_heads).by_part(),
}


@dataclass(frozen=True)
class Family:
    shared_names: Mapping[str, str] = field(default_factory=lambda: _LLAMA_SHARED)
    layer_names: Names = field(default_factory=lambda: _LLAMA_LAYER)
    delta_net_names: Names = field(default_factory=dict)  # what a recurrent layer has in place of attention
    qk_norm: bool = False
    qkv_bias: bool = False
    experts: bool = False
    mlp_size_key: str = "intermediate_size"
    # Who keeps to `sliding_window` in the reference code: only its cache, every layer, or as `use_sliding_window` says.
    window: Literal["cache", "always", "switched"] = "cache"
    layer_types: tuple[str, ...] = ("full_attention",)  # what that key may list
    nested: bool = False  # whether the settings lie in text_config, beside those of a vision tower
    # What the family's reference code assumes for keys that config.json leaves out.
    defaults: Mapping[str, float | bool] = field(default_factory=dict)
    read_own: Callable[[Settings, ModelConfig], ModelConfig] = lambda settings, config: config


_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096}
_QWEN3_5 = Family(
    layer_names=_HYBRID_LAYER,
    delta_net_names=_QWEN3_5_DELTA_NET,
    qk_norm=True,
    window="switched",
    layer_types=tuple(family_settings.HYBRID_LAYER_TYPES),
    defaults={"max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25},
    read_own=family_settings.qwen_hybrid,
)
_QWEN3_5_MOE = replace(_QWEN3_5, experts=True, read_own=family_settings.qwen3_5_moe)

FAMILIES = {
    "granite": Family(defaults={"max_position_embeddings": 2048}, read_own=family_settings.granite),
    "granitemoehybrid": Family(
        layer_names=_GRANITE4_LAYER,
        mlp_size_key="shared_intermediate_size",
        layer_types=(*family_settings.GRANITE_ATTENTION, "mamba", "linear_attention"),
        defaults={"max_position_embeddings": 2048, "num_local_experts": 8},
        read_own=family_settings.granite4,
    ),
    "internlm2": Family(_INTERNLM2_SHARED, _INTERNLM2_LAYER, defaults={"max_position_embeddings": 2048, "bias": True}),
    "internlm3": Family(defaults={"max_position_embeddings": 32768}, read_own=family_settings.internlm3),
    "llama": Family(defaults={"max_position_embeddings": 2048}),
    "mistral": Family(
        window="always", defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
    ),
    "qwen2": Family(qkv_bias=True, window="switched", defaults=_QWEN | {"max_window_layers": 28}),
    "qwen3": Family(qk_norm=True, window="switched", defaults=_QWEN | {"max_window_layers": 28, "head_dim": 128}),
    "qwen3_5": replace(_QWEN3_5, nested=True),
    "qwen3_5_moe": replace(_QWEN3_5_MOE, nested=True),
    "qwen3_5_moe_text": _QWEN3_5_MOE,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_moe": Family(qk_norm=True, experts=True, window="switched", defaults=_QWEN),
    "qwen3_next": replace(
        _QWEN3_5,
        delta_net_names=_NEXT_DELTA_NET,
        experts=True,
        # Its releases have an MTP head, which their configs do not mention.
        defaults={**_QWEN3_5.defaults, "norm_topk_prob": True, "mtp_num_hidden_layers": 1},
    ),
    "smollm3": Family(
        window="switched",
        defaults={"max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": True},
        read_own=family_settings.smollm3,
    ),
}
