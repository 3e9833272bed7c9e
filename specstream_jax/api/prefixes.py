"""Reading ahead: which tokens of a prompt or conversation every later question on it starts with."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core.request import Request
from specstream_jax.core.sampling_params import SamplingParams

_QUESTIONS = ("s", "\n\n?", " A")  # between them, they join up with the end of a word, of a line and of a space


class Prefilled(NamedTuple):
    tokens: int  # that were read or found
    cached_tokens: int  # those that were found, in memory or on disk
    seconds: float

    @classmethod
    def of(cls, request: Request) -> "Prefilled":
        result = request.result()
        return cls(result.prompt_tokens, result.cached_tokens, result.total_seconds)


def prompt_prefix(maker: RequestMaker, prompt: Any) -> list[int]:
    ids = maker.encode(prompt)
    if not isinstance(prompt, str) or not ids:
        return ids
    return _up_to_fork([ids, *(maker.encode(prompt + question) for question in _QUESTIONS)])


def conversation_prefix(
    maker: RequestMaker,
    messages: Any,
    tools: Sequence[Any] | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
) -> list[int]:
    """A question may go on in a user's last message, and is otherwise a message of its own."""
    match messages:
        case [*earlier, {"role": "user", "content": str(text)} as last]:
            asked = [[*earlier, {**last, "content": text + question}] for question in ("", *_QUESTIONS)]
        case [*earlier, {"role": "user", "content": list(parts)} as last]:
            asked = [messages, [*earlier, {**last, "content": [*parts, {"type": "text", "text": "?"}]}]]
        case [*_, {"role": role}] if role != "user":
            asked = [[*messages, {"role": "user", "content": question}] for question in _QUESTIONS]
        case _:
            asked = [messages]
    return _up_to_fork([maker.encode_chat(each, tools, template_kwargs) for each in asked])


def reading_request(maker: RequestMaker, prefix: Sequence[int], params: SamplingParams | None) -> Request:
    """Of the settings, only the salt decides what the cache holds."""
    if isinstance(params, SamplingParams | None):  # or `make` refuses it
        params = SamplingParams(max_tokens=1, temperature=0, cache_salt=params.cache_salt if params else None)
    return maker.make(prefix, params)


def _up_to_fork(prompts: list[list[int]]) -> list[int]:
    """With one token more, since a request's last token is never reused, and a hybrid's snapshot lies before it."""
    shared = itertools.takewhile(lambda tokens: len(set(tokens)) == 1, zip(*prompts, strict=False))
    return prompts[0][: len(list(shared)) + 1]
