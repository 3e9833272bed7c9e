"""Which functions a reply may call, from OpenAI's `tools` and `tool_choice`."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from specstream_jax.core import checks
from specstream_jax.text.calls.hermes import HERMES
from specstream_jax.text.calls.interface import CallFormat
from specstream_jax.text.messages import normalize_tools

NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_NAMED = '{"type": "function", "function": {"name": ...}}'


class ToolRule(NamedTuple):
    functions: Mapping[str, Mapping[str, Any]]  # each name's JSON schema of arguments; empty if no call may begin
    required: bool
    parallel: bool
    strict: frozenset[str] = frozenset()  # the functions whose schemas must hold in full
    narrowed: bool = False  # whether the prompt offers tools that may not be called
    call_format: CallFormat = HERMES  # which any model can be made to write

    @property
    def constrains(self) -> bool:
        return self.required or bool(self.strict) or self.narrowed

    def written_in(self, call_format: CallFormat | None) -> "ToolRule":
        """`call_format` is the one that the prompt asks for, if it is known."""
        if call_format:
            return self._replace(call_format=call_format)
        if self.functions and not self.required:
            raise ValueError(
                "tools cannot be left to this model's choice: its chat template asks for calls in no format that can "
                "be read (JSON or <function=...> in <tool_call> tags, InternLM's or Llama 3's). "
                "Set tool_choice to 'required' or to a function, or give a chat_template that asks for one."
            )
        return self


def tool_rule(tools: Any, tool_choice: Any, parallel: bool = True) -> ToolRule | None:
    """None where no tools are offered."""
    offered = normalize_tools(checks.shallow("tools", tools)) or ()
    functions = {}
    strict = set()
    for index, tool in enumerate(offered):
        name, schema, is_strict = _function(tool, f"tools[{index}]")
        functions[name] = schema
        if is_strict:
            strict.add(name)
    if not functions:
        if tool_choice in (None, "auto", "none"):
            return None
        raise ValueError("tool_choice needs tools to choose from. Pass tools, or leave it out.")

    def rule(names: Collection[str], required: bool, parallel: bool) -> ToolRule:
        for name in names:
            if name not in functions:
                raise checks.invalid("tool_choice's function", name, f"one of the tools ({', '.join(functions)})")
        chosen = {name: functions[name] for name in names}
        return ToolRule(chosen, required, parallel, frozenset(strict.intersection(names)), len(chosen) < len(functions))

    match tool_choice:
        case "none":
            return rule((), False, parallel)
        case None | "auto" | "required":
            return rule(functions, tool_choice == "required", parallel)
        case {"type": "function"}:
            return rule([_chosen(tool_choice)], required=True, parallel=False)
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}}:
            if allowed or mode == "auto":
                return rule(list(map(_chosen, allowed)), mode == "required", parallel)
    wanted = f'"auto", "none", "required", {_NAMED} or {{"type": "allowed_tools", "allowed_tools": ...}}'
    raise checks.invalid("tool_choice", tool_choice, wanted)


def rule_for(tools: Any, tool_choice: Any = None) -> ToolRule | None:
    """Tools that only the template reads may have any shape. They are checked beside a tool_choice or `strict`."""
    for tool in tools if isinstance(tools, list | tuple) else ():
        match tool:
            case {"function": {"strict": True}}:
                return tool_rule(tools, tool_choice)
    return None if tool_choice is None else tool_rule(tools, tool_choice)


def _chosen(tool: Any) -> str:
    match tool:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    raise checks.invalid("tool_choice", tool, _NAMED)


def _function(tool: Mapping[str, Any], place: str) -> tuple[str, Mapping[str, Any], bool]:
    match tool:
        case {"function": {"name": str(name)} as function} if name and tool.get("type", "function") == "function":
            schema = function.get("parameters") or NO_ARGUMENTS
            if not isinstance(schema, Mapping):
                raise checks.invalid(f"{place}.function.parameters", schema, "a JSON schema")
            strict = function.get("strict")
            return name, schema, strict is not None and checks.boolean(f"{place}.function.strict", strict)
    raise checks.invalid(place, tool, '{"type": "function", "function": {"name": ..., "parameters": ...}}')
