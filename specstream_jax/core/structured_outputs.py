"""vLLM's `structured_outputs`: the ways to say which texts an answer may be."""

from collections.abc import Callable, Mapping
from typing import Any

from specstream_jax.core import checks

FIELD = "structured_outputs"
GUIDED = ("guided_choice", "guided_regex", "guided_json", "guided_grammar")  # its older spellings
MAX_CHOICES = 20_000
MAX_TEXT_CHARACTERS = 1_000_000  # of a grammar, or of a schema as JSON text

_ALWAYS_SO = ("disable_any_whitespace", "disable_fallback")  # the JSON has one layout, and there is one backend


def checked(name: str, value: Any) -> dict[str, Any] | None:
    """With only the key that says something. Clients that dump a whole object send the others as null or false."""
    if not isinstance(value, Mapping):
        raise checks.invalid(name, value, 'an object such as {"choice": ["yes", "no"]}')
    given = {key: each for key, each in value.items() if each is not None and each is not False}
    kinds = [key for key in given if key not in _ALWAYS_SO]
    for kind in kinds:
        if kind not in _CHECKS:
            raise ValueError(f"{name}.{str(kind)[:80]} is not supported. Use one of {', '.join(_CHECKS)}.")
    if len(kinds) > 1:
        raise ValueError(f"{name} has both {kinds[0]} and {kinds[1]}. Give one of them.")
    return {kind: _CHECKS[kind](f"{name}.{kind}", given[kind]) for kind in kinds} or None


def with_guided(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a request, with a `guided_*` one spelled as `structured_outputs`."""
    given = [name for name in (*GUIDED, FIELD) if fields.get(name) is not None]
    if len(given) > 1:
        raise ValueError(f"{given[0]} cannot be used with {given[1]}. Give one of them.")
    others = {name: value for name, value in fields.items() if name not in GUIDED}
    guided = {name.removeprefix("guided_"): fields[name] for name in given if name != FIELD}
    return others | {FIELD: guided} if guided else others


def as_format(structured: Mapping[str, Any]) -> dict[str, Any]:
    """In the shape of a `response_format`, with types that only this field has."""
    [(kind, value)] = structured.items()
    if kind == "json_object":
        return {"type": "json", "value": {"type": "object"}}
    return {"type": kind, "value": value}


def field_of(answer_format: Mapping[str, Any]) -> str:
    """The one to name in an error."""
    return "response_format" if answer_format["type"] in ("json_object", "json_schema") else FIELD


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= MAX_TEXT_CHARACTERS:
        raise checks.invalid(name, value, f"text of 1 to {MAX_TEXT_CHARACTERS:,} characters")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise checks.invalid(name, value, "text without a lone surrogate") from None
    return value


def _choices(name: str, value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | tuple) or not 0 < len(value) <= MAX_CHOICES:
        raise checks.invalid(name, value, f"a list of 1 to {MAX_CHOICES:,} strings")
    return tuple(_text(f"{name}[{index}]", choice) for index, choice in enumerate(value))


def _schema(name: str, value: Any) -> dict[str, Any]:
    schema = checks.json_object(name, _text(name, value) if isinstance(value, str) else value)
    return dict(checks.shallow(name, schema))


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "choice": _choices,
    "regex": _text,
    "json": _schema,
    "json_object": checks.boolean,
    "grammar": _text,
}
