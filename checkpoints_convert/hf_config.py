"""Reads Hugging Face's config.json, as transformers 4 and 5 write it."""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from checkpoints_convert.config import DTYPES, Experts, ModelConfig
from checkpoints_convert.converted import as_stored, is_converted
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.families import FAMILIES, Family
from checkpoints_convert.hf_layout import Layout, holds_mtp
from checkpoints_convert.hf_rope import read_rope, read_rotary_share
from checkpoints_convert.quantised.formats import declared_schemes, read_format
from checkpoints_convert.settings import Settings

CONFIG_FILE = "config.json"
ADAPTER_FILE = "adapter_config.json"
TEXT_KEY = "text_config"
_GENERATORS = ("ForCausalLM", "ForConditionalGeneration")  # how the names of their classes end

# Keys that ask for something that is not implemented, if they are set at all.
_UNSUPPORTED = {
    "attention_chunk_size": "chunked attention",
    "configuration_files": "a config for each release of transformers",
    "dual_chunk_attention_config": "dual chunk attention",
    "kv_sharing_modes": "layers that share their KV",
    "per_layer_config": "settings that differ between layers",
}


def read_config(
    folder: str | os.PathLike[str],
    rope_scaling: Mapping[str, Any] | None = None,
    tensor_names: Collection[str] | None = None,
) -> ModelConfig:
    """The model in `folder`, with the schemes that its settings or its manifest promise. No weights are read.

    `rope_scaling` is Hugging Face's JSON, and replaces the file's.
    """
    settings = read_settings(Path(folder))
    config = parse_config(settings, rope_scaling)
    if is_converted(Path(folder)):
        return as_stored(Path(folder), config)
    if tensor_names is not None:
        config = replace(config, has_mtp=holds_mtp(config, tensor_names))
    stored_as = read_format(Path(folder), settings, config.dtype)
    if stored_as is None:
        return config
    return replace(config, schemes=declared_schemes(stored_as, Layout.of(config, tensor_names), tensor_names))


def read_settings(folder: Path) -> Settings:
    """Those of config.json, with any that lie in text_config brought to the top."""
    if (folder / CONFIG_FILE).exists():
        return _flattened(Settings.read(folder / CONFIG_FILE))
    if (folder / ADAPTER_FILE).exists():
        raise CheckpointError(
            f"{folder} holds an adapter, not a model. "
            f"Merge it with `specstream convert --model=BASE_MODEL --adapter={folder} --output=DIR`."
        )
    inner = sorted([*folder.glob(f"*/{CONFIG_FILE}"), *folder.glob(f"snapshots/*/{CONFIG_FILE}")])
    remedy = f"Did you mean {inner[-1].parent}?" if inner else "Give a Hugging Face model or a converted checkpoint."
    raise CheckpointError(f"{folder} has no {CONFIG_FILE}. {remedy}")


def _flattened(settings: Settings) -> Settings:
    family = FAMILIES.get(str(settings.get("model_type")))
    if family is None or not family.nested:
        return settings
    outer = {key: value for key, value in settings.values.items() if value is not None}
    return Settings(settings.source, {**settings.section(TEXT_KEY).values, **outer})


