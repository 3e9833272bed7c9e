"""What OpenAI's chat and text completions share: several choices, usage, and the envelope of a reply."""

import abc
import time
import uuid
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core import checks
from specstream_jax.core.sampling_params import MAX_CHOICES, MAX_LOGPROBS
from specstream_jax.core.structured_outputs import GUIDED, with_guided
from specstream_jax.protocols import fields
from specstream_jax.protocols.adapter import Adapter
from specstream_jax.protocols.generation import Generation, Step
from specstream_jax.protocols.json_text import Encoded, Json, encode_in_pieces
from specstream_jax.protocols.logprobs import finite
from specstream_jax.protocols.timings import timings

COMMON_FIELDS = (
    *("model", "n", "stream", "stream_options", "return_token_ids", "prompt_logprobs"),
    *("cache_prompt", "timings_per_token"),  # llama.cpp's
    *fields.SAMPLING,
    *GUIDED,
)


class Choices(Adapter):
    ID_PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]  # the `object` of a reply
    CHUNK: ClassVar[str]  # and of a stream's event

    def __init__(self, given: Json, maker: RequestMaker, model: str, prompts: int = 1) -> None:
        given = with_guided(given)
        generation = Generation(maker, checks.integer("n", given.get("n", 1), 1, MAX_CHOICES), prompts)
        constrained = given.get("response_format") not in (None, {"type": "text"}) or "structured_outputs" in given
        super().__init__(generation, fields.flag(given, "stream"), constrained)
        self._given = given
        self._maker = maker
        self._head = {"id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._with_ids = fields.flag(given, "return_token_ids")
        options = fields.json_object(given, "stream_options")
        self._final_usage = fields.flag(options, "include_usage")
        self._running_usage = self._final_usage and fields.flag(options, "continuous_usage_stats")
        self._with_timings = fields.flag(given, "timings_per_token")
        self._prompt_alternatives: int | None = None
        if "prompt_logprobs" in given:
            self._prompt_alternatives = checks.integer("prompt_logprobs", given["prompt_logprobs"], 0, MAX_LOGPROBS)
            if self.stream:
                raise ValueError("prompt_logprobs has no place in a stream. Leave out one or the other.")

    @abc.abstractmethod
    def _choice(self, step: Step) -> Json | None:
        """None if a stream has nothing to show yet."""

    def whole(self, steps: Iterator[Step]) -> Json:
        """Each choice is encoded at once: as objects, its logprobs take many times as much."""
        choices = []
        for step in steps:
            envelope = self._envelope(self.WHOLE, [self._numbered(step)], with_usage=True)
            choices.append(b"".join(encode_in_pieces(envelope["choices"][0])))
        return envelope | {"choices": Encoded(choices)} | self._timings(step)

    def events(self, step: Step) -> Iterable[Json]:
        choice = self._numbered(step)
        return [self._chunk(choice, step)] if choice else []

    def closing_events(self) -> list[Json]:
        return [self._envelope(self.CHUNK, [], with_usage=True)] if self._final_usage else []

    def answer_size(self) -> int:
        size = super().answer_size()
        for request in self.generation.requests:
            scores = request.params.prompt_logprobs
            size += request.prompt_length * (8 if scores is None else 64 * (1 + scores))
        return size

    def _chunk(self, choice: Json, step: Step) -> Json:
        return self._envelope(self.CHUNK, [choice], self._running_usage) | self._timings(step)

    def _timings(self, step: Step) -> Json:
        return {"timings": timings(self.generation.requests[step.choice])} if self._with_timings else {}

    def _numbered(self, step: Step) -> Json | None:
        if (choice := self._choice(step)) is None:
            return None
        if self._with_ids:
            choice["token_ids"] = step.delta.token_ids
            if step.first:
                choice["prompt_token_ids"] = self._prompt_ids(step.choice)
        if step.finish_reason:
            choice["stop_reason"] = step.delta.stop_reason
        if self._prompt_alternatives is not None:
            choice["prompt_logprobs"] = self._prompt_logprobs(step)
        return {"index": step.choice, **choice}

    def _prompt_logprobs(self, step: Step) -> list[Json | None]:
        """In vLLM's shape. The prompt's own token comes first, and has a rank only if it is among the likeliest."""
        delta = step.delta
        assert delta.prompt_logprobs and delta.prompt_top_logprobs
        places: list[Json | None] = [None]
        scores = zip(self._prompt_ids(step.choice), delta.prompt_logprobs, delta.prompt_top_logprobs, strict=True)
        for token, logprob, top in scores:
            if logprob is not None and top is not None:
                ranked = enumerate(top[: self._prompt_alternatives], 1)
                likeliest = {str(other): self._score(other, value, rank) for rank, (other, value) in ranked}
                places.append({str(token): self._score(token, logprob, None)} | likeliest)
        return places

    def _score(self, token: int, logprob: float, rank: int | None) -> Json:
        return {
            "logprob": finite(logprob),
            "rank": rank,
            "decoded_token": self._spelling(token).decode(errors="replace"),
        }

    def _prompt_ids(self, choice: int) -> list[int]:
        request = self.generation.requests[choice]
        return request.tokens[: request.prompt_length]

    def _envelope(self, kind: str, choices: list[Any], with_usage: bool) -> Json:
        return {**self._head, "object": kind, "choices": choices, "usage": self._usage() if with_usage else None}

    def _usage(self) -> Json:
        usage = self.generation.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }

    def _spelling(self, token: int) -> bytes:
        return self._maker.tokenizer.token_bytes(token) if self._maker.tokenizer else b"token_id:%d" % token
