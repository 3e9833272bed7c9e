"""OpenAI's `reasoning_effort` and `verbosity`, as a chat template's variables."""

from collections.abc import Mapping, Sequence
from typing import Any

from specstream_jax.core import checks

EFFORT = "reasoning_effort"
LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_VERBOSITIES = ("low", "medium", "high")


def with_effort(template_kwargs: Any, effort: Any) -> Any:
    """Variables that are given by name come first. A template passes over those that it does not know."""
    if effort is None:
        return template_kwargs
    checks.choice(EFFORT, effort, LEVELS)
    if not isinstance(template_kwargs, Mapping | None):
        return template_kwargs  # for the template to refuse
    return {EFFORT: effort, "enable_thinking": effort != "none", **(template_kwargs or {})}


def with_verbosity(template_kwargs: Any, verbosity: Any) -> Any:
    """OpenAI's hint at an answer's length, as a variable. A template that does not know it passes over it."""
    if verbosity is None:
        return template_kwargs
    checks.choice("verbosity", verbosity, _VERBOSITIES)
    if not isinstance(template_kwargs, Mapping | None):
        return template_kwargs  # for the template to refuse
    return {"verbosity": verbosity, **(template_kwargs or {})}


def nearest_level(effort: str, taken: Sequence[str]) -> str:
    """Of two that are as near, the higher: Qwen3.8 has `medium` and `xhigh`, and `high` asks for more than medium."""
    return min(reversed(taken), key=lambda level: abs(LEVELS.index(level) - LEVELS.index(effort)))
