"""Writes the grammar of an answer, in llguidance's Lark."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from specstream_jax.api.grammar import texts
from specstream_jax.api.grammar.budget import Budget
from specstream_jax.api.grammar.parameters import Layout, Parameters
from specstream_jax.api.grammar.schemas import DEFINITIONS, UNIQUE, Rewriter, Schema, SchemaError
from specstream_jax.api.grammar.sets import Opening
from specstream_jax.core.structured_outputs import FIELD, field_of
from specstream_jax.text.calls.interface import literal
from specstream_jax.text.tools import ToolRule

# With free white space, a model that would rather say something else writes blanks until max_tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_OBJECT = {"type": "object"}
_LATE_END_OF_THOUGHT = r"/\n{0,2}<\/think>\n{0,2}/"
_DEFINITION = re.compile(rf"\s*while processing \S*{re.escape(DEFINITIONS)}(\w+)")


def allows_text(response_format: Mapping[str, Any] | None, tools: ToolRule | None) -> bool:
    return not response_format and not (tools and tools.required)


class Source:
    def __init__(
        self,
        response_format: Mapping[str, Any] | None,
        tools: ToolRule | None,
        after_thought: bool,
        budget: Budget,
        loose_patterns: bool = True,
    ) -> None:
        """Without `loose_patterns`, those of tools that are not strict are passed over."""
        self.with_sets: dict[Opening, Schema] = {}  # schemas that have uniqueItems
        self.budget = budget
        self._loose_patterns = loose_patterns
        self._fallible: dict[str, tuple[str, str]] = {}  # by definition: whose it is, and its keyword and place
        self._rules: list[str] = []
        self._terminals: dict[str, str] = {}  # their names, by definition
        self._given: list[dict[str, str]] = []  # the user's own grammar, whose names must not meet these rules'
        free_text = allows_text(response_format, tools)
        answers = []
        if response_format and not (tools and tools.required):
            answers.append(self._answer(response_format))
        if tools and tools.functions:
            answers.append(self._calls(tools, free_text, after_thought))
        gap = r"/\n\n?/? " if after_thought and not free_text else ""
        lark = "\n".join([f"start: {gap}({' | '.join(answers)})", *self._rules])
        self.text = json.dumps({"grammars": [{"lark_grammar": lark}, *self._given]}) if self._given else lark

    def refusal(self, error: str, field: str) -> ValueError:
        """From llguidance's error, with the place if that shows it."""
        reason = " ".join(_DEFINITION.sub("", error).replace("<non-verbose/>", "").split())
        reason = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?| \d+ \| .*", "", reason)
        reason = reason if len(reason) <= 400 else f"{reason[:150]} ... {reason[-250:]}"
        if reason.startswith("oneOf constraints"):
            reason = "its members may overlap, so tell them apart by a property with a const, or use anyOf"
        if reason.startswith("NoExtension"):
            reason = "no value fits it"
        places = [self._fallible[name] for name in _DEFINITION.findall(error) if name in self._fallible]
        return _refusal(places[0][0], f"{places[0][1]}: {reason}") if places else _refusal(field, reason)

    def _answer(self, answer_format: Mapping[str, Any]) -> str:
        match answer_format:
            case {"type": "choice", "value": choices}:
                return self.add_terminal(texts.of_choices(choices))
            case {"type": "regex", "value": regex}:
                return self.add_terminal(texts.of_regex(regex))
            case {"type": "grammar", "value": grammar}:
                self._given = [{"name": "answer", "lark_grammar": texts.of_grammar(grammar, self.budget)}]
                return "@answer"
            case {"type": "json", "value": schema} | {"type": "json_schema", "json_schema": {"schema": schema}}:
                pass
            case _:
                schema = _ANY_OBJECT
        return _Rules(self, schema, field_of(answer_format), strict=True).as_json(after="")

    def _calls(self, tools: ToolRule, free_text: bool, after_thought: bool) -> str:
        call_format = tools.call_format
        bodies = []
        for name, schema in tools.functions.items():
            strict = name in tools.strict
            parameters = {**schema, **_ANY_OBJECT} if strict or not free_text else _ANY_OBJECT
            bodies.append(call_format.grammar(name, _Rules(self, parameters, f"tools[{name[:80]!r}]", strict)))
        self._rules.append(f"body: {' | '.join(bodies)}")
        opening = literal(call_format.opening)
        if tools.parallel and free_text and call_format.closing:
            self._rules += ["TEXT: /(?s:.*)/", f"up_to_call[lazy]: TEXT {opening}"]
            return f"{opening} body (up_to_call body)* TEXT"
        more = f" ({literal(call_format.separator + call_format.opening)} body)*" if tools.parallel else ""
        late_end = f" {_LATE_END_OF_THOUGHT}?" if after_thought and call_format.may_end_thought else ""
        return f"{opening} body{more}{late_end}"

    def rewritten(self, schema: Mapping[str, Any], owner: str, strict: bool) -> Schema:
        """Frameworks write tools' schemas, with keywords that no grammar can hold. Only `strict` refuses those."""
        rewriter = Rewriter(schema, self.budget, lenient=not strict, patterns=strict or self._loose_patterns)
        rewritten = rewriter.rewrite(prefix=f"json{len(self._rules)}_")
        self._fallible |= {name: (owner, place) for name, place in rewriter.fallible.items()}
        return rewritten

    def add_json(self, schema: Schema, opening: Opening, strict: bool) -> str:
        rule = f"json{len(self._rules)}"
        text = json.dumps(schema | {"x-guidance": _LAYOUT | {"lenient": not strict}}, default=dict)
        self._rules.append(f"{rule}: %json {text}")
        if f'"{UNIQUE}": true' in text:
            self.with_sets[opening] = schema
        return rule

    def add_terminal(self, definition: str) -> str:
        if definition not in self._terminals:
            self._terminals[definition] = f"TEXT{len(self._rules)}"
            self._rules.append(f"{self._terminals[definition]}: {definition}")
        return self._terminals[definition]


class _Rules(NamedTuple):
    """Adds the rules for one schema. A call format takes it as its `ArgumentRules`."""

    source: Source
    schema: Mapping[str, Any]
    owner: str
    strict: bool

    def as_json(self, after: str) -> str:
        with self._rewritten() as schema:
            return self.source.add_json(schema, Opening.of("", after), self.strict)

    def as_parameters(self, heading: str, before_key: str, after_key: str, end: str) -> str:
        def add_json(schema: Schema, after: str) -> str:
            return self.source.add_json(schema, Opening.of(heading, after), self.strict)

        layout = Layout(before_key, after_key, end)
        with self._rewritten() as schema:
            return Parameters(
                schema, layout, self.strict, self.source.budget, self.source.add_terminal, add_json
            ).lark()

    @contextlib.contextmanager
    def _rewritten(self) -> Iterator[Schema]:
        try:
            yield self.source.rewritten(self.schema, self.owner, self.strict)
        except (SchemaError, TypeError) as error:
            raise _refusal(self.owner, str(error)) from None


def _refusal(owner: str, reason: str) -> ValueError:
    what = "it" if owner == FIELD else "the schema"
    return ValueError(f"{owner} cannot be enforced: {reason.rstrip('.')}. Correct or simplify {what}.")
