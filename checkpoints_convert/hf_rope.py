"""Hugging Face's RoPE settings: reading them, and writing those that reach a longer context."""

import json
import math
from collections.abc import Mapping
from typing import Any

from checkpoints_convert.config import ModelConfig, Rope
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.settings import Settings

_ORIGINAL = "original_max_position_embeddings"
# For text, the three positions of multimodal RoPE are equal, so its keys change nothing.
_COMMON_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_KEYS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor", _ORIGINAL, "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    "llama3": ("factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"),
}


def read_rope(config: Settings, override: Mapping[str, Any] | None) -> tuple[Rope, int]:
    """The RoPE of a config.json, and the context length that goes with it."""
    sources = _sources(config, override)
    scaling = sources[0]
    theta = next((source.positive("rope_theta") for source in sources if source.get("rope_theta") is not None), 1e4)
    positions = config.count("max_position_embeddings")

    kind = _kind(scaling)
    if kind == "default":
        return Rope(theta), positions
    if kind == "linear":
        rope = Rope(theta, "linear", _factor(scaling))
        return rope, int(rope.factor * positions)
    if kind == "dynamic":
        return Rope(theta, "dynamic", _factor(scaling), positions), positions
    # transformers prefers the length at the top of config.json. The option replaces both.
    first, second = (config, scaling) if override is None else (scaling, config)
    original = first.count(_ORIGINAL, second.count(_ORIGINAL, positions))
    if kind == "llama3":
        return _llama3(scaling, theta, original), positions
    rope = _yarn(scaling, theta, original, positions)
    return rope, int(rope.factor * original)


def read_rotary_share(
    config: Settings, override: Mapping[str, Any] | None, head_dim: int, may_be_partial: bool
) -> float:
    key = "partial_rotary_factor"
    sources = [source for source in _sources(config, override) if source.get(key) is not None]
    for source in sources:
        share = source.positive(key)
        if share != 1 and not may_be_partial:
            raise source.unsupported(key, "RoPE on only a part of each head")
        if share > 1 or int(share * head_dim) not in range(2, head_dim + 1, 2):
            raise source.invalid(key, f"at most 1, and leave an even number of the {head_dim} dimensions of a head")
    return sources[0].positive(key) if sources else 1.0


def context_remedy(config: ModelConfig, tokens: int) -> str:
    """A sentence with the flags that admit a request of `tokens` tokens, prompt and output together."""
    if tokens <= config.longest_context:
        return f"Pass --max_context={tokens} or more, up to {config.longest_context}."
    rope = config.rope
    if rope.kind in ("linear", "llama3"):
        # Other scaling would replace the one that the model was trained with.
        return f"No flag takes this model past {config.longest_context} tokens: shorten the request."
    original = rope.original_length or config.context_length
    if rope.kind == "default" and config.family.startswith("qwen3") and original == 40960:
        original = 32768  # Qwen3's config adds 8,192 positions for output to the length that it was trained on.
    factor = float(math.ceil(tokens / original))
    if rope.kind == "dynamic":
        scaling = {"rope_type": "dynamic", "factor": factor}
    else:
        scaling = {"rope_type": "yarn", "factor": factor, _ORIGINAL: original}
    return (
        f"Pass --rope_scaling='{json.dumps(scaling)}' --max_context={tokens}, "
        f"which stretches the model past the {original} tokens it was trained on and may lower its quality."
    )


def _sources(config: Settings, override: Mapping[str, Any] | None) -> tuple[Settings, ...]:
    """The places that may hold a setting of RoPE, in order of precedence. The first has the scaling."""
    # transformers 4 writes rope_scaling and 5 rope_parameters. Users add the former to either, and it wins.
    stored = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    scaling = stored if override is None else _checked_override(override)
    return scaling, stored, config.section("rope_parameters"), config


def _checked_override(override: Mapping[str, Any]) -> Settings:
    if not isinstance(override, Mapping):
        example = '{"rope_type": "yarn", "factor": 4.0}'
        raise CheckpointError(f"rope_scaling is {override!r}. It must be a JSON object, such as {example}.")
    scaling = Settings("the rope_scaling option", override)
    # A file may carry keys that transformers ignores too, but here an unknown key is a typing mistake.
    known = _KEYS[kind := _kind(scaling)]
    for key in override:
        if key not in known + _COMMON_KEYS:
            raise scaling.unsupported(key, f"{key} in {kind} RoPE", f"Its keys are {', '.join(('rope_type', *known))}")
    return scaling


def _kind(scaling: Settings) -> str:
    key = "type" if scaling.get("type") and not scaling.get("rope_type") else "rope_type"
    unscaled = scaling.values.keys() <= set(_COMMON_KEYS)
    kind = scaling.get(key, "default" if unscaled else None)
    if not isinstance(kind, str):
        raise scaling.invalid(key, f"one of {', '.join(_KEYS)}")
    if kind not in _KEYS:
        raise scaling.unsupported(key, f"{kind} RoPE", f"The supported kinds are {', '.join(_KEYS)}")
    return kind


def _factor(scaling: Settings, default: float | None = None) -> float:
    factor = scaling.positive("factor", default)
    if factor < 1:
        raise scaling.invalid("factor", "at least 1")
    return factor


def _llama3(scaling: Settings, theta: float, original: int) -> Rope:
    low, high = scaling.positive("low_freq_factor"), scaling.positive("high_freq_factor")
    if high <= low:
        raise scaling.invalid("high_freq_factor", f"above low_freq_factor, {low}")
    return Rope(theta, "llama3", _factor(scaling), original, low_freq_factor=low, high_freq_factor=high)


def _yarn(scaling: Settings, theta: float, original: int, positions: int) -> Rope:
    # An explicit null asks for the ratio of the two lengths.
    factor = _factor(scaling, positions / original if "factor" in scaling.values else None)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(factor)

    attention_factor = magnitude(1)
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        attention_factor = magnitude(scaling.positive("mscale")) / magnitude(scaling.positive("mscale_all_dim"))
    return Rope(
        theta,
        "yarn",
        factor,
        original,
        attention_factor=scaling.positive("attention_factor", attention_factor),
        beta_fast=scaling.positive("beta_fast", 32),
        beta_slow=scaling.positive("beta_slow", 1),
        truncate=scaling.flag("truncate", True),
    )
