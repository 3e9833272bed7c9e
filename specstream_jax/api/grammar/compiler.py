"""From a request's `response_format` and tools to its grammar."""

import hashlib
import json
import threading
from collections.abc import Collection, Mapping
from concurrent import futures
from typing import Any, NamedTuple

from specstream_jax.api.grammar import budget as limits
from specstream_jax.api.grammar.budget import Budget, LimitError, too_costly
from specstream_jax.api.grammar.cache import Cache
from specstream_jax.api.grammar.constraint import Constraint, Workers
from specstream_jax.api.grammar.markup import Markup
from specstream_jax.api.grammar.masks import Compiled, Masks
from specstream_jax.api.grammar.source import Source, allows_text
from specstream_jax.api.grammar.trial import POLL_SECONDS, start_compiling, trial
from specstream_jax.api.grammar.vocabulary import Vocabulary
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.core.structured_outputs import field_of
from specstream_jax.text import Tokenizer
from specstream_jax.text.calls.hermes import HERMES
from specstream_jax.text.reply import Thinking
from specstream_jax.text.tools import ToolRule


def needs_grammar(params: SamplingParams, tools: ToolRule | None) -> bool:
    return bool(params.answer_format or (tools and tools.constrains))


class Grammar(NamedTuple):
    compiled: Compiled
    thinking: Thinking
    workers: Workers

    def constraint(self, prompt_length: int) -> Constraint:
        return Constraint(Masks(self.compiled, self.thinking), prompt_length, self.workers)


class Grammars:
    """Compiles grammars for one model's vocabulary. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stop_tokens: Collection[int]) -> None:
        self._vocabulary = Vocabulary(tokenizer, vocab_size, stop_tokens)
        self._cache: Cache[Compiled] = Cache()
        self._workers = Workers()

    def index_vocabulary(self) -> None:
        """Else the first grammar does. llguidance keeps the GIL for it, about a second for 150,000 tokens."""
        if self._vocabulary.stop_tokens:
            _ = self._vocabulary.native

    def compile(
        self,
        response_format: Mapping[str, Any] | None,
        tools: ToolRule | None,
        thinking: Thinking,
        cancelled: threading.Event | None = None,
        salt: str | None = None,
    ) -> Grammar:
        """Raises `CancelledError` once `cancelled` is set. Only requests with the same `salt` share a grammar."""
        field = field_of(response_format) if response_format and not (tools and tools.required) else "tools"
        after_thought = thinking is not Thinking.OVER
        budget = Budget(cancelled)

        def make() -> Compiled:
            return self._compile(response_format, tools, after_thought, budget, field)

        try:
            budget.measure([response_format, tools and tools.functions])
            content = json.dumps([response_format, tools, after_thought, salt], skipkeys=True, default=_plain)
            compiled = self._cache.get(hashlib.sha256(content.encode()).digest(), len(content), make, budget.check)
        except LimitError as error:
            raise ValueError(f"{field} {error}") from None
        return Grammar(compiled, thinking, self._workers)

    def _compile(
        self,
        response_format: Mapping[str, Any] | None,
        tools: ToolRule | None,
        after_thought: bool,
        budget: Budget,
        field: str,
    ) -> Compiled:
        markup = Markup(allows_text(response_format, tools), tools.call_format if tools else HERMES)
        if not response_format and not (tools and tools.functions):
            return Compiled(self._vocabulary, markup, None, {}, field)
        try:
            source = Source(response_format, tools, after_thought, budget)
            error = _try(source, budget)
            if error and tools and tools.functions.keys() - tools.strict:
                source = Source(response_format, tools, after_thought, budget.again(), loose_patterns=False)
                error = _try(source, budget)
        except LimitError as past_limit:
            raise ValueError(f"{field} {past_limit}") from None
        if error:
            raise source.refusal(error, field)
        compiling = start_compiling(self._vocabulary.native, source.text)
        while not futures.wait([compiling], POLL_SECONDS).done:
            budget.check()
        matcher = compiling.result()
        if matcher.is_error():
            raise source.refusal(matcher.get_error(), field)
        return Compiled(self._vocabulary, markup, matcher, source.with_sets, field)


def _try(source: Source, budget: Budget) -> str:
    error = trial(source.text, limits.MAX_SECONDS, limits.MAX_BYTES, budget.check)
    if error is None:
        raise too_costly()
    return error


def _plain(value: Any) -> Any:
    if isinstance(value, frozenset):
        return sorted(value, key=repr)
    return dict(value) if isinstance(value, Mapping) else repr(value)
