"""Constrained decoding: llguidance tells which tokens a grammar allows, at each node of a proposal."""

import json
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from specstream_jax.core.logits_processors import LogitsEdit
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.text import Tokenizer
from specstream_jax.text.reply import CALL, END_CALL, END_THINK, THINK, Thinking
from specstream_jax.text.tools import ToolRule

# With free white space, a model that would rather say something else writes blanks until max_tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def needs_grammar(params: SamplingParams, tools: ToolRule | None) -> bool:
    return bool(params.response_format or (tools and tools.required))


class Grammars:
    """Compiles grammars for one model's vocabulary. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stop_tokens: Collection[int]) -> None:
        import llguidance

        self.vocab_size = vocab_size
        self.stop_tokens = sorted(token for token in stop_tokens if token < vocab_size)
        if not self.stop_tokens:
            raise ValueError("Constrained output needs a stop token to end with. Set eos_token_id in config.json.")
        self.think, self.end_think = map(tokenizer.vocabulary().get, (THINK, END_THINK))
        self._vocabulary = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(_Vocabulary(tokenizer, vocab_size, self.stop_tokens))
        )

    def compile(
        self,
        response_format: Mapping[str, Any] | None,
        tools: ToolRule | None,
        thinking: Thinking,
        cancelled: threading.Event | None = None,
    ) -> "Grammar":
        import llguidance

        name = "tool_choice" if tools and tools.required else "response_format"
        try:
            grammar = _lark(response_format, tools, after_thought=thinking is not Thinking.OVER)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"{name} needs schemas that are JSON: {error}.") from None
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # some faults show only here
        if matcher.is_error():
            reason = " ".join(matcher.get_error().split())[:600]  # a regex's fault is named lines later
            raise ValueError(f"{name} cannot be enforced: {reason}. Correct or simplify the schema.")
        return Grammar(self, matcher, thinking)


class Grammar(NamedTuple):
    grammars: Grammars
    matcher: Any
    thinking: Thinking

    def constraint(self, prompt_length: int) -> "Constraint":
        return Constraint(self.grammars, self.matcher, prompt_length, self.thinking)


class Constraint:
    """A `LogitsProcessor` whose mask depends on a node's tokens alone, so that speculation changes nothing.

    A thought is free but for this: it cannot end the reply. The grammar starts after it.
    """

    def __init__(self, grammars: Grammars, matcher: Any, prompt_length: int, thinking: Thinking) -> None:
        self._grammars = grammars
        self._fresh = matcher
        self._matcher = matcher.deep_copy()
        self._seen = prompt_length
        self._thinking = thinking
        self._answer: list[int] = []  # the committed tokens that the matcher has consumed

    def edit(self, tokens: Sequence[int], path: Sequence[int]) -> LogitsEdit:
        self._thinking, new = self._past_thought(self._thinking, tokens[self._seen :])
        self._seen = len(tokens)
        self._answer += new
        self._matcher.consume_tokens(new)
        thinking, ahead = self._past_thought(self._thinking, path)
        if thinking is Thinking.OPEN:
            but_stops = np.ones(self._grammars.vocab_size, bool)
            but_stops[self._grammars.stop_tokens] = False
            return LogitsEdit(allowed=but_stops)
        allowed = self._allowed(ahead, self._grammars.vocab_size)
        if allowed is not None and thinking is Thinking.POSSIBLE:
            allowed[self._grammars.think] = True
        return LogitsEdit(allowed=allowed)

    def fault(self, tokens: Sequence[int]) -> str | None:
        allowed = self.edit(tokens, ()).allowed
        if allowed is None or allowed.any():
            return None
        return "The response_format or tool_choice is too complex to go on. Simplify the schema."

    def _past_thought(self, thinking: Thinking, tokens: Sequence[int]) -> tuple[Thinking, list[int]]:
        """Where the reply stands after the tokens, and those of them that belong to the answer."""
        if thinking is Thinking.POSSIBLE and tokens:
            thinking = Thinking.OPEN if tokens[0] == self._grammars.think else Thinking.OVER
        if thinking is not Thinking.OPEN:
            return thinking, list(tokens)
        if self._grammars.end_think not in tokens:
            return thinking, []
        return Thinking.OVER, list(tokens[tokens.index(self._grammars.end_think) + 1 :])

    def _allowed(self, ahead: list[int], vocab_size: int) -> np.ndarray | None:
        """None for a node that can never be accepted: one after a stop token, or after a forbidden one."""
        matcher = self._matcher
        stop_tokens = self._grammars.stop_tokens
        allowed = None
        if any(token in stop_tokens for token in ahead):
            return None
        taken = matcher.try_consume_tokens(ahead)
        if taken == len(ahead):
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
            allowed = np.unpackbits(bits, count=vocab_size, bitorder="little").view(bool)
            allowed[stop_tokens] = matcher.is_accepting()
        if matcher.is_error():
            # The parser met one of its limits, for good. That must fail the request only if this node is accepted.
            self._matcher = self._fresh.deep_copy()
            self._matcher.consume_tokens(self._answer)
            return np.zeros(vocab_size, bool)
        matcher.rollback(taken)
        return allowed


class _Vocabulary:
    """A tokenizer as llguidance reads one."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stop_tokens: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = stop_tokens[0]
        spellings = [tokenizer.token_bytes(token) for token in range(vocab_size)]
        hidden = tokenizer.special_ids.union(stop_tokens)
        self._ids = {text: token for token, text in enumerate(spellings) if text and token not in hidden}
        self.special_token_ids = [token for token, text in enumerate(spellings) if not text or token in hidden]
        self.tokens = [text or b"<[%d]>" % token for token, text in enumerate(spellings)]

    def __call__(self, data: bytes) -> list[int]:
        """The tokens of text that the grammar forces. They must spell exactly that."""
        ids = self._tokenizer.encode_plain(data.decode(errors="ignore"))
        if b"".join(map(self._tokenizer.token_bytes, ids)) == data:
            return ids
        ids = []  # the tokenizer added a space, or normalised the text
        while data:
            size = next((size for size in range(min(len(data), 32), 1, -1) if data[:size] in self._ids), 1)
            ids.append(self._ids.get(data[:size], self.eos_token_id))
            data = data[size:]
        return ids


