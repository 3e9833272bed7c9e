"""A schema's strings as Lark terminals, for calls that write them with no quotes or escapes."""

from specstream_jax.api.grammar import formats
from specstream_jax.api.grammar.patterns import as_whole_match
from specstream_jax.api.grammar.schemas import Schema
from specstream_jax.text.calls.bare_values import PYTHON_WORDS
from specstream_jax.text.calls.interface import literal

ANY_TEXT = "/(?s:.*)/"

_WORDS = {spelled: f"({spelled}|{word})" for word, spelled in PYTHON_WORDS.items()}
# All bytes, which is the opposite of nothing. After ANY_TEXT, a negation would leave the invalid UTF-8, and llguidance
# would try every length up to a maxLength to learn that none of it fits.
_ANY_BYTES = '~("a" & "b")'
_LATER_LINES = rf'("\n" {_ANY_BYTES})?'
# What would be read as another type. The lexer, which never goes back, must also know it by the first line's end.
_LOOKS = {
    "null": f"/{_WORDS['null']}/ {_LATER_LINES}",
    "boolean": f"/{_WORDS['true']}|{_WORDS['false']}/ {_LATER_LINES}",
    "number": rf"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/ {_LATER_LINES}",
    "array": f'"[" {_ANY_BYTES}',
    "object": f'"{{" {_ANY_BYTES}',
}


def strings_of(rules: list[Schema], other_types: list[str]) -> str | None:
    """Those that fit all the rules, and are not taken for one of the other types. None if there are plainly none."""
    terms = []
    for rule in rules:
        types = rule.get("type", "string")
        if "string" not in ([types] if isinstance(types, str) else types):
            return None
        for listed in _lists(rule):
            strings = [literal(value) for value in listed if isinstance(value, str)]
            if not strings:
                return None
            terms.append(f"({' | '.join(strings)})")
        if "minLength" in rule or "maxLength" in rule:
            terms.append(f"/(?s:.{{{rule.get('minLength', 0)},{rule.get('maxLength', '')}}})/")
        if "pattern" in rule:
            terms.append(_regex(as_whole_match(rule["pattern"])))
        if "format" in rule:
            terms += map(_regex, formats.BARE[rule["format"]])
    unlike = [] if is_listed(rules) else [f"~({_LOOKS[name]})" for name in other_types]
    return " & ".join([ANY_TEXT, *terms, *unlike])


def is_listed(rules: list[Schema]) -> bool:
    return any(map(_lists, rules))


def without(tag: str) -> str:
    return f"~({_ANY_BYTES} {literal(tag)} {_ANY_BYTES})"


def _lists(rule: Schema) -> list[list[object]]:
    return ([[rule["const"]]] if "const" in rule else []) + ([rule["enum"]] if "enum" in rule else [])


def _regex(pattern: str) -> str:
    import llguidance

    return f"/{llguidance.regex_to_lark(pattern, 'dw')}/"  # as in JavaScript, \d and \w are ASCII
