"""The Responses API's tools, as the plain functions that chat templates know."""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

from specstream_jax.core import checks
from specstream_jax.protocols.json_text import Json
from specstream_jax.text.tools import NO_ARGUMENTS

CUSTOM_INPUT = "input"  # the one parameter of the function that stands for a custom tool

_DEFAULT_NAMESPACE = "functions"
# The client would run these, so it would miss them. Only OpenAI's models are trained to call them.
_UNSUPPORTED = ("apply_patch", "shell", "computer", "computer_use_preview")
_LOCAL_SHELL = {
    "description": "Runs a command on the user's machine, and returns its output.",
    "parameters": {
        "type": "object",
        "properties": {
            "command": {"type": "array", "items": {"type": "string"}, "description": "The program and its arguments."},
            "working_directory": {"type": "string"},
            "timeout_ms": {"type": "integer", "minimum": 0},
        },
        "required": ["command"],
        "additionalProperties": False,
    },
    "strict": True,  # a client drops a call of any other shape, and the model would never hear of it
}


class Kind(enum.StrEnum):
    FUNCTION = "function"
    CUSTOM = "custom"
    LOCAL_SHELL = "local_shell"
    TOOL_SEARCH = "tool_search"


class Tool(NamedTuple):
    """As the client knows it."""

    kind: Kind
    name: str
    namespace: str | None = None

    @property
    def flat_name(self) -> str:
        """As the model knows it."""
        if not self.namespace or self.namespace == _DEFAULT_NAMESPACE:
            return self.name
        return f"{self.namespace.removesuffix('__')}__{self.name}"


def named_tool(kind: Kind, holder: Mapping[str, Any], place: str) -> Tool:
    """The tool that a definition, a call or a choice names."""
    if kind in (Kind.LOCAL_SHELL, Kind.TOOL_SEARCH):
        return Tool(kind, kind.value)
    name = holder.get("name")
    if not name or not isinstance(name, str):
        raise checks.invalid(f"{place}.name", name, "the tool's name")
    return Tool(kind, name, optional_text(holder, "namespace", place))


def optional_text(holder: Mapping[str, Any], key: str, place: str) -> str | None:
    value = holder.get(key)
    if not isinstance(value, str | None):
        raise checks.invalid(f"{place}.{key}", value, "a string")
    return value


