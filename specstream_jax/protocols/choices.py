"""What OpenAI's chat and text completions share: several choices, usage, and the envelope of a reply."""

import abc
import time
import uuid
from collections.abc import Iterator
from typing import Any, ClassVar

from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core import checks
from specstream_jax.protocols import fields
from specstream_jax.protocols.adapter import Adapter
from specstream_jax.protocols.generation import Generation, Step
from specstream_jax.protocols.json_text import Encoded, Json, encode_in_pieces

COMMON_FIELDS = ("model", "n", "stream", "stream_options", "return_token_ids", *fields.SAMPLING)


class Choices(Adapter):
    ID_PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]  # the `object` of a reply
    CHUNK: ClassVar[str]  # and of a stream's event

    def __init__(self, given: Json, maker: RequestMaker, model: str, prompts: int = 1) -> None:
        generation = Generation(maker, checks.integer("n", given.get("n", 1), 1, 128), prompts)
        constrained = given.get("response_format") not in (None, {"type": "text"})
        super().__init__(generation, fields.flag(given, "stream"), constrained)
        self._given = given
        self._maker = maker
        self._head = {"id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._with_ids = fields.flag(given, "return_token_ids")
        options = fields.json_object(given, "stream_options")
        self._final_usage = fields.flag(options, "include_usage")
        self._running_usage = self._final_usage and fields.flag(options, "continuous_usage_stats")

    @abc.abstractmethod
    def _choice(self, step: Step) -> Json | None:
        """None if a stream has nothing to show yet."""

    def whole(self, steps: Iterator[Step]) -> Json:
        """Each choice is encoded at once: as objects, its logprobs take many times as much."""
        choices = []
        for step in steps:
            envelope = self._envelope(self.WHOLE, [self._numbered(step)], with_usage=True)
            choices.append(b"".join(encode_in_pieces(envelope["choices"][0])))
        return envelope | {"choices": Encoded(choices)}

    def events(self, step: Step) -> list[Json]:
        choice = self._numbered(step)
        return [self._envelope(self.CHUNK, [choice], self._running_usage)] if choice else []

    def closing_events(self) -> list[Json]:
        return [self._envelope(self.CHUNK, [], with_usage=True)] if self._final_usage else []

    def answer_size(self) -> int:
        prompts = sum(request.prompt_length for request in self.generation.requests)
        return super().answer_size() + (8 * prompts if self._with_ids else 0)

    def _numbered(self, step: Step) -> Json | None:
        if (choice := self._choice(step)) is None:
            return None
        if self._with_ids:
            choice["token_ids"] = step.delta.token_ids
            if step.first:
                choice["prompt_token_ids"] = self._prompt_ids(step.choice)
        return {"index": step.choice, **choice}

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


def finite(logprob: float) -> float:
    """JSON has no infinity, and OpenAI writes this in its place."""
    return max(logprob, -9999.0)
