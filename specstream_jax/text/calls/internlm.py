"""JSON between InternLM's action tokens."""

import re

from specstream_jax.text.calls.interface import ArgumentRules, CallFormat, literal
from specstream_jax.text.calls.json_reader import JsonReader

_OPENING = "<|action_start|><|plugin|>"
_CLOSING = "<|action_end|>"


def _grammar(name: str, arguments: ArgumentRules) -> str:
    start = f'\n{{"name": {literal(name)}, "parameters": '
    return " ".join([literal(start), arguments.as_json(after=_OPENING + start), literal("}" + _CLOSING)])


INTERNLM = CallFormat(
    sign=re.compile(re.escape(_OPENING)),
    opening=_OPENING,
    closing=_CLOSING,
    separator="",
    reader=lambda _functions, _strict: JsonReader(),
    grammar=_grammar,
)