class Toolbox:
    """Those that the client runs. Hosted ones, such as `web_search`, are passed over."""

    def __init__(self) -> None:
        self._tools: dict[str, Tool] = {}  # by flat name
        self._functions: dict[str, Json] = {}

    def add(self, definitions: Any, place: str) -> list[Json]:
        """Returns the definitions that are offered to the model."""
        offered = []
        for index, definition in enumerate(_listed(checks.shallow(place, definitions), place)):
            if self._add(definition, f"{place}[{index}]"):
                offered.append(definition)
        return offered

    def for_chat(self) -> list[Json] | None:
        return [{"type": "function", "function": function} for function in self._functions.values()] or None

    def called(self, flat_name: str) -> Tool:
        """A name that the model made up is passed on, for the client to tell it so."""
        return self._tools.get(flat_name) or Tool(Kind.FUNCTION, flat_name)

    def choice_for_chat(self, choice: Any) -> Any:
        match choice:
            case None | "auto" | "none" | "required":
                return choice
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": [*allowed]}:
                names = [name for each in allowed for name in self._chosen(each)]
                if names or mode == "auto":
                    functions = list(map(_function_choice, names))
                    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": functions}}
            case {"type": "function" | "custom" | "local_shell" | "tool_search"}:
                return _function_choice(*self._chosen(choice))
        wanted = '"auto", "none", "required", a tool that the client runs, or allowed_tools with a mode and such tools'
        raise checks.invalid("tool_choice", choice, wanted)

    def _chosen(self, choice: Any) -> list[str]:
        match choice:
            case {"type": str(kind)} if kind in list(Kind):
                return [named_tool(Kind(kind), choice, "tool_choice").flat_name]
            case {"type": str(kind)} if kind != "namespace":  # hosted
                return []
        raise checks.invalid("tool_choice.tools", choice, 'a list of such as {"type": "function", "name": ...}')

    def _add(self, definition: Any, place: str) -> bool:
        match definition:
            case {"type": "namespace"}:
                self._add_namespace(definition, place)
            case {"type": "function" | "custom" | "local_shell"} | {"type": "tool_search", "execution": "client"}:
                self._offer(named_tool(Kind(definition["type"]), definition, place), definition, place)
            case {"type": "shell", "environment": {"type": "container_auto" | "container_reference"}}:
                return False
            case {"type": str(kind)} if kind in _UNSUPPORTED or "name" in definition:
                raise ValueError(f"{place} has the type {kind!r}, which is not supported. Offer it as a function.")
            case {"type": str()}:
                return False
            case _:
                raise checks.invalid(place, definition, '{"type": "function", "name": ..., "parameters": ...}')
        return True

    def _add_namespace(self, definition: Json, place: str) -> None:
        namespace = named_tool(Kind.FUNCTION, definition, place).name
        about = optional_text(definition, "description", place)
        for index, member in enumerate(_listed(definition.get("tools"), f"{place}.tools")):
            at = f"{place}.tools[{index}]"
            if not isinstance(member, dict) or member.get("type") not in (Kind.FUNCTION, Kind.CUSTOM):
                raise checks.invalid(at, member, "a function or a custom tool")
            tool = named_tool(Kind(member["type"]), member, at)._replace(namespace=namespace)
            # Its description may be long, so only its first tool bears it.
            self._offer(tool, member, at, None if index else about)

    def _offer(self, tool: Tool, definition: Json, place: str, preface: str | None = None) -> None:
        name = tool.flat_name
        if self._tools.setdefault(name, tool) != tool:
            raise ValueError(f"{place} and an earlier tool would both be shown to the model as {name!r}. Rename one.")
        description = optional_text(definition, "description", place)
        if tool.kind is Kind.CUSTOM:
            function = _custom_function(definition.get("format"), description, f"{place}.format")
        elif tool.kind is Kind.LOCAL_SHELL:
            function = dict(_LOCAL_SHELL)
        else:
            function = _plain_function(definition, description, place)
        function["description"] = _paragraphs(preface, function["description"])
        self._functions[name] = {"name": name} | function


def _listed(tools: Any, place: str) -> list[Any]:
    if not isinstance(tools, list):
        raise checks.invalid(place, tools, "a list of tools")
    return tools


def _function_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def _plain_function(definition: Json, description: str | None, place: str) -> Json:
    parameters = definition.get("parameters") or NO_ARGUMENTS
    if not isinstance(parameters, dict):
        raise checks.invalid(f"{place}.parameters", parameters, "a JSON schema")
    function: Json = {"description": description, "parameters": parameters}
    if definition.get("strict") is not None and checks.boolean(f"{place}.strict", definition["strict"]):
        function["strict"] = True
    return function


def _custom_function(input_format: Any, description: str | None, place: str) -> Json:
    """Open models are trained to call only functions, so the free text is a function's one argument."""
    text: Json = {"type": "string"}
    grammar = None
    match input_format:
        case None | {"type": "text"}:
            pass
        case {"type": "grammar", "syntax": "regex", "definition": str(regex)}:
            text["pattern"] = f"^(?:{regex.removeprefix('^')})$"
        case {"type": "grammar", "syntax": "lark", "definition": str(lark)}:
            grammar = f"The text must follow this Lark grammar:\n{lark}"
        case _:
            wanted = '{"type": "text"} or {"type": "grammar", "syntax": "lark" or "regex", "definition": ...}'
            raise checks.invalid(place, input_format, wanted)
    # Descriptions tend to say that the text must not be wrapped.
    wrapping = f"Call this like any other function, with the whole text as its `{CUSTOM_INPUT}` argument."
    parameters = {
        "type": "object",
        "properties": {CUSTOM_INPUT: text},
        "required": [CUSTOM_INPUT],
        "additionalProperties": False,
    }
    function: Json = {"description": _paragraphs(description, wrapping, grammar), "parameters": parameters}
    return function | {"strict": True} if "pattern" in text else function
