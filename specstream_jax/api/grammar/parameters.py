"""The grammar of arguments that are written one by one, with bare strings and all else in JSON."""

import itertools
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from specstream_jax.api.grammar import bare_strings
from specstream_jax.api.grammar.budget import Budget
from specstream_jax.api.grammar.schemas import DEFINITIONS, Schema, SchemaError
from specstream_jax.text.calls.bare_values import BARE_NAME, Typing
from specstream_jax.text.calls.interface import literal
from specstream_jax.text.references import Located

_OF_WHOLE_OBJECT = ("patternProperties", "minProperties", "maxProperties", "const", "enum")
_REFERENCE = re.compile(rf'"\$ref": "{re.escape(DEFINITIONS)}(\w+)"')
_MOST_ALTERNATIVES = 20_000
_DEEPEST = 64

Alternative = list[Schema]  # a value must fit all of these, whose references and unions are resolved


class Layout(NamedTuple):
    before_key: str
    after_key: str
    end: str  # of a value


class Parameters:
    """`schema` is a `Rewriter`'s. `add_terminal` and `add_json` extend the grammar, and give the new name."""

    def __init__(
        self,
        schema: Schema,
        layout: Layout,
        strict: bool,
        budget: Budget,
        add_terminal: Callable[[str], str],
        add_json: Callable[[Schema, str], str],
    ) -> None:
        self._schema = schema
        self._definitions = schema["$defs"]
        self._layout = layout
        self._strict = strict
        self._budget = budget
        self._add_terminal = add_terminal
        self._add_json = add_json
        self._typing = Typing(schema)

    def lark(self) -> str:
        """They come in the schema's order, as they do in JSON."""
        rules = self._object_rules()
        required = dict.fromkeys(key for rule in rules for key in rule.get("required", ()))
        keys = dict.fromkeys([*(key for rule in rules for key in rule.get("properties", ())), *required])
        items = []
        for key in keys:
            schemas = [rule.get("properties", {}).get(key, rule.get("additionalProperties", True)) for rule in rules]
            opening = self._layout.before_key + key + self._layout.after_key
            value = self._value(schemas, opening) if re.fullmatch(BARE_NAME, key) else None
            if value:
                items.append(f"({literal(opening)} {value}){'' if key in required else '?'}")
            elif key in required:
                raise SchemaError(f"the required property {key[:80]!r} cannot be written")
        others = [rule["additionalProperties"] for rule in rules if "additionalProperties" in rule]
        if (others or not keys) and (value := self._value(others, self._layout.after_key)):
            items.append(f"({self._other_key(list(keys))} {value})*")
        return " ".join(items)

    def _object_rules(self) -> Alternative:
        alternatives = self._alternatives(self._schema)
        if len(alternatives) != 1:
            self._refuse("a union at # is not supported in this model's calls")
            return []
        for keyword in _OF_WHOLE_OBJECT:
            if any(keyword in rule for rule in alternatives[0]):
                self._refuse(f"{keyword} at # is not supported in this model's calls")
                return []
        return alternatives[0]

    def _other_key(self, keys: list[str]) -> str:
        key = " & ~".join([r"/[^>\n]{1,200}/", *([f"({' | '.join(map(literal, keys))})"] if keys else [])])
        return self._add_terminal(f"{literal(self._layout.before_key)} ({key}) {literal(self._layout.after_key)}")

    def _value(self, schemas: list[Any], opening: str) -> str | None:
        """With its end. None if nothing fits."""
        schemas = [schema for schema in schemas if schema not in (True, {})]
        if not schemas:
            return self._text(bare_strings.ANY_TEXT)
        schema = schemas[0] if len(schemas) == 1 and schemas[0] else {"allOf": schemas}
        types = self._typing.of(Located(schema)).types
        others = sorted(types - {"string"})
        choices = []
        if "string" in types:
            strings = [bare_strings.strings_of(rules, others) for rules in self._alternatives(schema)]
            if any(strings):
                choices.append(self._text(" | ".join(f"({each})" for each in strings if each)))
            schema = {"allOf": [schema, {"type": others}]}
        if others:
            rule = self._add_json(schema | {"$defs": self._definitions_for(schema)}, opening)
            choices.append(f"{rule} {literal(self._layout.end)}")
        return f"({' | '.join(choices)})" if choices else None

    def _text(self, terminal: str) -> str:
        """One lexeme with its end, or the lexer could not tell where the string stops."""
        end = self._layout.end
        return self._add_terminal(f"(({terminal}) & {bare_strings.without(end.strip())}) {literal(end)}")

    def _alternatives(self, schema: Any, depth: int = 0) -> list[Alternative]:
        self._budget.check()
        if isinstance(schema, bool):
            return [[]] if schema else []
        if depth > _DEEPEST:
            raise SchemaError("a $ref or a union contains itself")
        members = list(schema.get("allOf", ()))
        if "$ref" in schema:
            members.append(self._definitions[schema["$ref"].removeprefix(DEFINITIONS)])
        factors = [self._alternatives(member, depth + 1) for member in members]
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                union = [each for member in schema[keyword] for each in self._alternatives(member, depth + 1)]
                if keyword == "oneOf" and _strings_may_overlap(union):
                    self._refuse("the strings of a oneOf may overlap, so use anyOf")
                factors.append(union)
        products = list(itertools.islice(itertools.product(*factors), _MOST_ALTERNATIVES + 1))
        if len(products) > _MOST_ALTERNATIVES:
            raise SchemaError(f"a parameter has more than {_MOST_ALTERNATIVES:,} alternatives")
        return [[schema, *itertools.chain(*product)] for product in products]

    def _definitions_for(self, schema: Schema) -> Schema:
        """Only those that it needs, since each parameter has its own copy."""
        needed: Schema = {}
        pending = _REFERENCE.findall(json.dumps(schema, default=dict))
        while pending:
            name = pending.pop()
            if name in self._definitions and name not in needed:
                needed[name] = self._definitions[name]
                text = json.dumps(needed[name], default=dict)
                self._budget.spend("characters", len(text))
                pending += _REFERENCE.findall(text)
        return needed

    def _refuse(self, reason: str) -> None:
        if self._strict:
            raise SchemaError(reason)


def _strings_may_overlap(union: list[Alternative]) -> bool:
    with_strings = [rules for rules in union if bare_strings.strings_of(rules, [])]
    return len(with_strings) > 1 and not all(map(bare_strings.is_listed, with_strings))
