"""The Responses API's `instructions` and `input` items, as a chat's messages."""

from dataclasses import dataclass, field
from typing import Any

from specstream_jax.core import checks
from specstream_jax.protocols.json_text import Json
from specstream_jax.protocols.responses.tools import CUSTOM_INPUT, Kind, Toolbox, named_tool, optional_text
from specstream_jax.text.messages import MAX_MESSAGES, as_text

SEND_HISTORY = "This server stores nothing, so send the whole history as input: each earlier input and output item."

_ROLES = ("system", "developer", "user", "assistant")
_CALLS = {
    "function_call": Kind.FUNCTION,
    "custom_tool_call": Kind.CUSTOM,
    "local_shell_call": Kind.LOCAL_SHELL,
    "tool_search_call": Kind.TOOL_SEARCH,
}
_RESULTS = ("function_call_output", "custom_tool_call_output", "local_shell_call_output")
# Another server ran these, and its model's next message says what came of them.
_HOSTED = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_call", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
)
_STORED = ("item_reference", "compaction", "context_compaction")
_MEDIA = {"input_image": "An image", "input_file": "A file", "input_audio": "Audio", "input_video": "A video"}


@dataclass
class _Turn:
    """One reply comes back as several items, and must be one message again to match its cached tokens."""

    thoughts: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def message(self) -> Json:
        return {
            "role": "assistant",
            "content": "\n\n".join(self.texts) or None,
            "reasoning_content": "\n\n".join(self.thoughts) or None,
            "tool_calls": self.calls or None,
        }


class History:
    """Items need no `id` or `status`. Those that bring tools add them to the toolbox."""

    def __init__(self, instructions: Any, items: Any, toolbox: Toolbox) -> None:
        self.messages: list[Json] = []
        self.effort: Any = None  # if an item sets it
        self._toolbox = toolbox
        self._turn = _Turn()
        if not isinstance(instructions, str | None):
            raise checks.invalid("instructions", instructions, "a string")
        if instructions:
            self._say("system", instructions)
        for index, item in enumerate(_items(items)):
            self._add(item, f"input[{index}]")
        self._end_turn()
        if not self.messages:
            raise ValueError("input holds no message. Pass a string, or such as [{'role': 'user', 'content': 'Hi'}].")

    def _add(self, item: Any, place: str) -> None:
        if not isinstance(item, dict):
            raise checks.invalid(place, item, "an item, such as {'role': 'user', 'content': 'Hi'}")
        implied = "item_reference" if item.keys() <= {"id", "type"} and "id" in item else "message"
        kind = optional_text(item, "type", place) or implied
        if kind == "message":
            self._add_message(item, place)
        elif kind == "reasoning":
            self._add_thought(item, place)
        elif kind in _CALLS:
            self._turn.calls.append(_call(_CALLS[kind], item, place))
        elif kind in _RESULTS:
            self._add_result(item, _text(item.get("output"), f"{place}.output", placeholders=True), place)
        elif kind == "tool_search_output":
            found = self._toolbox.add(item.get("tools"), f"{place}.tools")
            names = ", ".join(str(tool.get("name", tool["type"])) for tool in found)
            self._add_result(item, f"Now among your tools: {names or 'nothing new'}.", place)
        elif kind == "additional_tools":
            self._toolbox.add(item.get("tools"), f"{place}.tools")
        elif kind == "agent_message":
            text = _text(item.get("content"), f"{place}.content")
            self._say("user", f"Message from {optional_text(item, 'author', place) or 'another agent'}:\n{text}")
        elif kind == "configuration_update" and isinstance(item.get("reasoning"), dict):
            self.effort = item["reasoning"].get("effort")
        elif kind in _STORED:
            raise ValueError(f"{place} stands for items that are kept elsewhere. {SEND_HISTORY}")
        elif kind not in _HOSTED:
            raise ValueError(f"{place} has the type {kind!r}, which is not supported. Leave it out.")

    def _add_message(self, item: Json, place: str) -> None:
        role = checks.choice(f"{place}.role", item.get("role"), _ROLES)
        text = _text(item.get("content"), f"{place}.content")
        if role != "assistant":
            self._say(role, text)
        elif text:
            self._turn.texts.append(text)

    def _add_thought(self, item: Json, place: str) -> None:
        """Another server's `encrypted_content` cannot be read."""
        key = "content" if item.get("content") else "summary"
        if text := _text(item.get(key) or "", f"{place}.{key}"):
            self._turn.thoughts.append(text)

    def _add_result(self, item: Json, text: str, place: str) -> None:
        key = "id" if item["type"] == "local_shell_call_output" and "call_id" not in item else "call_id"
        if call_id := optional_text(item, key, place):
            self._say("tool", text, tool_call_id=call_id)
        else:  # it answers no call, and templates take a result only after one
            self._say("user", f"Output of {optional_text(item, 'name', place) or 'a tool'}:\n{text}")

    def _say(self, role: str, text: str, **more: str) -> None:
        self._end_turn()
        self.messages.append({"role": role, "content": text, **more})

    def _end_turn(self) -> None:
        if self._turn != _Turn():
            self.messages.append(self._turn.message())
            self._turn = _Turn()


def _items(items: Any) -> list[Any]:
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not isinstance(items, list):
        raise checks.invalid("input", items, "a string or a list of items")
    if len(items) > MAX_MESSAGES:
        raise ValueError(
            f"input holds {len(items)} items, and the limit is {MAX_MESSAGES}. Leave out or summarise the oldest turns."
        )
    return items


def _call(kind: Kind, item: Json, place: str) -> Json:
    if kind is Kind.CUSTOM:
        arguments: Json = {CUSTOM_INPUT: optional_text(item, "input", place) or ""}
    elif kind is Kind.LOCAL_SHELL:
        if not isinstance(action := item.get("action"), dict):
            raise checks.invalid(f"{place}.action", action, "an object with a command")
        arguments = {key: value for key, value in action.items() if key != "type" and value not in (None, {})}
    else:
        arguments = item.get("arguments") or {}
    function = {
        "name": named_tool(kind, item, place).flat_name,
        "arguments": as_text(checks.shallow(place, arguments)),
    }
    return {"id": optional_text(item, "call_id", place), "type": "function", "function": function}


def _text(content: Any, place: str, placeholders: bool = False) -> str:
    """A tool's image gets a placeholder: nobody chose to send it, and a refusal would end the agent's session."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise checks.invalid(place, content, "a string or a list of parts")
    return "\n".join(_part(part, f"{place}[{index}]", placeholders) for index, part in enumerate(content))


def _part(part: Any, place: str, placeholders: bool) -> str:
    match part:
        case {"type": "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if placeholders and not kind.endswith("text"):
            return f"[{_MEDIA.get(kind, 'Content')} was left out: this model reads only text.]"
        case {"type": str(kind)} if kind in _MEDIA:
            raise ValueError(
                f"{place} is {_MEDIA[kind].lower()}, but SpecStream reads only text. "
                "Remove it, or put its text or a description in its place."
            )
    raise checks.invalid(place, part, '{"type": "input_text", "text": ...}')
