"""Which tokens may come next. That depends on a node's tokens alone, so that speculation changes nothing."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from specstream_jax.api.grammar.markup import Markup, Phase, Place
from specstream_jax.api.grammar.schemas import Schema
from specstream_jax.api.grammar.sets import Opening, Reader, forbid_repeats
from specstream_jax.api.grammar.vocabulary import Mask, Vocabulary
from specstream_jax.core.structured_outputs import FIELD
from specstream_jax.text.reply import Thinking


@dataclass
class Compiled:
    """What all requests with one grammar share."""

    vocabulary: Vocabulary
    markup: Markup
    matcher: Any  # never advanced; None if the grammar is empty
    with_sets: dict[Opening, Schema]
    owner: str  # the field to name in an error
    slow: bool = False  # whether its last mask was
    free_masks: dict[Place, Mask | None] = field(default_factory=dict)  # those before the grammar starts


class Masks:
    """For one reply. A thought is free, but cannot end a reply that owes an answer."""

    def __init__(self, compiled: Compiled, thinking: Thinking) -> None:
        self.compiled = compiled
        self.size = compiled.vocabulary.size
        self._vocabulary = compiled.vocabulary
        self._place = compiled.markup.start(thinking)
        self._answer: list[int] = []  # the committed tokens that belong to the grammar
        self._matcher: Any = None  # copied on first use, since many requests may be waiting
        self._reader = Reader(compiled.with_sets) if compiled.with_sets else None

    def commit(self, tokens: Sequence[int]) -> None:
        self._place, new = self._advance(tokens)
        self._answer += new
        if self._matcher and new:
            self._matcher.consume_tokens(new)
        if self._reader:
            self._reader.read(self._text(new))

    def at(self, path: Sequence[int]) -> Mask | str | None:
        """None for no constraint, or a node that is never accepted. If no token is allowed, why, with the remedy."""
        place, ahead = self._advance(path)
        if place.phase is Phase.ENDED or (place.phase is Phase.GRAMMAR and not self.compiled.matcher):
            return None
        if place.phase is not Phase.GRAMMAR:
            if place not in self.compiled.free_masks:
                self.compiled.free_masks[place] = self._before_grammar(place)
            return self.compiled.free_masks[place]
        was_used = self._matcher is not None
        allowed = self._in_grammar(ahead)
        if isinstance(allowed, str) and was_used and not self._matcher:
            allowed = self._in_grammar(ahead)  # other nodes' states may have filled the lexer
        return allowed

    def _advance(self, tokens: Sequence[int]) -> tuple[Place, list[int]]:
        """Where the reply stands after the tokens, and what the grammar must take of them."""
        place = self._place
        answer = []
        for token in tokens:
            if place.phase is Phase.ENDED or token in self._vocabulary.stop_tokens:
                if place.phase in (Phase.GRAMMAR, Phase.ENDED):
                    return Place(Phase.ENDED), []
            elif place.phase is Phase.GRAMMAR:
                answer.append(token)
            else:
                place = self.compiled.markup.advance(place, self._vocabulary.spellings[token])
                if place.phase is Phase.GRAMMAR:
                    answer += self._vocabulary.spell(place.held)
        return place, answer

    def _before_grammar(self, place: Place) -> Mask | None:
        """A token that ends a tag may go on into the answer, and must fit the grammar from there."""
        markup = self.compiled.markup
        matcher = self.compiled.matcher and self.compiled.matcher.deep_copy()
        allowed = np.ones(self.size, bool)
        answers_now = place.phase is Phase.OPENING and not markup.free_text
        if answers_now:
            started = matcher.consume_tokens(self._vocabulary.spell(place.held))
            allowed = self._bits(matcher) if started else ~allowed
            if self.compiled.owner == FIELD and not place.held:
                # The grammar allows line breaks for after a thought. Without one they would be part of the answer.
                allowed[self._vocabulary.line_breaks] = False
        for token in self._vocabulary.near_tags:
            after = markup.advance(place, self._vocabulary.spellings[token])
            if after.phase is not Phase.GRAMMAR:
                allowed[token] = True
            elif not answers_now:
                allowed[token] = matcher is not None and self._takes(matcher, after.held)
        allowed[self._vocabulary.stop_tokens] = markup.free_text
        return None if allowed.all() else allowed

    def _in_grammar(self, ahead: list[int]) -> Mask | str | None:
        if self._matcher is None:
            self._matcher = self.compiled.matcher.deep_copy()
            self._matcher.consume_tokens(self._answer)
        matcher = self._matcher
        taken = matcher.try_consume_tokens(ahead)
        allowed: Mask | str | None = None
        if taken == len(ahead):
            allowed = self._bits(matcher)
            allowed[self._vocabulary.stop_tokens] = matcher.is_accepting()
            if self._reader and not self._keep_sets(allowed, ahead):
                allowed = (
                    f"{self.compiled.owner} cannot be completed: an array with uniqueItems needs an item, "
                    "and every one left is a repeat. Lower its minItems, or allow more values."
                )
        if matcher.is_error():  # which is for good
            self._matcher = None
            return _dead_end(self.compiled.owner, matcher.get_error())
        matcher.rollback(taken)
        return allowed

    def _keep_sets(self, allowed: Mask, ahead: list[int]) -> bool:
        assert self._reader
        reader = self._reader.after(self._text(ahead))
        forbid_repeats(allowed, reader, self._vocabulary, self._next_bytes)
        return bool(allowed.any())

    def _next_bytes(self, data: bytes, candidates: Iterable[int]) -> Iterator[int]:
        tokens = self._vocabulary.spell(data)
        byte_tokens = self._vocabulary.byte_tokens
        for byte in candidates:
            if byte in byte_tokens and self._matcher.validate_tokens([*tokens, byte_tokens[byte]]) > len(tokens):
                yield byte

    def _takes(self, matcher: Any, data: bytes) -> bool:
        tokens = self._vocabulary.spell(data)
        return bool(matcher.validate_tokens(tokens) == len(tokens))

    def _bits(self, matcher: Any) -> Mask:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, count=self.size, bitorder="little").view(bool)

    def _text(self, tokens: Sequence[int]) -> bytes:
        return b"".join(self._vocabulary.spellings[token] for token in tokens)


def _dead_end(owner: str, error: str) -> str:
    reason = error.partition("\n")[0].partition(";")[0][:200]
    if reason.startswith("NoExtension"):
        return f"{owner} cannot be completed: no value fits its schema at this point of the reply. Correct the schema."
    return (
        f"{owner} is too complex at this point of the reply ({reason}). Simplify the schema: "
        "the usual causes are a pattern with nested repeats, a huge minItems, and a $ref that requires itself."
    )
