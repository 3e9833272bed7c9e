"""A request: its tokens so far, and the rules that end it."""

import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from specstream_jax.core.logits_processors import ConstraintError, LogitsProcessor, why_no_token
from specstream_jax.core.prompt_scores import PromptScores, Scores
from specstream_jax.core.results import Delta, Result
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.core.trace import Recording


class SampledToken(NamedTuple):
    token: int
    logprob: float | None = None
    top_logprobs: list[tuple[int, float]] | None = None


class Detokenizer(Protocol):
    """Turns a request's output into text as it comes, and watches for stop strings."""

    stopped: bool
    stop_string: str | None  # the one that it stopped at

    @property
    def held_characters(self) -> int:
        """Spelt, and not released."""

    def push(self, token: int, /) -> str:
        """The text that this token releases."""

    def flush(self) -> str:
        """What was held back, at the end of the output."""


class Request:
    def __init__(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        max_length: int,
        stop_tokens: frozenset[int] = frozenset(),
        text: Detokenizer | None = None,
        logits_processors: Sequence[LogitsProcessor] = (),
        boundaries: Sequence[int] = (),
        index: int = 0,
    ) -> None:
        """`params` has every field resolved, the seed included. `max_length` counts prompt and output."""
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.boundaries = boundaries  # where each of the prompt's messages ends
        self.params = params
        self.max_length = max_length
        self.stop_tokens = stop_tokens
        self.logits_processors = logits_processors
        self.index = index  # among the choices of its prompt
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self.error: Exception | None = None
        self.cached_tokens = 0
        self.cached_known = False  # once a chunk of its prompt is computed, it has looked in every tier
        self.rounds = 0
        self.recording: Recording | None = None
        self._text = text
        self._scores = None if params.prompt_logprobs is None else PromptScores(len(prompt))
        self._sampled: list[SampledToken] = []
        self._pieces: list[str] = []  # the text that each token released
        self._delivered = 0
        self._end_delivered = False
        self.arrival = self._first_token = self._last_token = time.perf_counter()

    @property
    def done(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def first_token_seconds(self) -> float:
        """From its arrival, as is `total_seconds`."""
        return self._first_token - self.arrival

    @property
    def total_seconds(self) -> float:
        return self._last_token - self.arrival

    @property
    def unscored(self) -> range:
        """The positions of the prompt whose logits it still needs for `prompt_logprobs`."""
        return self._scores.missing if self._scores else range(0)

    @property
    def reusable_tokens(self) -> int:
        """The most whose KV may come from the prefix cache, which holds no logits."""
        return self.unscored.start if self.unscored else len(self.tokens) - 1

    def count_cached(self, tokens: int) -> None:
        """KV that it finds again after a preemption, once it has output, is its own work."""
        if not self.output_length:
            self.cached_tokens += tokens

    def lose_kv(self) -> None:
        """It is to read its tokens again. With no output yet, only what it finds then counts as cached."""
        if not self.output_length:
            self.cached_tokens = 0

    def record_rounds(self) -> None:
        """Before it runs. Its result will have a trace."""
        self.recording = Recording()

    def add_scores(self, positions: range, scores: Scores) -> None:
        assert self._scores
        if (position := self._scores.add(positions, scores)) is not None:
            self.error = _not_finite(f"prompt token {position + 1}")

    def extend(self, sampled: Sequence[SampledToken]) -> int:
        """Takes tokens one at a time, as plain decoding would, until one ends the request. Returns how many."""
        start = len(self.tokens)
        self._last_token = time.perf_counter()
        if not self._sampled:
            self._first_token = self._last_token
        for each in sampled:
            self._append(each)
            if self.done:
                break
        return len(self.tokens) - start

    def take_delta(self) -> Delta | None:
        """What is new since the last call."""
        start = self._delivered
        self._delivered = len(self._sampled)
        if self._end_delivered or (start == self._delivered and not self.finish_reason):
            return None
        self._end_delivered = self.finish_reason is not None
        text, token_ids, logprobs, top_logprobs = self._output(start)
        scores = (None, None) if start else self._prompt_scores()
        counts = (self.prompt_length, self.cached_tokens, self.output_length) if self.finish_reason else (None,) * 3
        return Delta(text, token_ids, self.finish_reason, logprobs, top_logprobs, *scores, self.stop_reason, *counts)

    def result(self) -> Result:
        assert self.finish_reason is not None and self.params.seed is not None
        text, token_ids, logprobs, top_logprobs = self._output(0)
        prompt_logprobs, prompt_top_logprobs = self._prompt_scores()
        return Result(
            text=text,
            token_ids=token_ids,
            finish_reason=self.finish_reason,
            prompt_tokens=self.prompt_length,
            cached_tokens=self.cached_tokens,
            seed=self.params.seed,
            rounds=self.rounds,
            first_token_seconds=self.first_token_seconds,
            total_seconds=self.total_seconds,
            logprobs=logprobs,
            top_logprobs=top_logprobs,
            prompt_logprobs=prompt_logprobs,
            prompt_top_logprobs=prompt_top_logprobs,
            stop_reason=self.stop_reason,
            index=self.index,
            trace=self.recording.trace(text, token_ids) if self.recording else None,
        )

    def _append(self, sampled: SampledToken) -> None:
        if self.params.max_tokens == 0:  # a prompt's last chunk always samples
            self.finish_reason = "length"
            return
        if sampled.token < 0:
            self.error = self._no_token()
            return
        stopped = sampled.token in self.stop_tokens
        full = len(self.tokens) + 1 >= self.max_length
        if stopped and sampled.token in self.params.stop_token_ids:
            self.stop_reason = sampled.token
        piece = ""
        if self._text:
            if not stopped or self.params.include_stop_str_in_output:
                piece = self._text.push(sampled.token)
            if (stopped or full) and not self._text.stopped:
                piece += self._text.flush()
            if self._text.stopped:
                stopped = True
                self.stop_reason = self._text.stop_string
        self.tokens.append(sampled.token)
        self._sampled.append(sampled)
        self._pieces.append(piece)
        if self.recording:
            self.recording.add_token(len(piece), self._text.held_characters if self._text else 0)
        if stopped:
            self.finish_reason = "stop"
        elif full:
            self.finish_reason = "length"

    def _no_token(self) -> ValueError:
        if fault := why_no_token(self.logits_processors, self.tokens):
            return ConstraintError(fault)
        return _not_finite(f"output token {self.output_length + 1}")

    def _prompt_scores(self) -> tuple[list | None, list | None]:
        return (self._scores.logprobs, self._scores.top_logprobs) if self._scores else (None, None)

    def _output(self, start: int) -> tuple[str, list[int], list | None, list | None]:
        sampled = self._sampled[start:]
        text = "".join(self._pieces[start:])
        token_ids = [each.token for each in sampled]
        if self.params.logprobs is None:
            return text, token_ids, None, None
        return text, token_ids, [each.logprob for each in sampled], [each.top_logprobs for each in sampled]


def _not_finite(token: str) -> ValueError:
    return ValueError(
        f"The logits for {token} are not finite. If the model runs in float16, use dtype=bfloat16; otherwise its "
        "weights may be damaged."
    )
