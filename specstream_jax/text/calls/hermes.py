"""JSON in <tool_call> tags, as Hermes, Qwen2.5, Qwen3, SmolLM3 and Granite 4 write it."""

import re

from specstream_jax.text.calls.interface import ArgumentRules, CallFormat, literal
from specstream_jax.text.calls.json_reader import JsonReader

CALL = "<tool_call>"
END_CALL = "</tool_call>"


def _grammar(name: str, arguments: ArgumentRules) -> str:
    start = f'\n{{"name": {literal(name)}, "arguments": '
    return " ".join([literal(start), arguments.as_json(after=CALL + start), literal("}\n" + END_CALL)])


HERMES = CallFormat(
    sign=re.compile(CALL + r"""\s*\{\s*["']"""),
    opening=CALL,
    closing=END_CALL,
    separator="\n",
    reader=lambda _functions, _strict: JsonReader(),
    grammar=_grammar,
)
