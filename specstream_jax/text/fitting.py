"""Templates leave out, in silence, what they were not written for. This rewrites a chat until all of it is shown."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from specstream_jax.text.calls.hermes import CALL, END_CALL
from specstream_jax.text.dialect import Dialect, Variables
from specstream_jax.text.escapes import Marks
from specstream_jax.text.messages import Message, as_object, as_text

_SYSTEM = ("system", "developer")
_TOLD = ("user", "tool")  # the other roles that speak to the model
_CALLS, _TOOLS = "tool_calls", "tools"


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Mapping[str, Any]] | None


class _Item(NamedTuple):
    """A message's content, a call or a tool."""

    kind: str  # the message's role, or _CALLS or _TOOLS
    name: str


def fit(chat: Chat, dialect: Dialect, variables: Variables) -> Chat:
    """Renders a copy in which every text is a mark, and keeps each rewrite after which fewer marks are missing."""
    marks = Marks()
    marked = _marked(chat, marks)

    def missing(chat: Chat) -> list[_Item] | None:
        try:
            text = dialect.render(dialect.translate(chat.messages), {**variables, "tools": chat.tools})
        except ValueError:
            return None
        return marks.missing_from(text) + _hoisted(chat, text)

    lost = missing(marked)
    for repair in _REPAIRS:
        if lost is None and (lost := missing(repair(marked))) is not None:
            chat = repair(chat)
            marked = repair(marked)
    if lost is None:
        return chat  # the template's own error says more
    for kinds, rewrite in _REWRITES:
        if any(item.kind in kinds for item in lost):
            rewritten = rewrite(marked)
            still_lost = missing(rewritten)
            if still_lost is not None and len(still_lost) < len(lost):
                chat = rewrite(chat)
                marked = rewritten
                lost = still_lost
    if lost:
        raise _refusal(lost[0])
    return chat


def _hoisted(marked: Chat, text: str) -> list[_Item]:
    """A later system message that the template moves to the top is as bad as lost: no turn would find the cache."""
    _, rest = _split_system(marked)
    said = [message for message in rest if message["content"]]
    later = [message for message in said if message["role"] in _SYSTEM]
    if later and 0 <= text.find(later[-1]["content"]) < text.find(said[0]["content"]):
        return [_Item("system", "A system message after the first turn")]
    return []


def _refusal(item: _Item) -> ValueError:
    if item.kind not in (*_SYSTEM, "user", "assistant", "tool", _CALLS, _TOOLS):
        return ValueError(
            f"{item.name} would be lost: the chat template does not know the role {item.kind!r}. "
            "Use 'system', 'user', 'assistant' or 'tool'."
        )
    return ValueError(
        f"{item.name} would be lost: the chat template leaves it out of the prompt. "
        "Remove it, or give a chat_template that shows it."
    )


def _marked(chat: Chat, marks: Marks) -> Chat:
    messages = []
    for index, original in enumerate(chat.messages):
        message = dict(original)
        if message["content"]:
            message["content"] = marks.add(_Item(message["role"], f"messages[{index}].content"))
        if _CALLS in message:
            item = _Item(_CALLS, f"messages[{index}].tool_calls")
            message[_CALLS] = [_renamed(call, item, marks) for call in message[_CALLS]]
        messages.append(message)
    tools = [_renamed(tool, _Item(_TOOLS, f"tools[{index}]"), marks) for index, tool in enumerate(chat.tools or ())]
    return Chat(messages, tools or None)


def _renamed(holder: Mapping[str, Any], item: _Item, marks: Marks) -> Mapping[str, Any]:
    """A tool or a call, with a mark as its function's name."""
    if isinstance(holder.get("function"), Mapping):
        return {**holder, "function": _renamed(holder["function"], item, marks)}
    return {**holder, "name": marks.add(item)} if "name" in holder else holder


def _split_system(chat: Chat) -> tuple[list[Message], list[Message]]:
    """The system messages that open the chat, and all the rest."""
    system = list(itertools.takewhile(_is_system, chat.messages))
    return system, chat.messages[len(system) :]


def _is_system(message: Message) -> bool:
    return message["role"] in _SYSTEM


def _joined(messages: list[Message]) -> str:
    return "\n\n".join(message["content"] for message in messages if message["content"])


def _one_system_message(chat: Chat) -> Chat:
    system, rest = _split_system(chat)
    opening = [system[0] | {"role": "system", "content": _joined(system)}] if system else []
    return chat._replace(messages=opening + _system_in_place(rest))


