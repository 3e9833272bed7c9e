"""The fields of a body that make its prompt, and /v1/messages/count_tokens."""

from collections.abc import Collection
from typing import Any

from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core import checks
from specstream_jax.protocols import fields
from specstream_jax.protocols.anthropic.history import chat_messages
from specstream_jax.protocols.anthropic.tools import read_rule, read_tools
from specstream_jax.protocols.conversation import Conversation
from specstream_jax.protocols.json_text import Json
from specstream_jax.text.effort import EFFORT, LEVELS

_OF_PROMPT = (
    "model",
    "system",
    "messages",
    "tools",
    "tool_choice",
    "thinking",
    "output_config",
    "chat_template_kwargs",
)
# These steer Anthropic's billing, routing and caching. For the last two, a reply that reports no edits and no
# verdicts tells the client that none were made.
_PASSED_OVER = (
    *("anthropic_beta", "anthropic_version", "betas", "billing_policy", "cache_control", "diagnostics"),
    *("fallback_credit_token", "fallbacks", "inference_geo", "server_timeout_minutes", "speed"),
    *("user_profile_id", "workspace_id", "context_management", "safeguards"),
)
_THINKING = ("enabled", "adaptive", "between_tools", "disabled")


def read_fields(body: Json, more: Collection[str], needed: Collection[str] = ()) -> Json:
    return fields.read(body | dict.fromkeys(_PASSED_OVER), (*_OF_PROMPT, *more), ["messages", *needed])


def read_conversation(given: Json) -> Conversation:
    tools = read_tools(given.get("tools"))
    messages = chat_messages(given.get("system"), given["messages"])
    if tools.hosted and not tools.functions:
        # As in Claude Code's request for a web search, whose results the model would make up.
        note = f"These tools are not available here: {', '.join(tools.hosted)}. If the task needs them, say so."
        messages.insert(0, {"role": "system", "content": note})
    return Conversation(
        messages,
        tools.functions or None,
        read_rule(tools, given.get("tool_choice")),
        _template_variables(given),
        continue_final_message=bool(messages) and messages[-1]["role"] == "assistant",
    )


def as_chat(body: Json) -> Json:
    """The prompt alone, without what changes from turn to turn, such as the place of cache_control."""
    messages = chat_messages(body.get("system"), body.get("messages"))
    return {"tools": read_tools(body.get("tools")).functions, "messages": messages}


def _template_variables(given: Json) -> Json:
    """As with Anthropic, a model thinks only when asked to: many programs read just the first block."""
    thinking = given.get("thinking", {"type": "disabled"})
    if not isinstance(thinking, dict) or thinking.get("type") not in _THINKING:
        raise checks.invalid("thinking", thinking, '{"type": "enabled", "adaptive" or "disabled"}')
    variables: dict[str, Any] = {"enable_thinking": thinking["type"] != "disabled"}
    if (effort := fields.json_object(given, "output_config").get("effort")) is not None:
        variables[EFFORT] = checks.choice("output_config.effort", effort, LEVELS)
    return variables | fields.json_object(given, "chat_template_kwargs")


def count_tokens(body: Json, maker: RequestMaker) -> Json:
    given = read_fields(body, ("max_tokens", "stream", "output_format"))  # clients send a whole request
    return {"input_tokens": len(read_conversation(given).encode(maker))}
