"""Arguments whose strings have no quotes, so that only the tool's schema tells 10 from "10"."""

import ast
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from specstream_jax.text.calls.interface import literal
from specstream_jax.text.references import Located, References

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Qwen3.5's template writes them

_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_FIRST_CHARACTERS = {"number": "-0123456789", "array": "[", "object": "{"}
_LONGEST_WORD = len("false")
BARE_NAME = "[^>\n]{1,1024}"  # of a function or a parameter: the grammar allows only what the reader reads
_DEEPEST = 64  # of references and unions within one another


class Kinds(NamedTuple):
    """What a value may be."""

    types: frozenset[str]  # an integer is a "number"
    strings: frozenset[str] = frozenset()  # those that the schema lists


ANYTHING = Kinds(frozenset([*_TYPES.values(), "null"]))


class Typing:
    """Reads types from a schema, however faulty: what it does not understand may be anything."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._root = Located(schema).with_own_base()
        self._references = References(self._root)

    def of_parameter(self, key: str) -> Kinds:
        def own(part: Located) -> Kinds:
            if isinstance(properties := part.value.get("properties"), Mapping) and key in properties:
                return self.of(part.child("properties", key))
            if "additionalProperties" in part.value and "patternProperties" not in part.value:
                return self.of(part.child("additionalProperties"))
            return ANYTHING

        kinds = self._combined(self._root, own, {}, 0)
        return kinds if kinds.types else ANYTHING

    def of(self, part: Located) -> Kinds:
        return self._combined(part, _own_kinds, {}, 0)

    def _combined(self, part: Located, own: Callable[[Located], Kinds], known: dict[int, Kinds], depth: int) -> Kinds:
        if not isinstance(part.value, Mapping) or depth > _DEEPEST:
            return Kinds(frozenset()) if part.value is False else ANYTHING
        if id(part.value) in known:
            return known[id(part.value)]
        known[id(part.value)] = ANYTHING  # for a reference to itself

        def members(keyword: str) -> list[Kinds]:
            listed = part.children(keyword) if isinstance(part.value.get(keyword), list | tuple) else []
            return [self._combined(member, own, known, depth + 1) for member in listed]

        rules = [own(part), *members("allOf")]
        rules += [_joined(union, frozenset.union) for union in (members("anyOf"), members("oneOf")) if union]
        if isinstance(part.value.get("$ref"), str) and (target := self._references.target(part)):
            rules.append(self._combined(target, own, known, depth + 1))
        known[id(part.value)] = _joined(rules, frozenset.intersection)
        return known[id(part.value)]


def _joined(all_kinds: list[Kinds], join: Callable[..., frozenset[str]]) -> Kinds:
    strings = frozenset(string for each in all_kinds for string in each.strings)
    return Kinds(join(*(each.types for each in all_kinds)), strings)


def _own_kinds(part: Located) -> Kinds:
    named = part.value.get("type")
    names = [str(name) for name in (named if isinstance(named, list | tuple) else [named])]
    types = frozenset("number" if name == "integer" else name for name in names) & ANYTHING.types or ANYTHING.types
    listed = [part.value["const"]] if "const" in part.value else part.value.get("enum")
    if not isinstance(listed, list | tuple):
        return Kinds(types)
    return Kinds(types.intersection(map(_type_of, listed)), frozenset(_strings(listed)))


def _strings(values: Iterable[Any]) -> list[str]:
    return [value for value in values if isinstance(value, str)]


def _type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


class BareValue:
    """Turns a value's text into JSON. A string is passed on as it comes, once it can be nothing else."""

    def __init__(self, kinds: Kinds) -> None:
        self._kinds = kinds
        self._other_starts = "".join(_FIRST_CHARACTERS.get(name, "") for name in kinds.types)
        self._held: list[str] = []
        self._length = 0
        self._is_string = False

    def add(self, text: str) -> str:
        if self._is_string or not text:
            return literal(text)[1:-1]
        self._held.append(text)
        self._length += len(text)
        may_be_other = self._length <= _LONGEST_WORD or self._held[0][0] in self._other_starts
        if "string" not in self._kinds.types or (may_be_other and len(self._kinds.types) > 1):
            return ""
        self._is_string = True
        return literal("".join(self._held))[:-1]

    def close(self) -> str:
        if self._is_string:
            return '"'
        text = "".join(self._held)
        return self._as_other_type(text) or literal(text)

    def _as_other_type(self, text: str) -> str | None:
        """What does not fit the schema is still passed on, for the tool to say what is wrong."""
        trimmed = text.strip()
        try:
            value = self._read(trimmed)
            spelled = json.dumps(value, ensure_ascii=False, allow_nan=False)
        except (ValueError, RecursionError, SyntaxError, TypeError, MemoryError):
            return None
        if "string" not in self._kinds.types:
            return spelled
        fits = _type_of(value) in self._kinds.types - {"string"}
        return spelled if fits and text == trimmed and text not in self._kinds.strings else None

    def _read(self, text: str) -> Any:
        """Models that write `True` and `None` also write lists and objects as Python does."""
        try:
            return json.loads(PYTHON_WORDS.get(text, text), strict=False)
        except ValueError:
            if "string" in self._kinds.types or not text.startswith(("[", "{")):
                raise
            return ast.literal_eval(text)
