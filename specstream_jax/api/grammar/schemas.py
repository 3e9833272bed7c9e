"""Rewrites a JSON schema of any draft as one that llguidance holds, and that allows nothing more.

It recurses only as deep as the JSON is nested. What a `$ref` names waits in a queue.
"""

import math
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from specstream_jax.api.grammar import formats
from specstream_jax.api.grammar.budget import MAX_PATTERN_CHARACTERS, Budget, LimitError
from specstream_jax.api.grammar.patterns import in_rust_syntax, without_look_ahead
from specstream_jax.api.grammar.unions import tagged_members
from specstream_jax.text.references import Located, References

Schema = dict[str, Any]

UNIQUE = "x-unique"  # llguidance passes over it, and `sets` enforces it
DEFINITIONS = "#/$defs/"

_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_UNENFORCEABLE = (
    *("not", "then", "else", "contains", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
)
_COMBINING = ("anyOf", "allOf", "oneOf", *_UNENFORCEABLE)
_STRING_RULES = ("const", "enum", "pattern", "format", "minLength", "maxLength")
_FORMAT_RULES = [[{"pattern": pattern}] for pattern in formats.PATTERNS.values()]
_FALLIBLE = ("pattern", "patternProperties", "oneOf", "minProperties", "maxProperties", "multipleOf")
_EXACT = 2**53  # llguidance reads numbers as float64
_INT64 = 2**63 - 1024  # and then integers as int64


class SchemaError(ValueError):
    """Its message names a keyword and its place."""


class Rewriter:
    def __init__(self, schema: Mapping[str, Any], budget: Budget, lenient: bool = False, patterns: bool = True) -> None:
        """If `lenient`, what cannot be enforced is passed over. Without `patterns`, so is every pattern."""
        self.fallible: dict[str, str] = {}  # for a definition that llguidance may refuse, its keywords and place
        self._root = Located(schema).with_own_base()
        self._budget = budget
        self._lenient = lenient
        self._patterns = patterns
        self._references = References(self._root)
        self._names: dict[Any, str] = {}
        self._queue: list[tuple[str, Located]] = []
        self._definitions: Schema = {}
        self._prefix = ""

    def rewrite(self, prefix: str = "d") -> Schema:
        """The names of the definitions start with `prefix`."""
        self._prefix = prefix
        root = self._schema(self._root)
        while self._queue:
            name, part = self._queue.pop()
            self._definitions[name] = self._schema(part)
        return (root if isinstance(root, dict) else {"allOf": [root]}) | {"$defs": self._definitions}

    def _schema(self, part: Located) -> Schema | bool:
        self._budget.check()
        if isinstance(part.value, bool):
            return part.value
        if not isinstance(part.value, Mapping):
            raise SchemaError(f"{part.pointer()} must be a schema, not {reprlib.repr(part.value)}")
        if part.value.get("not") in ({}, True):
            return False
        schema = self._keywords(part, part.value)
        if "propertyNames" in part.value:
            self._property_names(part, schema)
        if "$ref" in schema and schema.keys() == {"$ref", "type"} and self._repeats_type(part):
            del schema["type"]  # llguidance refuses a recursive $ref that has siblings
        return self._set_apart(schema, part)

    def _keywords(self, part: Located, keywords: Iterable[str]) -> Schema:
        schema: Schema = {}
        for keyword in keywords:  # in order, which is that of the reply's properties
            for key, value in self._keyword(part, keyword).items():
                schema[key] = schema.get(key, []) + value if key == "allOf" else value
        return schema

    def _keyword(self, part: Located, keyword: str) -> Schema:
        value = part.value[keyword]
        match keyword:
            case _ if value is None and keyword != "const":  # how typed clients write an unset keyword
                return {}
            case "type":
                types = value if isinstance(value, list | tuple) else [value]
                self._expect(all(each in _TYPES for each in types), part, keyword, f"of {', '.join(_TYPES)}")
                return {keyword: value}
            case "const":
                return self._constants(part, keyword, [value])
            case "enum":
                self._expect(isinstance(value, list | tuple), part, keyword, "a list")
                self._budget.spend("enum values", len(value))
                return self._constants(part, keyword, value)
            case "$ref":
                return self._reference(part)
            case "anyOf" | "allOf" | "prefixItems":
                return {keyword: self._schemas(part, keyword)}
            case "oneOf":
                return self._one_of(part)
            case "items" if isinstance(value, list | tuple):  # a tuple, before draft 2020-12
                rest = self._schema(part.child("additionalItems")) if "additionalItems" in part.value else True
                return {"prefixItems": self._schemas(part, keyword), "items": rest}
            case "items" | "additionalProperties":
                return {keyword: self._schema(part.child(keyword))}
            case "uniqueItems" if value is True:
                return {UNIQUE: True}
            case "properties" | "patternProperties":
                self._expect(isinstance(value, Mapping), part, keyword, "an object")
                self._budget.spend("properties", len(value))
                return {keyword: dict(zip(value, map(self._schema, part.children(keyword)), strict=True))}
            case "required" if isinstance(value, bool) and part.value.get("type", "object") != "object":
                return {}  # often written as in draft 3; later drafts apply it only to objects
            case "required":
                names = isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)
                self._expect(names, part, keyword, "a list of names")
                return {keyword: list(value)}
            case "pattern" if self._patterns:
                return self._pattern(part)
            case "format" if value in formats.ENFORCED:
                return _format(value, beside_pattern="pattern" in part.value)
            case "multipleOf":
                self._expect(_is_number(value) and 0 < value < math.inf, part, keyword, "a number above 0")
                return {keyword: value}
            case _ if keyword in _COUNTS:
                self._expect(_is_number(value) and value >= 0 and value % 1 == 0, part, keyword, "a whole number")
                return {} if keyword.startswith("max") and value >= 2**31 - 1 else {keyword: int(value)}
            case _ if keyword in _BOUNDS:
                return self._bound(part, keyword)
            case _ if keyword in _UNENFORCEABLE and not _asks_nothing(part.value, keyword):
                return self._unenforceable(part, "if" if keyword in ("then", "else") else keyword, "is not supported")
        return {}  # an annotation

    def _schemas(self, part: Located, keyword: str) -> list[Schema | bool]:
        self._expect(isinstance(part.value[keyword], list | tuple), part, keyword, "a list of schemas")
        return list(map(self._schema, part.children(keyword)))

    def _constants(self, part: Located, keyword: str, values: Any) -> Schema:
        pending = list(values)
        while pending:
            value = pending.pop()
            if isinstance(value, Mapping | list | tuple):
                pending += value.values() if isinstance(value, Mapping) else value
            elif not (isinstance(value, str | bool | None) or (_is_number(value) and abs(value) <= _EXACT)):
                return self._unenforceable(part, keyword, f"holds {reprlib.repr(value)}, not JSON within ±2^53")
        return {keyword: part.value[keyword]}

    def _bound(self, part: Located, keyword: str) -> Schema:
        value = part.value[keyword]
        if isinstance(value, bool) and keyword.startswith("exclusive"):  # draft 4
            return {keyword: value}
        self._expect(_is_number(value), part, keyword, "a number")
        if abs(value) <= _EXACT:
            return {keyword: value}
        if (value > 0) != keyword.endswith("aximum"):
            return self._unenforceable(part, keyword, "allows only numbers past ±2^53")
        if abs(value) == math.inf:
            return {}
        within = math.nextafter(min(abs(value), _INT64), 0)
        return {keyword: within if value > 0 else -within}

    def _pattern(self, part: Located) -> Schema:
        pattern = part.value["pattern"]
        self._expect(isinstance(pattern, str), part, "pattern", "a string")
        if len(pattern) > MAX_PATTERN_CHARACTERS:
            raise LimitError(
                f"has a pattern of more than {MAX_PATTERN_CHARACTERS:,} characters at {part.pointer()}. Shorten it."
            )
        patterns = without_look_ahead(pattern)
        if patterns is None:
            return self._unenforceable(
                part, "pattern", "has a look-behind, a word boundary or an unsupported look-ahead"
            )
        *others, last = map(in_rust_syntax, patterns)
        return {"pattern": last} | ({"allOf": [{"pattern": each} for each in others]} if others else {})

    def _reference(self, part: Located) -> Schema:
        self._expect(isinstance(part.value["$ref"], str), part, "$ref", "a string")
        target = self._references.target(part)
        if target is None:
            raise SchemaError(f"$ref at {part.pointer()} names {part.value['$ref'][:200]}, which is not in the schema")
        return self._defined(target, [])

    def _repeats_type(self, part: Located) -> bool:
        target = self._references.target(part)
        return bool(target and isinstance(target.value, Mapping) and target.value.get("type") == part.value["type"])

    def _one_of(self, part: Located) -> Schema:
        self._expect(isinstance(part.value["oneOf"], list | tuple), part, "oneOf", "a list of schemas")
        members = None if "anyOf" in part.value else tagged_members(part, self._references)
        if members is None:
            return {"oneOf": self._schemas(part, "oneOf")}  # llguidance may prove in other ways that none overlap
        return {"anyOf": [self._defined(member, tags) for member, tags in members]}

    def _defined(self, part: Located, also_required: list[str]) -> Schema:
        key = (part.path, *also_required)
        if key not in self._names:
            self._budget.spend("$ref targets", 1)
            if also_required and isinstance(required := part.value.get("required") or [], list | tuple):
                part = part._replace(value={**part.value, "required": [*required, *also_required]})
            self._names[key] = self._new_name()
            self._queue.append((self._names[key], part))
        return {"$ref": DEFINITIONS + self._names[key]}

    def _set_apart(self, schema: Schema, part: Located) -> Schema:
        """llguidance's errors name the definition that they arise in, and no other place."""
        keywords = [keyword for keyword in _FALLIBLE if keyword in schema]
        if not keywords:
            return schema
        name = self._new_name()
        self._definitions[name] = schema
        self.fallible[name] = f"{' or '.join(keywords)} at {part.pointer()}"
        return {"$ref": DEFINITIONS + name}

    def _new_name(self) -> str:
        name = f"{self._prefix}{len(self._definitions)}"
        self._definitions[name] = True
        return name

    def _property_names(self, part: Located, schema: Schema) -> None:
        """A record's keys become `properties` if they are listed, and else `patternProperties`."""
        rules = self._key_rules(part.child("propertyNames"))
        if rules in ({}, {"type": "string"}):
            return
        keys = _keys(rules) if rules else None
        if keys is None or schema.get("properties") or "patternProperties" in schema:
            self._unenforceable(part, "propertyNames", "is supported only for a record, and with one kind of rule")
            return
        name = self._new_name()
        self._definitions[name] = schema.get("additionalProperties", True)
        values = {"$ref": DEFINITIONS + name}
        if isinstance(keys, str):
            schema["patternProperties"] = {keys: values}
        else:
            self._budget.spend("properties", len(keys))
            schema["properties"] = dict.fromkeys(keys, values)
        schema["additionalProperties"] = False

    def _key_rules(self, names: Located) -> Schema | None:
        """What a `propertyNames` asks of a string. None if it combines schemas."""
        if names.value is True:
            return {}
        if isinstance(names.value, Mapping) and isinstance(names.value.get("$ref"), str):
            alone = names.value.keys().isdisjoint(_STRING_RULES + _COMBINING)
            names = (alone and self._references.target(names)) or names
        if not isinstance(names.value, Mapping) or not names.value.keys().isdisjoint(("$ref", *_COMBINING)):
            return None
        return self._keywords(names, [keyword for keyword in names.value if keyword in ("type", *_STRING_RULES)])

    def _unenforceable(self, part: Located, keyword: str, reason: str) -> Schema:
        if self._lenient:
            return {}
        raise SchemaError(f"{keyword} at {part.pointer()} {reason}")

    def _expect(self, holds: bool, part: Located, keyword: str, wanted: str) -> None:
        if not holds:
            raise SchemaError(
                f"{keyword} at {part.pointer()} must be {wanted}, not {reprlib.repr(part.value[keyword])}"
            )


def _format(name: str, beside_pattern: bool) -> Schema:
    if name not in formats.PATTERNS:
        return {"format": name}
    rule = {"pattern": formats.PATTERNS[name]}
    return {"allOf": [rule]} if beside_pattern else rule


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value == value  # NaN differs


def _asks_nothing(schema: Mapping[str, Any], keyword: str) -> bool:
    if keyword in ("then", "else") and "if" not in schema:
        return True
    return keyword != "contains" and schema[keyword] in ({}, True)


def _keys(rules: Schema) -> list[str] | str | None:
    """The keys that the rules allow, or a pattern of them."""
    if rules.get("type", "string") != "string":
        return None
    match sorted(rules.keys() - {"type"}):
        case ["enum"]:
            return [key for key in rules["enum"] if isinstance(key, str)]
        case ["const"] if isinstance(rules["const"], str):
            return [rules["const"]]
        case ["pattern"]:
            return str(rules["pattern"])
        case ["allOf", "pattern"] if rules["allOf"] in _FORMAT_RULES:  # zod spells its format out
            return str(rules["pattern"])
        case ["minLength"] | ["maxLength"] | ["maxLength", "minLength"]:
            return rf"^[\s\S]{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    return None
