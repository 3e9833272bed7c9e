"""A conversation as the prompt that a model was trained on."""

import os
import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from specstream_jax.core import checks
from specstream_jax.text.config import CONFIG_FILE
from specstream_jax.text.files import damaged, read_json, read_text, reading
from specstream_jax.text.messages import Message, normalize_messages, normalize_tools, with_parsed_arguments
from specstream_jax.text.tokenizer import Tokenizer

_JINJA = re.compile(r"\{[{%]")
_ASKS_FOR_NULL_CONTENT = re.compile(r"""\bcontent['"\]]* is (not )?none""", re.IGNORECASE)
_USUAL_ROLES = {"system", "user", "assistant", "tool"}
_QUESTION: Message = {"role": "user", "content": "Hi"}
_PROBE = "SpecStreamProbe"


class _Template:
    """One compiled template."""

    def __init__(self, source: str, origin: object) -> None:
        from specstream_jax.text.sandbox import compile_template

        if not isinstance(source, str) or not _JINJA.search(source):
            raise ValueError(f"{origin} holds no Jinja chat template. Repair it, or give another as chat_template.")
        self._compiled = compile_template(source, str(origin))
        # Qwen3's template fails on null content, while DeepSeek's shows tool calls only beside it.
        self._no_content = None if _ASKS_FOR_NULL_CONTENT.search(source) else ""
        self._roles = {} if "developer" in source else {"developer": "system"}

    def render(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        messages = [
            {
                **message,
                "role": self._roles.get(message["role"], message["role"]),
                "content": self._no_content if message["content"] is None else message["content"],
            }
            for message in messages
        ]
        try:
            return self._compiled.render({**variables, "messages": messages})
        except Exception as error:  # A template is a program, and may fail in any way.
            raise ValueError(f"The chat template cannot render this conversation: {error}") from error

    def takes_text_arguments(self, variables: Mapping[str, Any]) -> bool:
        """Whether a call's JSON text comes out as it went in. Through `tojson` it would be encoded twice."""
        text = f'{{"{_PROBE}":1}}'
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": text}}
        messages = [_QUESTION, {"role": "assistant", "content": None, "tool_calls": [call]}]
        try:
            return text in self.render(messages, variables)
        except ValueError:
            return False


class ChatTemplate:
    """Turns conversations into prompts. `end_of_turn_id` is the token that closes an assistant's turn, if any."""

    def __init__(self, tokenizer: Tokenizer, default: _Template, tool_use: _Template | None = None) -> None:
        self._tokenizer = tokenizer
        self._default = default
        self._tool_use = tool_use or default
        self._variables = {**tokenizer.named_tokens, "tools": None, "documents": None, "add_generation_prompt": False}
        tail = tokenizer.encode((self._text_after("assistant") or "").strip(), add_special_tokens=False)
        self.end_of_turn_id: int | None = tail[0] if tail and tail[0] in tokenizer.added_ids else None

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> list[int]:
        """The prompt for the assistant's next turn. Control tokens inside messages and tools stay text.

        One that is plainly past `limit` tokens is refused before it is tokenised.
        """
        for name, value in (("messages", messages), ("tools", tools), ("chat_template_kwargs", template_kwargs)):
            checks.shallow(name, value)
        conversation, offered = normalize_messages(messages), normalize_tools(tools)
        self._check_roles(conversation)
        variables = {**self._variables, "add_generation_prompt": True, **_checked_kwargs(template_kwargs)}
        escapes = _Escapes(self._tokenizer.control_tokens.pattern)
        template = self._tool_use if offered else self._default
        calls = any("tool_calls" in message for message in conversation)
        if calls and not template.takes_text_arguments({**variables, "tools": offered}):
            conversation = list(map(with_parsed_arguments, conversation))  # before hiding: JSON may escape a token
            checks.shallow("messages", conversation)
        text = template.render(escapes.hide(conversation), {**variables, "tools": escapes.hide(offered)})
        if limit is not None:
            self._tokenizer.check_length(escapes.restore(text), limit)
        if not escapes:
            # The template writes whatever BOS the model expects.
            return self._tokenizer.encode(text, add_special_tokens=False)
        return self._tokenizer.control_tokens.encode(
            text, lambda between, _offset: self._tokenizer.encode_plain(escapes.restore(between))
        )

    def _check_roles(self, messages: list[Message]) -> None:
        # Many templates leave out, in silence, a message whose role they do not know.
        for role in sorted({message["role"] for message in messages} - _USUAL_ROLES - {"developer"}):
            if self._text_after(role) is None:
                raise ValueError(
                    f"The chat template does not know the role {role!r}. Use 'system', 'user', 'assistant' or 'tool'."
                )

    def _text_after(self, role: str) -> str | None:
        """What the template writes after a last message of this role; None if it does not show the message."""
        try:
            text = self._default.render([_QUESTION, {"role": role, "content": _PROBE}], self._variables)
        except ValueError:
            return None
        return text.rpartition(_PROBE)[2] if _PROBE in text else None


class _Escapes:
    """Stands in for control tokens while a template runs, so that its own can be told from the user's."""

    def __init__(self, control_token: re.Pattern[str]) -> None:
        self._control_token = control_token
        # Digits pass unchanged through filters such as tojson and upper, and no message can guess these.
        self._mark = f"9{secrets.randbelow(10**30):030}"
        self._hidden: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._hidden)

    def hide(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control_token.sub(self._stand_in, value)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        return value

    def restore(self, text: str) -> str:
        return re.sub(self._mark + r"(\d{9})", lambda match: self._hidden[int(match[1])], text)

    def _stand_in(self, match: re.Match[str]) -> str:
        self._hidden.append(match[0])
        return f"{self._mark}{len(self._hidden) - 1:09}"


def _checked_kwargs(kwargs: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if kwargs is None:
        return {}
    if not isinstance(kwargs, Mapping) or not all(isinstance(name, str) for name in kwargs):
        raise ValueError(f"chat_template_kwargs is {kwargs!r}. It must be a dict such as {{'enable_thinking': False}}.")
    for name in ("messages", "tools"):
        if name in kwargs:
            raise ValueError(f"chat_template_kwargs cannot set {name!r}. Pass it as an argument of its own.")
    return kwargs


def load_chat_template(folder: Path, tokenizer: Tokenizer, override: str | None = None) -> ChatTemplate | None:
    """The folder's chat template, or None if it has none. `override` is a template's text, or its file's path."""
    if override is not None:
        if _JINJA.search(override):
            return ChatTemplate(tokenizer, _Template(override, "the chat_template option"))
        return ChatTemplate(tokenizer, _read_override(override))
    if (path := folder / "chat_template.jinja").exists():
        tool_use = folder / "additional_chat_templates" / "tool_use.jinja"
        return ChatTemplate(tokenizer, _read(path), _read(tool_use) if tool_use.exists() else None)
    path = folder / CONFIG_FILE
    inline = read_json(path).get("chat_template") if path.exists() else None
    if not inline:
        return None
    if isinstance(inline, str):
        return ChatTemplate(tokenizer, _Template(inline, path))
    with reading(path):
        named = inline if isinstance(inline, dict) else {entry["name"]: entry["template"] for entry in inline}
    if "default" not in named:
        raise damaged(path, f"none of its chat templates, {list(named)}, is named 'default'")
    templates = [_Template(named[name], path) for name in ("default", "tool_use") if name in named]
    return ChatTemplate(tokenizer, *templates)


def _read(path: Path) -> _Template:
    return _Template(read_text(path), path)


def _read_override(name: str) -> _Template:
    if not os.path.isfile(path := os.path.expanduser(name)):
        raise ValueError(f"chat_template {name!r} is neither a file nor a template. Give a Jinja file's path or text.")
    return _read(Path(path))