def parse_config(settings: Settings, rope_scaling: Mapping[str, Any] | None = None) -> ModelConfig:
    name = settings.text("model_type")
    if name not in FAMILIES:
        raise settings.unsupported("model_type", f"the {name} family", f"Choose one of {', '.join(FAMILIES)}")
    family = FAMILIES[name]
    settings = Settings(settings.source, {**family.defaults, **settings.values})
    _refuse_what_is_not_implemented(settings, family)

    hidden_size, query_heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    kv_heads = settings.count("num_key_value_heads", query_heads)
    if query_heads % kv_heads:
        raise settings.invalid("num_key_value_heads", f"a divisor of num_attention_heads, {query_heads}")
    head_dim = settings.count("head_dim", hidden_size // query_heads)
    if head_dim % 2:
        raise settings.invalid("head_dim", f"even, not {head_dim}, because RoPE rotates pairs")
    rope, context_length = read_rope(settings, rope_scaling)
    rotary_share = read_rotary_share(settings, rope_scaling, head_dim, "partial_rotary_factor" in family.defaults)
    config = ModelConfig(
        family=name,
        vocab_size=settings.count("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=settings.count("moe_intermediate_size" if family.experts else family.mlp_size_key),
        layers=settings.count("num_hidden_layers"),
        query_heads=query_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=settings.positive("rms_norm_eps", 1e-6),
        rope=rope,
        context_length=context_length,
        dtype=declared_dtype(settings) or "float32",
        tied_embeddings=settings.flag("tie_word_embeddings"),
        qk_norm=family.qk_norm,
        qkv_bias=family.qkv_bias,
        experts=_read_experts(settings) if family.experts else None,
        rotary_share=rotary_share,
    )
    _refuse_sliding_window(settings, family, config.longest_context)
    return family.read_own(settings, config)


def declared_dtype(settings: Settings) -> str | None:
    for key in ("dtype", "torch_dtype"):
        if settings.get(key, "auto") != "auto":
            dtype = settings.text(key).removeprefix("torch.")
            if dtype not in DTYPES:
                raise settings.unsupported(key, f"{dtype} weights", f"Choose a model in {', '.join(DTYPES)}")
            return dtype
    return None


def _read_experts(settings: Settings) -> Experts:
    if settings.get("mlp_only_layers"):
        raise settings.unsupported("mlp_only_layers", "dense layers among the expert layers")
    if settings.count("decoder_sparse_step", 1) != 1:
        raise settings.unsupported("decoder_sparse_step", "dense layers among the expert layers")
    count = settings.count("num_local_experts" if settings.get("num_local_experts") else "num_experts")
    per_token = settings.count("num_experts_per_tok")
    if per_token > count:
        raise settings.invalid("num_experts_per_tok", f"at most the number of experts, {count}")
    return Experts(count, per_token, normalize=settings.flag("norm_topk_prob"))


def _refuse_what_is_not_implemented(settings: Settings, family: Family) -> None:
    architectures = settings.get("architectures", [])
    if not isinstance(architectures, list):
        raise settings.invalid("architectures", "a list")
    if architectures and not any(str(name).endswith(_GENERATORS) for name in architectures):
        raise settings.unsupported("architectures", "a model that does not generate text", "Choose a ...ForCausalLM")
    if settings.text("hidden_act", "silu") not in ("silu", "swish"):
        raise settings.unsupported("hidden_act", "an activation other than silu")
    # Both `attention_bias` and InternLM2's `bias` put one on the output projection too.
    for key in ("mlp_bias",) if family.qkv_bias else ("attention_bias", "bias", "mlp_bias"):
        if settings.flag(key):
            raise settings.unsupported(key, "a bias on the attention's output or in the MLP")
    if not settings.flag("is_causal", True):
        raise settings.unsupported("is_causal", "bidirectional attention")
    if settings.flag("rope_interleaved"):
        raise settings.unsupported("rope_interleaved", "interleaved RoPE")
    for key, feature in _UNSUPPORTED.items():
        if settings.get(key):
            raise settings.unsupported(key, feature)


def _refuse_sliding_window(settings: Settings, family: Family, longest_context: int) -> None:
    kinds = settings.get("layer_types")
    if kinds is not None and not isinstance(kinds, list):
        raise settings.invalid("layer_types", "a list")
    if others := [kind for kind in kinds or () if kind not in family.layer_types]:
        raise settings.unsupported("layer_types", f"layers of {others[0]}")
    if family.window == "always":
        if settings.count("sliding_window", longest_context) < longest_context:
            remedy = "Choose a release whose sliding_window is null, such as Mistral 7B from v0.2 on"
            raise settings.unsupported("sliding_window", "a sliding window shorter than the context", remedy)
        return
    if family.window == "cache" and kinds is None:
        # The family's attention knows no window, but transformers' cache keeps to one all the same.
        if settings.count("sliding_window", longest_context) < longest_context:
            raise settings.unsupported("sliding_window", "a sliding window", "Remove the key to attend to all tokens")
        return
    if not (settings.flag("use_sliding_window") and settings.get("sliding_window")):
        return
    # Qwen3-MoE slides in every layer. The dense Qwens follow layer_types, or else slide from max_window_layers on.
    full_layers = settings.count("max_window_layers") if settings.get("max_window_layers") else 0
    if family.experts or (kinds is None and full_layers < settings.count("num_hidden_layers")):
        raise settings.unsupported("use_sliding_window", "a sliding window")