def _lark(response_format: Mapping[str, Any] | None, tools: ToolRule | None, after_thought: bool) -> str:
    rules = []
    answers = []
    if response_format and not (tools and tools.required):
        schema = response_format["json_schema"]["schema"] if response_format["type"] == "json_schema" else None
        rules.append(f"value: {_json({'type': 'object'} if schema is None else schema)}")
        answers.append("value")
    if tools:
        calls = []
        for index, (name, schema) in enumerate(tools.functions.items()):
            opening = f'{CALL}\n{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
            calls.append(f"{json.dumps(opening, ensure_ascii=False)} arguments{index}")
            rules.append(f"arguments{index}: {_arguments(schema)}")
        rules.append(f'call: ({" | ".join(calls)}) "}}\\n{END_CALL}"')
        answers.append('call ("\\n" call)*' if tools.parallel else "call")
    gap = r"/\n\n?/? " if after_thought else ""
    return "\n".join([f"start: {gap}({' | '.join(answers)})", *rules])


def _arguments(schema: Mapping[str, Any]) -> str:
    """Frameworks write tools' schemas, with keywords that no grammar can hold. Those are passed over."""
    import llguidance

    schema = {**schema, "type": "object"}
    rule = _json(schema, lenient=True)
    # Leniency does not cover a regex with look-ahead, such as pydantic's for a Decimal.
    if '"pattern"' in rule and llguidance.LLMatcher.validate_grammar(f"start: {rule}"):
        return _json(_without_patterns(schema), lenient=True)
    return rule


def _without_patterns(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_without_patterns, value))
    if not isinstance(value, Mapping):
        return value
    return {
        key: item if key in ("const", "enum") else _without_patterns(item)
        for key, item in value.items()
        if not (key == "pattern" and isinstance(item, str))  # a property of that name has a schema instead
    }


def _json(schema: Mapping[str, Any], lenient: bool = False) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT | {"lenient": lenient}}, allow_nan=False)
