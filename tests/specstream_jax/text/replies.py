"""Writes calls as models do, and reads a reply as a client does."""

import itertools
import json

from specstream_jax.text.calls.interface import MoreArguments, ToolCall
from specstream_jax.text.reply import Content, Reasoning, ReplyParser, Thinking


def xml_call(name, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def parse(pieces, thinking=Thinking.POSSIBLE, find_calls=True, tools=None):
    """The parts, joined up, with content as strings. A call that broke is known by its arguments, and left out."""
    parser = ReplyParser(thinking, find_calls, tools)
    parts = []
    for part in [*(part for piece in pieces for part in parser.push(piece)), *parser.push("", last=True)]:
        if isinstance(part, MoreArguments):
            parts[-1] = ToolCall(parts[-1].name, parts[-1].arguments + part.text)
        else:
            parts.append(part)
    text = "".join(pieces)
    assert parser.settled == len(text)
    assert all(text.startswith(*part) for part in parts if isinstance(part, Content))
    joined = []
    for kind, group in itertools.groupby(filter(_is_sound, parts), type):
        run = list(group)
        if kind is ToolCall:
            joined += run
        else:
            whole = "".join(part.text for part in run)
            joined.append(whole if kind is Content else Reasoning(whole))
    return joined


def _is_sound(part):
    try:
        return not isinstance(part, ToolCall) or isinstance(json.loads(part.arguments), dict)
    except ValueError:
        return False
