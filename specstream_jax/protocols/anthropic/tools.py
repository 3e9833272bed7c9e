"""Anthropic's `tools` and `tool_choice`, in the shapes of a chat."""

from typing import Any, NamedTuple

from specstream_jax.core import checks
from specstream_jax.protocols import fields
from specstream_jax.protocols.json_text import Json
from specstream_jax.text.tools import ToolRule, tool_rule

# The client runs these, but only Anthropic's models know their schemas. Its servers run those of any other type.
_BUILT_IN = ("bash_", "text_editor_", "computer_", "browser_", "memory_")
_MODES = {"auto": "auto", "any": "required", "none": "none"}
_CHOICES = '{"type": "auto", "any" or "none"} or {"type": "tool", "name": ...}'


class Tools(NamedTuple):
    functions: list[Json]
    hosted: list[str]  # the names of the server tools, which are passed over


def read_tools(tools: Any) -> Tools:
    if not isinstance(tools, list | None):
        raise checks.invalid("tools", tools, "a list of tools")
    found = Tools([], [])
    for index, tool in enumerate(tools or ()):
        match tool:
            case {"type": str(kind)} if kind.startswith(_BUILT_IN):
                raise ValueError(
                    f"tools[{index}] has the type {kind}, whose schema only Anthropic's models know. "
                    "Give it a name, a description and an input_schema instead."
                )
            case {"name": str(name), "input_schema": dict()} if name:
                found.functions.append(_function(tool))
            case {"type": str(kind)} if kind not in ("custom", "function"):
                found.hosted.append(name if isinstance(name := tool.get("name"), str) else kind)
            case _:
                raise checks.invalid(
                    f"tools[{index}]", tool, '{"name": ..., "description": ..., "input_schema": {...}}'
                )
    return found


def _function(tool: Json) -> Json:
    function = {"name": tool["name"], "description": tool.get("description") or "", "parameters": tool["input_schema"]}
    return {"type": "function", "function": function | ({"strict": True} if fields.flag(tool, "strict") else {})}


def read_rule(tools: Tools, choice: Any) -> ToolRule | None:
    chosen: Any
    match choice:
        case None:
            return tool_rule(tools.functions, None)
        case {"type": "tool", "name": str(name)}:
            chosen = {"type": "function", "function": {"name": name}}
            needs_hosted = name in tools.hosted
        case {"type": str(mode)} if mode in _MODES:
            chosen = _MODES[mode]
            needs_hosted = mode == "any" and bool(tools.hosted) and not tools.functions
        case _:
            raise checks.invalid("tool_choice", choice, _CHOICES)
    if needs_hosted:
        raise ValueError(
            "tool_choice asks for a server tool, and this server runs none. Offer a tool that the client runs."
        )
    return tool_rule(tools.functions, chosen, not fields.flag(choice, "disable_parallel_tool_use"))
