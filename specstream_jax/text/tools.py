"""Which functions a reply may call, from OpenAI's `tools` and `tool_choice`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from specstream_jax.core import checks
from specstream_jax.text.messages import normalize_tools

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class ToolRule(NamedTuple):
    functions: Mapping[str, Mapping[str, Any]]  # each name's JSON schema of arguments
    required: bool
    parallel: bool


def tool_rule(tools: Any, tool_choice: Any, parallel: bool = True) -> ToolRule | None:
    """None where the reply may call nothing."""
    offered = normalize_tools(checks.shallow("tools", tools)) or ()
    functions = dict(_function(tool, f"tools[{index}]") for index, tool in enumerate(offered))
    if tool_choice == "none" or (tool_choice in (None, "auto") and not functions):
        return None
    if not functions:
        raise ValueError("tool_choice needs tools to choose from. Pass tools, or leave it out.")
    match tool_choice:
        case None | "auto" | "required":
            return ToolRule(functions, tool_choice == "required", parallel)
        case {"type": "function", "function": {"name": str(name)}}:
            if name not in functions:
                raise checks.invalid("tool_choice's function", name, f"one of the tools ({', '.join(functions)})")
            return ToolRule({name: functions[name]}, required=True, parallel=False)
    wanted = '"auto", "none", "required" or {"type": "function", "function": {"name": ...}}'
    raise checks.invalid("tool_choice", tool_choice, wanted)


def _function(tool: Mapping[str, Any], place: str) -> tuple[str, Mapping[str, Any]]:
    match tool:
        case {"function": {"name": str(name)} as function} if name and tool.get("type", "function") == "function":
            schema = function.get("parameters") or _NO_ARGUMENTS
            if not isinstance(schema, Mapping):
                raise checks.invalid(f"{place}.function.parameters", schema, "a JSON schema")
            return name, schema
    raise checks.invalid(place, tool, '{"type": "function", "function": {"name": ..., "parameters": ...}}')
