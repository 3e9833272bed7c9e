"""What a request may not say: its `bad_words`, an early stop, and what the model's generation_config.json rules out."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from checkpoints_convert import Checkpoint
from specstream_jax.core.bans import BadWords, Ban, EarlyStops, Endings
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.text import Tokenizer


class _Words(NamedTuple):
    texts: Sequence[str]
    single_tokens: frozenset[int]
    endings: Endings  # of the others


class Forbidden:
    """For one model. Threads may share it."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer | None, stop_tokens: Collection[int]) -> None:
        self._vocab_size = checkpoint.config.vocab_size
        self._suppressed = checkpoint.suppressed_token_ids
        self._own_endings = Endings.of(checkpoint.bad_words_ids)
        self._tokenizer = tokenizer
        self._stop_tokens = frozenset(stop_tokens)
        self._last = _Words((), frozenset(), Endings())  # the prompts of a call share their words

    def of(self, params: SamplingParams, prompt_length: int) -> tuple[frozenset[int], list[Ban]]:
        """The tokens that never come, and the processors for those that depend on what came before."""
        size = self._vocab_size
        suppressed = self._suppressed
        bans: list[Ban] = []
        if self._own_endings.earlier:
            bans.append(BadWords(size, self._own_endings, start=0))  # transformers counts the prompt, and vLLM not
        if params.bad_words:
            words = self._spelled(params.bad_words)
            suppressed |= words.single_tokens
            if words.endings.earlier:
                bans.append(BadWords(size, words.endings, start=prompt_length))
        if params.min_tokens:
            stop_tokens = self._stop_tokens.union(params.stop_token_ids)
            bans.append(EarlyStops(size, stop_tokens, prompt_length + params.min_tokens))
        return suppressed, bans

    def _spelled(self, texts: Sequence[str]) -> _Words:
        assert self._tokenizer
        words = self._last
        if words.texts is not texts:
            forms = {form for text in texts for form in _forms(text)}
            encoded = (self._tokenizer.encode(form, add_special_tokens=False) for form in forms)
            possible = [ids for ids in encoded if ids and max(ids) < self._vocab_size]
            single_tokens = frozenset(ids[0] for ids in possible if len(ids) == 1)
            self._last = words = _Words(texts, single_tokens, Endings.of(ids for ids in possible if len(ids) > 1))
        return words


def _forms(text: str) -> tuple[str, ...]:
    """A word has other tokens after a space than at the start of a line."""
    word = text.lstrip()
    return (word, f" {word}") if word else (text,)
