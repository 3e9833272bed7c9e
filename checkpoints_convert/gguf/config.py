"""A GGUF file's metadata, as config.json and generation_config.json would give it."""

from pathlib import Path
from typing import Any

from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.gguf.file import GGUFFile, open_file
from checkpoints_convert.gguf.rope import read_scaling
from checkpoints_convert.gguf.vocabulary import end_token_ids
from checkpoints_convert.settings import Settings

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"

_FAMILIES = {"internlm2": "internlm2", "llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe"}
_HYBRIDS = ("qwen35", "qwen35moe", "qwen3next")
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# Keys that ask for something that is not implemented, if they are set at all.
_UNSUPPORTED = {
    "attention.clamp_kqv": "clamped queries, keys and values",
    "attention.max_alibi_bias": "ALiBi",
    "attention.scale": "a scale of its own on attention",
    "attn_logit_softcapping": "capped attention logits",
    "embedding_scale": "a scaled embedding",
    "final_logit_softcapping": "capped logits",
    "logit_scale": "scaled logits",
    "pooling_type": "a model that does not generate text",
    "residual_scale": "scaled residuals",
}


def config_settings(file: GGUFFile) -> Settings:
    metadata = file.metadata
    architecture = _architecture(metadata)
    prefix = f"{architecture}."
    hidden_size = metadata.count(prefix + "embedding_length")
    heads = metadata.count(prefix + "attention.head_count")
    head_dim = metadata.count(prefix + "attention.key_length", hidden_size // heads)
    theta = metadata.positive(prefix + "rope.freq_base", 1e4)
    _refuse_what_is_not_implemented(metadata, prefix, head_dim)
    values = {
        "model_type": _FAMILIES[architecture],
        "vocab_size": _vocab_size(file),
        "hidden_size": hidden_size,
        "num_hidden_layers": metadata.count(prefix + "block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": metadata.count(prefix + "attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": metadata.positive(prefix + "attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": metadata.count(prefix + "context_length"),
        "rope_theta": theta,
        "rope_scaling": read_scaling(file, architecture, theta, head_dim),
        "tie_word_embeddings": HEAD not in file.tensors,
        "bias": False,  # InternLM2's default is true. A bias in the file is refused as an unused tensor.
        "dtype": _dtype(file),
    }
    return Settings(metadata.source, values | _mlp_settings(metadata, architecture))


def generation_settings(path: Path) -> Settings:
    metadata = open_file(path).metadata
    values: dict[str, Any] = {"eos_token_id": end_token_ids(metadata)}
    for key, name in _SAMPLING_KEYS.items():
        if (value := metadata.get(f"general.sampling.{key}")) is not None:
            values[name] = value
    return Settings(metadata.source, values)


def _architecture(metadata: Settings) -> str:
    if metadata.text("general.type", "model") != "model":
        raise metadata.unsupported("general.type", "a GGUF file that is not a whole model", "Give the model's file")
    name = metadata.text("general.architecture")
    if name in _HYBRIDS:
        remedy = "Choose the model's AWQ, GPTQ or FP8 release, or its plain one with --quantization=int4"
        raise metadata.unsupported("general.architecture", f"the hybrid {name} architecture in GGUF", remedy)
    if name not in _FAMILIES:
        remedy = f"Choose one of {', '.join(_FAMILIES)}"
        raise metadata.unsupported("general.architecture", f"the {name} architecture", remedy)
    return name


def _vocab_size(file: GGUFFile) -> int:
    if EMBEDDING not in file.tensors:
        raise CheckpointError(f"{file.path} lacks the tensor {EMBEDDING}. Download the model again.")
    return file.tensors[EMBEDDING].shape[0]


def _dtype(file: GGUFFile) -> str:
    """Of the activations. A quantised file does not say what its model was trained in, and bfloat16 cannot overflow."""
    types = {tensor.type for tensor in file.tensors.values()}
    if types == {"F32"}:
        return "float32"
    return "float16" if types <= {"F32", "F16"} else "bfloat16"


def _mlp_settings(metadata: Settings, architecture: str) -> dict[str, Any]:
    prefix = f"{architecture}."
    if architecture != "qwen3moe":
        if metadata.get(prefix + "expert_count"):
            raise metadata.unsupported(prefix + "expert_count", f"experts in the {architecture} architecture")
        return {"intermediate_size": metadata.count(prefix + "feed_forward_length")}
    return {
        "moe_intermediate_size": metadata.count(prefix + "expert_feed_forward_length"),
        "num_experts": metadata.count(prefix + "expert_count"),
        "num_experts_per_tok": metadata.count(prefix + "expert_used_count"),
        "norm_topk_prob": metadata.flag(prefix + "expert_weights_norm", True),
    }


def _refuse_what_is_not_implemented(metadata: Settings, prefix: str, head_dim: int) -> None:
    for key, feature in _UNSUPPORTED.items():
        if metadata.get(prefix + key):
            raise metadata.unsupported(prefix + key, feature)
    if not metadata.flag(key := prefix + "attention.causal", True):
        raise metadata.unsupported(key, "bidirectional attention")
    if metadata.count(key := prefix + "attention.value_length", head_dim) != head_dim:
        raise metadata.unsupported(key, "values of another size than the keys")
    if metadata.count(key := prefix + "rope.dimension_count", head_dim) != head_dim:
        raise metadata.unsupported(key, "RoPE on only a part of each head")
    key = prefix + "attention.sliding_window"
    if metadata.get(key) and metadata.count(key) < metadata.count(prefix + "context_length"):
        raise metadata.unsupported(key, "a sliding window")
