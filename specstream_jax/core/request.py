"""A request: its tokens so far, and the rules that end it."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from specstream_jax.core.logits_processors import LogitsProcessor
from specstream_jax.core.results import Delta, Result
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.text import TextStream


class SampledToken(NamedTuple):
    token: int
    logprob: float | None = None
    top_logprobs: list[tuple[int, float]] | None = None


class Request:
    def __init__(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        max_length: int,
        stop_tokens: frozenset[int] = frozenset(),
        text: TextStream | None = None,
        logits_processors: Sequence[LogitsProcessor] = (),
    ) -> None:
        """`params` has every field resolved, the seed included. `max_length` counts prompt and output."""
        self.tokens, self.prompt_length = list(prompt), len(prompt)
        self.params, self.max_length, self.logits_processors = params, max_length, logits_processors
        self.finish_reason: str | None = None
        self.error: Exception | None = None
        self.cached_tokens = self.rounds = 0
        self.stop_tokens, self._text = stop_tokens, text
        self._picks: list[SampledToken] = []
        self._pieces: list[str] = []  # the text that each token released
        self._delivered = 0
        self._arrival = self._first_token = self._last_token = time.perf_counter()

    @property
    def done(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    def extend(self, picks: Sequence[SampledToken]) -> int:
        """Takes tokens one at a time, as plain decoding would, until one ends the request. Returns how many."""
        start, self._last_token = len(self.tokens), time.perf_counter()
        if not self._picks:
            self._first_token = self._last_token
        for pick in picks:
            self._append(pick)
            if self.done:
                break
        return len(self.tokens) - start

    def take_delta(self) -> Delta | None:
        """What is new since the last call."""
        start, self._delivered = self._delivered, len(self._picks)
        if start == self._delivered:
            return None
        text, token_ids, logprobs, top_logprobs = self._output(start)
        return Delta(text, token_ids, self.finish_reason, logprobs, top_logprobs)

    def result(self) -> Result:
        assert self.finish_reason is not None and self.params.seed is not None
        text, token_ids, logprobs, top_logprobs = self._output(0)
        return Result(
            text=text,
            token_ids=token_ids,
            finish_reason=self.finish_reason,
            prompt_tokens=self.prompt_length,
            cached_tokens=self.cached_tokens,
            seed=self.params.seed,
            rounds=self.rounds,
            first_token_seconds=self._first_token - self._arrival,
            total_seconds=self._last_token - self._arrival,
            logprobs=logprobs,
            top_logprobs=top_logprobs,
        )

    def _append(self, pick: SampledToken) -> None:
        if pick.token < 0:
            self.error = ValueError(
                f"The logits for output token {self.output_length + 1} are not finite. If the model runs in float16, "
                "use dtype=bfloat16; otherwise its weights may be damaged."
                + (
                    " A response_format or tool_choice may also be too complex to go on."
                    if self.logits_processors
                    else ""
                )
            )
            return
        stopped = pick.token in self.stop_tokens
        piece = self._text.push(pick.token) if self._text and not stopped else ""
        full = len(self.tokens) + 1 >= self.max_length
        if self._text:
            piece += self._text.flush() if (stopped or full) and not self._text.stopped else ""
            stopped = stopped or self._text.stopped
        self.tokens.append(pick.token)
        self._picks.append(pick)
        self._pieces.append(piece)
        self.finish_reason = "stop" if stopped else "length" if full else None

    def _output(self, start: int) -> tuple[str, list[int], list | None, list | None]:
        picks, asked = self._picks[start:], self.params.logprobs is not None
        return (
            "".join(self._pieces[start:]),
            [pick.token for pick in picks],
            [pick.logprob for pick in picks] if asked else None,
            [pick.top_logprobs for pick in picks] if asked else None,
        )
