"""What chat and text completions share: several choices, usage, and the envelope of a response."""

import abc
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any, ClassVar

from specstream_jax.api.grammar import Grammar
from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core import checks
from specstream_jax.core.request import Request
from specstream_jax.core.results import Delta
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.serving import fields
from specstream_jax.serving.json_text import Encoded, encode_in_pieces
from specstream_jax.text.reply import Thinking
from specstream_jax.text.tools import ToolRule

Json = dict[str, Any]

COMMON_FIELDS = ("model", "n", "stream", "stream_options", "return_token_ids", *fields.SAMPLING)

MAX_PROMPT_TOKENS = 1 << 24  # of a call, in which each choice has its own copy: 128 of 131,072 tokens
MAX_LISTED_IDS = 1 << 20  # of logit_bias and stop_token_ids, for which each prompt has its own tables


class Handler(abc.ABC):
    """One call of the API. The constructor is quick; `prepare` tokenises, and belongs on a thread."""

    ID_PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]  # the `object` of a response
    CHUNK: ClassVar[str]  # and of a stream's event

    def __init__(self, given: Json, maker: RequestMaker, model: str, prompts: int = 1) -> None:
        self._given = given
        self._maker = maker
        self._head = {"id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._n = checks.integer("n", given.get("n", 1), 1, 128)
        self._with_ids = fields.flag(given, "return_token_ids")
        options = fields.json_object(given, "stream_options")
        self._final_usage = fields.flag(options, "include_usage")
        self._running_usage = self._final_usage and fields.flag(options, "continuous_usage_stats")
        self._output_tokens = 0
        self._started: set[int] = set()
        self._grammars: dict[Thinking, Grammar] = {}
        self.stream = fields.flag(given, "stream")
        self.choices = prompts * self._n
        self.requests: list[Request] = []
        self.cancelled = threading.Event()  # stops the work on a thread
        self.constrained = given.get("response_format") not in (None, {"type": "text"})  # it has a grammar to compile

    @abc.abstractmethod
    def prepare(self) -> None:
        """Fills `requests`, one for each choice."""

    @abc.abstractmethod
    def _choice(self, index: int, delta: Delta) -> Json | None:
        """None if a stream has nothing to show yet. Without a stream, the one delta is the whole output."""

    def whole(self, deltas: Mapping[int, Delta]) -> list[bytes]:
        """The response, in pieces. Each choice is encoded at once: as objects, its logprobs take many times as much."""
        choices = []
        for index in range(self.choices):
            self._check_wanted()
            envelope = self._envelope(self.WHOLE, [self._numbered(index, deltas[index])], with_usage=True)
            choices.append(b"".join(encode_in_pieces(envelope["choices"][0])))
        return list(encode_in_pieces(envelope | {"choices": Encoded(choices)}))

    def whole_size(self) -> int:
        """Roughly, in bytes."""
        size = 0
        for request in self.requests:
            logprobs = request.params.logprobs
            size += request.output_length * (8 if logprobs is None else 64 * (1 + logprobs))
            size += 8 * request.prompt_length if self._with_ids else 0
        return size

    def chunks(self, deltas: Sequence[tuple[int, Delta]]) -> Iterator[Json]:
        for index, delta in deltas:
            if choice := self._numbered(index, delta):
                yield self._envelope(self.CHUNK, [choice], self._running_usage)

    def closing_chunks(self) -> list[Json]:
        return [self._envelope(self.CHUNK, [], with_usage=True)] if self._final_usage else []

    def _add_requests(self, prompt: Sequence[int], params: SamplingParams, tools: ToolRule | None = None) -> None:
        self._check_wanted()
        self._check_size(prompt, params)
        self.requests += self._maker.make_choices(prompt, params, tools, self._n, self.cancelled, self._grammars)

    def _check_wanted(self) -> None:
        if self.cancelled.is_set():
            raise CancelledError

    def _check_size(self, prompt: Sequence[int], params: SamplingParams) -> None:
        if self.choices == 1:
            return
        tokens = self._n * len(prompt) + sum(request.prompt_length for request in self.requests)
        if tokens > MAX_PROMPT_TOKENS:
            raise ValueError(f"n times the prompts' tokens is more than {MAX_PROMPT_TOKENS:,}. Make several calls.")
        listed = len(params.logit_bias or ()) + len(params.stop_token_ids)
        if listed * (self.choices // self._n) > MAX_LISTED_IDS:
            raise ValueError(
                f"The prompts times the ids in logit_bias and stop_token_ids is more than {MAX_LISTED_IDS:,}. "
                "Make several calls."
            )

    def _numbered(self, index: int, delta: Delta) -> Json | None:
        self._output_tokens += len(delta.token_ids)
        if (choice := self._choice(index, delta)) is None:
            return None
        if self._with_ids:
            choice["token_ids"] = delta.token_ids
            if index not in self._started:
                choice["prompt_token_ids"] = self.requests[index].tokens[: self.requests[index].prompt_length]
        self._started.add(index)
        return {"index": index, **choice}

    def _envelope(self, kind: str, choices: list[Any], with_usage: bool) -> Json:
        return {**self._head, "object": kind, "choices": choices, "usage": self._usage() if with_usage else None}

    def _usage(self) -> Json:
        firsts = self.requests[:: self._n]  # a prompt counts once, however many choices it has
        prompt_tokens = sum(request.prompt_length for request in firsts)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._output_tokens,
            "total_tokens": prompt_tokens + self._output_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(request.cached_tokens for request in firsts)},
        }

    def _spelling(self, token: int) -> bytes:
        return self._maker.tokenizer.token_bytes(token) if self._maker.tokenizer else b"token_id:%d" % token


def finite(logprob: float) -> float:
    """JSON has no infinity, and OpenAI writes this in its place."""
    return max(logprob, -9999.0)
