"""Checks a conversation, and brings OpenAI's forms of it into the one that templates expect."""

import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any, Self

from specstream_jax.text.calls.json_reader import ARGUMENT_KEYS

Message = dict[str, Any]

MAX_MESSAGES = 32_768  # a template is a slow program, which reads them all
MAX_PARTS_AND_CALLS = 65_536
MAX_VALUES = 1 << 19  # each takes two tokens or more

_MEDIA = {"image": "an image", "video": "a video", "audio": "audio"}
_MAX_DIGITS = 400  # an integer takes quadratic time, with the GIL held


class Parts(str):
    """Content that came in parts, as one text. A template that reads only parts gets them as they came."""

    texts: list[str]

    def __new__(cls, texts: list[str]) -> Self:
        joined = super().__new__(cls, "\n".join(texts))
        joined.texts = texts
        return joined


def check_size(messages: object, max_context: int | None) -> None:
    """Refuses an oversized conversation before anything walks it."""
    if not isinstance(messages, list | tuple):
        return
    remedy = "Leave out or summarise the oldest turns."
    if max_context is not None and len(messages) > max_context:
        raise ValueError(
            f"messages holds {len(messages)} messages, but the maximum context length is {max_context} tokens. {remedy}"
        )
    if len(messages) > MAX_MESSAGES:
        raise ValueError(f"messages holds {len(messages)} messages, and the limit is {MAX_MESSAGES}. {remedy}")
    fields = (each.get(key) for each in messages if isinstance(each, Mapping) for key in ("content", "tool_calls"))
    count = sum(len(field) for field in fields if isinstance(field, list | tuple))
    if count > MAX_PARTS_AND_CALLS:
        raise ValueError(f"messages holds {count} parts and calls, and the limit is {MAX_PARTS_AND_CALLS}. {remedy}")


def check_values(*parts: object) -> None:
    """The same for all that a template gets. Arguments in JSON text count by their commas and brackets."""
    pending = list(parts)
    count = 0
    while pending:
        value = pending.pop()
        if isinstance(value, Mapping):
            texts = [text for key in ARGUMENT_KEYS if isinstance(text := value.get(key), str)]
            count += sum(text.count(mark) for text in texts for mark in ",[{")
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value
        else:
            continue
        count += len(value)
        if count > MAX_VALUES:
            raise ValueError(
                f"messages, tools and chat_template_kwargs hold more than {MAX_VALUES:,} JSON values. "
                "Offer fewer tools, or leave out the oldest turns."
            )


def normalize_messages(messages: object) -> list[Message]:
    """Copies of the messages, each with a role, and with a string or None as its content."""
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError(
            f"A conversation is a list of one or more messages, not {_show(messages)}. "
            "Pass one such as [{'role': 'user', 'content': 'Hi'}]."
        )
    return [_normalize(message, f"messages[{i}]") for i, message in enumerate(messages)]


def normalize_tools(tools: object) -> list[Mapping[str, Any]] | None:
    """None for no tools: templates tend to ask whether `tools` is none, not whether it is empty."""
    return None if tools is None else _objects(tools, "tools") or None


def with_arguments(message: Message, convert: Callable[[Any], Any]) -> Message:
    """With `convert` applied to the arguments of each of its calls."""

    def converted(call: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(function := call.get("function"), Mapping):
            return call
        return {**call, "function": {**function, "arguments": convert(function["arguments"])}}

    return message | {"tool_calls": list(map(converted, message["tool_calls"]))} if "tool_calls" in message else message


def as_object(arguments: Any) -> Any:
    try:
        return json.loads(arguments, parse_int=_integer)
    except (TypeError, ValueError, RecursionError):
        return arguments  # an object already, or a model's malformed call, which must not end the conversation


def as_mapping(arguments: Any) -> Mapping[str, Any]:
    """For a template that loops over them, and would drop a malformed call's text or fail on it."""
    value = as_object(arguments)
    return value if isinstance(value, Mapping) else {"arguments": arguments}


def with_short_ids(message: Message) -> Message:
    """Mistral's templates take only call ids of nine letters and digits."""

    def short(call_id: object) -> object:
        if isinstance(call_id, str) and len(call_id) == 9:
            return call_id
        return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]

    if "tool_calls" in message:
        return message | {"tool_calls": [{**call, "id": short(call.get("id"))} for call in message["tool_calls"]]}
    return message | {"tool_call_id": short(message.get("tool_call_id"))} if message["role"] == "tool" else message


def _integer(digits: str) -> int:
    if len(digits) > _MAX_DIGITS:
        raise ValueError("The integer is too long.")
    return int(digits)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _normalize(original: object, name: str) -> Message:
    if not isinstance(original, Mapping):
        raise ValueError(f"{name} is {_show(original)}. A message must be a dict with a role and content.")
    # Clients send null for an absent field, but templates ask whether the key is there.
    message = {key: value for key, value in original.items() if value is not None}
    role = message.get("role")
    if not role or not isinstance(role, str):
        raise ValueError(f"{name} needs a role, such as 'system', 'user' or 'assistant', not {_show(role)}.")
    if tool_calls := _objects(message.pop("tool_calls", []), f"{name}.tool_calls"):
        if any(call.get("type") == "custom" for call in tool_calls):
            raise ValueError(f"{name}.tool_calls holds a custom tool's call, which is not supported. Use a function.")
        message["tool_calls"] = list(map(_call, tool_calls))
    if message.get("images"):  # Ollama's form
        raise not_text(f"{name}.images", "an image")
    if "function_call" in message:
        raise ValueError(f"{name}.function_call is not supported. Use tool_calls.")
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])
    # A reply that was cut off inside its thought has null content, and clients send it back.
    content = message.get("content", "" if role == "assistant" and not tool_calls else None)
    message["content"] = None if content is None and tool_calls else _text(content, f"{name}.content")
    if refusal := _text(message.pop("refusal", ""), f"{name}.refusal"):
        message["content"] = Parts([message["content"], refusal]) if message["content"] else refusal
    return message


def _call(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """Clients send the arguments of a function that takes none as empty text, as null, or not at all."""
    if not isinstance(function := call.get("function"), Mapping):
        return call
    values = (function.get(key) for key in ARGUMENT_KEYS)
    given = [value for value in values if (value.strip() if isinstance(value, str) else value is not None)]
    return {**call, "function": {**function, "arguments": given[0] if given else "{}"}}


def _text(content: object, name: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise ValueError(
            f"{name} is {_show(content)}. It must be a string or a list of text parts; "
            "only an assistant's message may go without."
        )
    return Parts([_part(part, f"{name}[{i}]") for i, part in enumerate(content)])


def _part(part: object, name: str) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case Mapping():
            kind = str(part.get("type") or list(part))
            if medium := next((_MEDIA[word] for word in _MEDIA if word in kind), None):
                raise not_text(name, medium)
    raise ValueError(f"{name} is {_show(part)}. Only text parts are supported: {{'type': 'text', 'text': '...'}}.")


def not_text(name: str, medium: str) -> ValueError:
    return ValueError(
        f"{name} is {medium}, but SpecStream runs only a model's text part, even if it has others. "
        "Remove it, or put a description or a transcript in its place."
    )


def _objects(value: object, name: str) -> list[Mapping[str, Any]]:
    if not isinstance(value, list | tuple) or not all(isinstance(item, Mapping) for item in value):
        raise ValueError(f"{name} is {_show(value)}. It must be a list of dicts, as in OpenAI's API.")
    return list(value)


def _show(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
