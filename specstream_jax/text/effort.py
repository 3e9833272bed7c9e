"""OpenAI's `reasoning_effort`, as a chat template's variables."""

from collections.abc import Mapping, Sequence
from typing import Any

from specstream_jax.core import checks

EFFORT = "reasoning_effort"
LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def with_effort(template_kwargs: Any, effort: Any) -> Any:
    """Variables that are given by name come first. A template passes over those that it does not know."""
    if effort is None:
        return template_kwargs
    if effort not in LEVELS:
        raise checks.invalid(EFFORT, effort, f"one of {', '.join(LEVELS)}")
    if not isinstance(template_kwargs, Mapping | None):
        return template_kwargs  # for the template to refuse
    return {EFFORT: effort, "enable_thinking": effort != "none", **(template_kwargs or {})}


def nearest_level(effort: str, taken: Sequence[str]) -> str:
    """Of two that are as near, the higher: Qwen3.8 has `medium` and `xhigh`, and `high` asks for more than medium."""
    return min(reversed(taken), key=lambda level: abs(LEVELS.index(level) - LEVELS.index(effort)))
