"""Writes the grammar of an answer, in llguidance's Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from specstream_jax.api.grammar.budget import Budget
from specstream_jax.api.grammar.schemas import DEFINITIONS, Rewriter, Schema, SchemaError
from specstream_jax.text.reply import CALL, END_CALL
from specstream_jax.text.tools import ToolRule

# With free white space, a model that would rather say something else writes blanks until max_tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_OBJECT = {"type": "object"}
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
        self.with_sets: dict[bytes, Schema] = {}  # schemas that have uniqueItems, by the text that comes before
        self._budget = budget
        self._loose_patterns = loose_patterns
        self._fallible: dict[str, tuple[str, str]] = {}  # by definition: whose it is, and its keyword and place
        self._rules: list[str] = []
        free_text = allows_text(response_format, tools)
        answers = []
        if response_format and not (tools and tools.required):
            given = response_format["type"] == "json_schema"
            schema = response_format["json_schema"]["schema"] if given else _ANY_OBJECT
            answers.append(self._json(schema, "response_format", opening="", strict=True))
        if tools and tools.functions:
            answers.append(self._calls(tools, free_text))
        gap = r"/\n\n?/? " if after_thought and not free_text else ""
        self.text = "\n".join([f"start: {gap}({' | '.join(answers)})", *self._rules])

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

    def _calls(self, tools: ToolRule, free_text: bool) -> str:
        bodies = []
        for name, schema in tools.functions.items():
            strict = name in tools.strict
            start = f'\n{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
            parameters = {**schema, **_ANY_OBJECT} if strict or not free_text else _ANY_OBJECT
            rule = self._json(parameters, f"tools[{name[:80]!r}]", CALL + start, strict)
            bodies.append(f"{_literal(start)} {rule}")
        end = _literal("}\n" + END_CALL)
        self._rules.append(f"body: ({' | '.join(bodies)}) {end}")
        self._rules.append(f"call: {_literal(CALL)} body")
        if not tools.parallel:
            return "call"
        if not free_text:
            return 'call ("\\n" call)*'
        self._rules += ["TEXT: /(?s:.*)/", f"up_to_call[lazy]: TEXT {_literal(CALL)}"]
        return "call (up_to_call body)* TEXT"

    def _json(self, schema: Mapping[str, Any], owner: str, opening: str, strict: bool) -> str:
        """Frameworks write tools' schemas, with keywords that no grammar can hold. Only `strict` refuses those."""
        rule = f"json{len(self._rules)}"
        rewriter = Rewriter(schema, self._budget, lenient=not strict, patterns=strict or self._loose_patterns)
        try:
            rewritten = rewriter.rewrite(prefix=f"{rule}_")
            text = json.dumps(rewritten | {"x-guidance": _LAYOUT | {"lenient": not strict}}, default=dict)
        except (SchemaError, TypeError) as error:
            raise _refusal(owner, str(error)) from None
        self._rules.append(f"{rule}: %json {text}")
        self._fallible |= {name: (owner, place) for name, place in rewriter.fallible.items()}
        if rewriter.has_sets:
            self.with_sets[opening.encode(errors="replace")] = rewritten
        return rule


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _refusal(owner: str, reason: str) -> ValueError:
    return ValueError(f"{owner} cannot be enforced: {reason.rstrip('.')}. Correct or simplify the schema.")
