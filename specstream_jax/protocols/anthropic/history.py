"""Anthropic's `system` and `messages`, as the messages of a chat."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from specstream_jax.core import checks
from specstream_jax.protocols.anthropic import signatures
from specstream_jax.protocols.json_text import Json
from specstream_jax.text.messages import Message, check_size, not_text

# Claude Code opens `system` with this line. It can differ in each request, and then no prefix would match.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_MEDIA = {"image": "an image", "document": "a document that is not text"}
# Only Anthropic's servers can read what these hold.
_OPAQUE = re.compile(r"redacted_thinking|server_tool_use|(?!mcp_)\w+_tool_result")


class _Block(NamedTuple):
    name: str  # its place in the body
    value: Any


def chat_messages(system: Any, messages: Any) -> list[Message]:
    if not isinstance(messages, list) or not messages:
        raise checks.invalid("messages", messages, "a list of one or more messages")
    check_size(messages, None)
    instructions = _joined(_BILLING_LINE.sub("", _text(block)) for block in _blocks(system, "system"))
    chat: list[Message] = [{"role": "system", "content": instructions}] if instructions else []
    # Messages of one role in a row are one turn.
    for role, run in itertools.groupby(_turns(messages), lambda turn: turn[0]):
        blocks = [block for _, content in run for block in content]
        if role == "user":
            chat += _from_user(blocks)
        elif role == "assistant":
            chat.append(_from_assistant(blocks))
        elif text := _joined(map(_text, blocks)):
            chat.append({"role": "system", "content": text})
    if chat and chat[-1] == {"role": "assistant", "content": ""}:
        chat.pop()  # there is nothing to continue
    return chat


def _turns(messages: list[Any]) -> Iterator[tuple[str, list[_Block]]]:
    for index, message in enumerate(messages):
        match message:
            case {"role": "user" | "assistant" | "system" as role, "content": content} if content is not None:
                yield role, _blocks(content, f"messages[{index}].content")
            case _:
                wanted = '{"role": "user", "assistant" or "system", "content": ...}'
                raise checks.invalid(f"messages[{index}]", message, wanted)


def _blocks(content: Any, name: str) -> list[_Block]:
    if content is None:
        return []
    if isinstance(content, str):
        return [_Block(name, {"type": "text", "text": content})]
    if not isinstance(content, list):
        raise checks.invalid(name, content, "a string or a list of content blocks")
    return [_Block(f"{name}[{index}]", block) for index, block in enumerate(content)]


def _from_user(blocks: list[_Block]) -> list[Message]:
    """Results come first, since a template wants them right after their calls."""
    results = [_result(block) for block in blocks if _kind(block) == "tool_result"]
    others = [block for block in blocks if _kind(block) != "tool_result"]
    # Claude Code puts a file that a tool has read beside the result.
    text = _joined(map(_text_or_note if results else _text, others))
    return [*results, {"role": "user", "content": text}] if text or not results else results


def _result(block: _Block) -> Message:
    call_id = block.value.get("tool_use_id")
    if not isinstance(call_id, str):
        raise checks.invalid(f"{block.name}.tool_use_id", call_id, "the id of a tool_use block")
    text = _joined(map(_text_or_note, _blocks(block.value.get("content"), f"{block.name}.content")))
    failed = block.value.get("is_error") is True  # no template has a place for that
    return {"role": "tool", "tool_call_id": call_id, "content": f"Error: {text}" if failed else text}


def _from_assistant(blocks: list[_Block]) -> Message:
    texts = []
    thoughts = []
    calls = []
    for block in blocks:
        kind = _kind(block)
        if kind == "thinking":
            thoughts.append(_thought(block))
        elif kind == "tool_use":
            calls.append(_call(block))
        elif not _OPAQUE.fullmatch(kind):
            texts.append(_text(block))
    message: Message = {"role": "assistant", "content": _joined(texts)}
    if thought := _joined(thoughts):
        message["reasoning_content"] = thought
    if calls:
        message |= {"content": message["content"] or None, "tool_calls": calls}
    return message


def _thought(block: _Block) -> str:
    thought = block.value.get("thinking", "")
    if not isinstance(thought, str):
        raise checks.invalid(f"{block.name}.thinking", thought, "a string")
    return thought or signatures.thought_in(block.value.get("signature"), f"{block.name}.signature")


def _call(block: _Block) -> Json:
    match block.value:
        case {"id": str(call_id), "name": str(name), "input": dict(arguments)}:
            return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    raise checks.invalid(block.name, block.value, '{"type": "tool_use", "id": ..., "name": ..., "input": {...}}')


def _text_or_note(block: _Block) -> str:
    """An agent cannot take back what its tool gave, so a refusal would end the session."""
    if medium := _medium(block):
        return f"[Here was {medium}, which this model cannot read.]"
    return _text(block)


def _text(block: _Block) -> str:
    if medium := _medium(block):
        raise not_text(block.name, medium)
    match block.value:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "tool_reference", "tool_name": str(name)}:
            return f"The tool {name} can be called."
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return _under_headings(block, ("title", "context"), text)
        case {"type": "document", "source": {"type": "content", "content": content}}:
            return _under_headings(block, ("title", "context"), _passages(content, f"{block.name}.source.content"))
        case {"type": "search_result", "content": content}:
            return _under_headings(block, ("title", "source"), _passages(content, f"{block.name}.content"))
    raise checks.invalid(
        block.name, block.value, 'a block that its role may hold, such as {"type": "text", "text": ...}'
    )


def _passages(content: Any, name: str) -> str:
    blocks = _blocks(content, name)
    for block in blocks:
        if _kind(block) != "text":
            raise checks.invalid(block.name, block.value, "a text block")
    return _joined(map(_text, blocks))


def _under_headings(block: _Block, keys: Iterable[str], text: str) -> str:
    headings = [heading for key in keys if isinstance(heading := block.value.get(key), str)]
    return _joined([*headings, text])


def _kind(block: _Block) -> str:
    match block.value:
        case {"type": str(kind)}:
            return kind
    raise checks.invalid(block.name, block.value, 'a content block, such as {"type": "text", "text": ...}')


def _medium(block: _Block) -> str | None:
    match block.value:
        case {"type": "document", "source": {"type": "text" | "content"}}:
            return None
    return _MEDIA.get(_kind(block))


def _joined(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))
