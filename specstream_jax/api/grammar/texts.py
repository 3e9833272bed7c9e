"""The Lark for answers that are no JSON: one of some choices, a regex's match, or a sentence of the user's grammar."""

import re
from collections.abc import Sequence

from specstream_jax.api.grammar import budget as limits
from specstream_jax.api.grammar.budget import Budget, LimitError, too_costly
from specstream_jax.api.grammar.trial import in_lark
from specstream_jax.text.calls.interface import literal

# llguidance cannot take a token back past these, which speculation needs, and a temperature is not a mask.
_UNSERVED_OPTION = re.compile(r"^[ \t]*+[\w-]++[ \t]*+\[[^\]\n]*?\b(stop|max_tokens|temperature)[ \t]*+=", re.MULTILINE)


def of_choices(choices: Sequence[str]) -> str:
    return " | ".join(map(literal, choices))


def of_regex(regex: str) -> str:
    import llguidance

    if len(regex) > limits.MAX_PATTERN_CHARACTERS:
        raise LimitError(f"has a regex of more than {limits.MAX_PATTERN_CHARACTERS:,} characters. Shorten it.")
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # which llguidance would drop
        raise LimitError("has a regex that ends in a lone backslash. Double it, or leave it out.")
    return f"/{llguidance.regex_to_lark(regex, 'dw')}/"  # \d and \w are ASCII, as in a schema's pattern


def of_grammar(grammar: str, budget: Budget) -> str:
    """From GBNF or Lark."""
    converted = in_lark(grammar, limits.MAX_SECONDS, limits.MAX_BYTES, budget.check)
    if converted is None:
        raise too_costly()
    lark, error = converted
    if error:
        raise LimitError(f"has a grammar that is neither GBNF, with a rule root, nor Lark, with a rule start: {error}")
    if option := _UNSERVED_OPTION.search(lark):
        raise LimitError(f"has a grammar with the rule option {option[1]}, which is not supported. Leave it out.")
    return lark
