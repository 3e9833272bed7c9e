"""One chat template, and the forms in which it takes a message. Trying them is the only way to know."""

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import Any

from specstream_jax.text.calls import recognise
from specstream_jax.text.effort import EFFORT, LEVELS, nearest_level
from specstream_jax.text.messages import Message, Parts, as_mapping, as_object, as_text, with_arguments, with_short_ids

JINJA = re.compile(r"\{[{%]")

_ASKS_FOR_NULL_CONTENT = re.compile(r"""\bcontent['"\]]* is (not )?none""", re.IGNORECASE)
_PROBE = "SpecStreamProbe"
_TOOL_PROBE = "SpecStreamTool"
_QUESTION: Message = {"role": "user", "content": "Hi"}
_FUNCTION = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}, "required": []}}

Variables = Mapping[str, Any]


class Dialect:
    def __init__(self, source: str, origin: object, named_tokens: Mapping[str, str]) -> None:
        from specstream_jax.text.sandbox import compile_template

        if not isinstance(source, str) or not JINJA.search(source):
            raise ValueError(f"{origin} holds no Jinja chat template. Repair it, or give another as chat_template.")
        self.source = source
        self._compiled = compile_template(source, str(origin))
        # Qwen3's template fails on null content, while DeepSeek's shows tool calls only beside it.
        self._takes_null = bool(_ASKS_FOR_NULL_CONTENT.search(source))
        self._roles = {} if "developer" in source else {"developer": "system"}
        self._variables = {**named_tokens, "tools": None, "documents": None, "add_generation_prompt": False}
        self._in_parts: dict[str, bool] = {}  # by role
        self._short_ids = False
        self._find_roles_in_parts()
        self._short_ids = self._needs_short_ids()
        self._form_of_arguments = self._find_form_of_arguments()
        self._efforts = [level for level in LEVELS if EFFORT in source and self._takes_effort(level)]
        sample = self._sample_call()
        self.call_format = recognise(sample)
        # It teaches a format of its own, which no reader knows.
        self.has_foreign_calls = not self.call_format and _TOOL_PROBE in sample and _PROBE in sample

    def translate(self, messages: list[Message]) -> list[Message]:
        """With the roles, content and arguments in the forms that `render` needs."""
        return [with_arguments(self._translate(message), self._form_of_arguments) for message in messages]

    def translate_variables(self, variables: Variables) -> Variables:
        """With a `reasoning_effort` that the template takes."""
        if self._efforts and variables.get(EFFORT) in LEVELS:
            return {**variables, EFFORT: nearest_level(variables[EFFORT], self._efforts)}
        return variables

    def render(self, messages: list[Message], variables: Variables) -> str:
        aliases = {"xml_tools": variables.get("tools")}  # SmolLM3's name
        try:
            return self._compiled.render({**self._variables, **aliases, **variables, "messages": messages})
        except Exception as error:  # A template is a program, and may fail in any way.
            raise ValueError(f"The chat template cannot render this conversation: {error}") from error

    def text_after_answer(self) -> str:
        _, shown, after = self._attempt([_QUESTION, {"role": "assistant", "content": _PROBE}]).rpartition(_PROBE)
        return after if shown else ""

    def _translate(self, message: Message) -> Message:
        role: str = self._roles.get(message["role"]) or message["role"]
        content = message["content"]
        if content is None and not self._takes_null:
            content = ""
        if content is not None and self._in_parts.get(role, self._in_parts.get("user", False)):
            texts = content.texts if isinstance(content, Parts) else [content]
            content = [{"type": "text", "text": text} for text in texts]
        message = message | {"role": role, "content": content}
        return with_short_ids(message) if self._short_ids else message

    def _attempt(self, messages: list[Message]) -> str:
        """Empty if the template fails. One that is made for tools may fail without any."""
        for tools in (None, [{"type": "function", "function": _FUNCTION}]):
            with contextlib.suppress(ValueError):
                return self.render(list(map(self._translate, messages)), {"tools": tools})
        return ""

    def _takes_effort(self, level: str) -> bool:
        variables = {EFFORT: level, "enable_thinking": True, "add_generation_prompt": True}
        with contextlib.suppress(ValueError):
            return bool(self.render(self.translate([_QUESTION]), variables))
        return False

    def _sample_call(self) -> str:
        """What the template writes for a tool and a call. Empty if it fails."""
        tools = [{"type": "function", "function": _FUNCTION | {"description": _TOOL_PROBE}}]
        for messages in ([_QUESTION, _calling({_PROBE: 1})], [_QUESTION]):
            with contextlib.suppress(ValueError):
                return self.render(self.translate(messages), {"tools": tools})
        return ""

    def _needs_short_ids(self) -> bool:
        with_long_id = self._attempt([_QUESTION, _calling({}, call_id="1234567890")])
        return not with_long_id and bool(self._attempt([_QUESTION, _calling({})]))

    def _find_roles_in_parts(self) -> None:
        """A template that loops over a message's parts finds none in a string."""
        contexts = {
            "user": ([], []),
            "system": ([], [_QUESTION]),
            "assistant": ([_QUESTION], []),
            "tool": ([_QUESTION, _calling({})], []),
        }
        for role, (before, after) in contexts.items():
            for in_parts in (False, True):
                self._in_parts[role] = in_parts
                if _PROBE in self._attempt([*before, {"role": role, "content": _PROBE}, *after]):
                    break
            else:
                del self._in_parts[role]

    def _find_form_of_arguments(self) -> Callable[[Any], Any]:
        text = f'{{"{_PROBE}":1}}'
        shown = self._attempt([_QUESTION, _calling(text)])
        shows_object = _PROBE in self._attempt([_QUESTION, _calling({_PROBE: 1})])
        if shows_object and _PROBE not in shown:
            return as_mapping
        if text not in shown:
            return as_object  # through `tojson`, text would be encoded twice
        if not shows_object:
            return as_text
        return lambda arguments: arguments


def _calling(arguments: Any, call_id: str = "123456789") -> Message:
    call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}