def _system_as_user(chat: Chat) -> Chat:
    system, rest = _split_system(chat)
    return chat._replace(messages=_opened_with(_joined(system), _system_in_place(rest)))


def _system_in_place(messages: list[Message]) -> list[Message]:
    """Each system message joins the user's message or the result next to it, so that earlier turns stay as they were.

    A user's turn of its own is the last resort: some templates refuse two in a row, and Qwen's drop the thoughts
    before one.
    """
    placed: list[Message] = []
    waiting: list[Message] = []  # those after an assistant's message
    for are_system, group in itertools.groupby(messages, _is_system):
        run = list(group)
        if not are_system:
            if waiting and run[0]["role"] in _TOLD:
                run[0] = run[0] | {"content": _joined([*waiting, run[0]])}
            elif waiting:
                placed.append({"role": "user", "content": _joined(waiting)})
            waiting = []
            placed += run
        elif placed and placed[-1]["role"] in _TOLD:
            placed[-1] = placed[-1] | {"content": _joined([placed[-1], *run])}
        else:
            waiting = run
    return [*placed, {"role": "user", "content": _joined(waiting)}] if waiting else placed


def _opened_with(text: str, messages: list[Message]) -> list[Message]:
    """No system message is added, since that would displace the template's default one."""
    opening: Message = {"role": "user", "content": text}
    if messages and messages[0]["role"] in (*_SYSTEM, "user"):
        return [messages[0] | {"content": _joined([opening, messages[0]])}, *messages[1:]]
    return [opening, *messages]


def _tools_as_text(chat: Chat) -> Chat:
    lines = ["These functions can be called:", *(as_text(tool.get("function", tool)) for tool in chat.tools or ())]
    return Chat(_opened_with("\n".join(lines), chat.messages), None)


def _calls_apart(chat: Chat) -> Chat:
    """DeepSeek's template shows a message's calls only if it has no text, and Llama's its text only if it has none."""
    messages = []
    for message in chat.messages:
        if _CALLS not in message:
            messages.append(message)
        elif message["content"]:
            messages += [_without_calls(message), {"role": message["role"], "content": None, _CALLS: message[_CALLS]}]
        else:
            messages.append(message | {"content": None})
    return chat._replace(messages=messages)


def _one_call_each(chat: Chat) -> Chat:
    messages = []
    for message in chat.messages:
        first, *others = message.get(_CALLS, [None])
        messages.append(message | {_CALLS: [first]} if others else message)
        messages += [{"role": message["role"], "content": None, _CALLS: [call]} for call in others]
    return chat._replace(messages=messages)


def _without_calls(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != _CALLS}


def _calls_as_text(chat: Chat) -> Chat:
    """As the model is made to write them under a tool_choice."""

    def spelled(call: Mapping[str, Any]) -> str:
        match call:
            case {"function": {"name": name, "arguments": arguments}}:
                call = {"name": name, "arguments": as_object(arguments)}
        return f"{CALL}\n{as_text(call)}\n{END_CALL}"

    def rewritten(message: Message) -> Message:
        texts = [message["content"], *map(spelled, message[_CALLS])]
        return _without_calls(message) | {"content": "\n".join(filter(None, texts))}

    return chat._replace(messages=[rewritten(each) if _CALLS in each else each for each in chat.messages])


def _results_as_user(chat: Chat) -> Chat:
    messages: list[Message] = []
    for are_results, run in itertools.groupby(chat.messages, lambda message: message["role"] == "tool"):
        if are_results:
            texts = [f"<tool_response>\n{message['content']}\n</tool_response>" for message in run]
            messages.append({"role": "user", "content": "\n".join(texts)})
        else:
            messages += run
    return chat._replace(messages=messages)


# For a template that fails. Some allow one system message, where a client sends a system's and a developer's.
# Llama's allows one call in a message, and Mistral's older ones no role but the user's and the assistant's.
_REPAIRS: list[Callable[[Chat], Chat]] = [
    _one_system_message,
    _one_call_each,
    lambda chat: _results_as_user(_calls_as_text(chat)),
    lambda chat: _results_as_user(_calls_as_text(_one_system_message(chat))),
]

# What each may bring back. The least change comes first.
_REWRITES: list[tuple[tuple[str, ...], Callable[[Chat], Chat]]] = [
    (_SYSTEM, _one_system_message),
    (_SYSTEM, _system_as_user),
    ((_TOOLS,), _tools_as_text),
    ((_CALLS, "assistant"), _calls_apart),
    ((_CALLS, "assistant"), _calls_as_text),
    (("tool",), _results_as_user),
]
