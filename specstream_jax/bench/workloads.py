"""The requests of a benchmark: from JSON Lines, from ShareGPT, or seeded random tokens."""

import dataclasses
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

from specstream_jax.bench.settings import Settings
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.files.requests import RequestFile, RequestLine
from specstream_jax.text import Tokenizer

# Every vocabulary has these ids, so the prompts are the same for any model or server, with no tokenizer at hand.
RANDOM_IDS = range(32, 256)
# The customary cut of ShareGPT, in tokens.
SHORTEST_TURN, LONGEST_PROMPT, LONGEST_EXCHANGE = 4, 1024, 2048

_SAMPLING = {field.name for field in dataclasses.fields(SamplingParams)}


def load_workload(settings: Settings, tokenizer: Callable[[], Tokenizer]) -> list[RequestLine]:
    """Checked requests that each state their limit, temperature and seed. Only ShareGPT asks for the tokenizer."""
    found = _random(settings) if settings.input is None else _from_file(settings.input, settings.seed, tokenizer)
    lines = list(itertools.islice(found, settings.num_requests))
    if not lines:
        raise ValueError(f"{settings.input} holds no usable requests. Give JSON Lines, or ShareGPT's JSON array.")
    if len(lines) < (settings.num_requests or 0):
        raise ValueError(f"{settings.input} holds only {len(lines)} usable requests. Lower num_requests.")
    return [_complete(line, settings, index) for index, line in enumerate(lines)]


def _complete(line: RequestLine, settings: Settings, index: int) -> RequestLine:
    defaults = {"max_tokens": settings.max_tokens, "temperature": settings.temperature, "seed": settings.seed + index}
    try:
        fields: dict[str, Any] = defaults | ({"ignore_eos": True} if settings.ignore_eos else {}) | line.fields()
        params = SamplingParams(**{name: fields[name] for name in _SAMPLING & fields.keys()})
        if params.max_tokens == 0 or params.n > 1:
            raise ValueError("max_tokens must be at least 1, and n be 1: a benchmark times one output for each line.")
    except ValueError as error:
        raise ValueError(f"{line.file.path}, line {line.number}: {error}") from None
    if settings.acceptance_rate is not None:  # a scripted token that happens to be a stop means nothing
        fields |= {"ignore_eos": True, "stop": [], "stop_token_ids": []}
    return dataclasses.replace(line, record=fields)


def _random(settings: Settings) -> Iterator[RequestLine]:
    draw, file = random.Random(settings.seed), RequestFile("The random prompts")
    for index in range(settings.num_requests or max(settings.max_concurrency, default=1)):
        ids = draw.choices(RANDOM_IDS, k=settings.random_prompt_tokens or 0)
        yield RequestLine(file, index + 1, {"prompt_ids": ids, "ignore_eos": True})


def _from_file(path: str, seed: int, tokenizer: Callable[[], Tokenizer]) -> Iterator[RequestLine]:
    lines = list(RequestFile(path))
    if lines and isinstance(lines[0].record, dict) and "conversations" in lines[0].record:
        random.Random(seed).shuffle(lines)
        return _sharegpt(lines, tokenizer())
    return iter(lines)


def _sharegpt(lines: list[RequestLine], tokenizer: Tokenizer) -> Iterator[RequestLine]:
    """The first turn is the prompt, and the second gives the length of the output."""
    for line in lines:
        turns = _first_turns(line.record)
        if len(turns) < 2:
            continue
        try:
            prompt, reply = (len(tokenizer.encode_plain(turn)) for turn in turns)
        except ValueError:  # scraped text can hold half of a surrogate pair
            continue
        if min(prompt, reply) >= SHORTEST_TURN and prompt <= LONGEST_PROMPT and prompt + reply <= LONGEST_EXCHANGE:
            record = {"id": line.id, "prompt": turns[0], "max_tokens": reply, "ignore_eos": True}
            yield dataclasses.replace(line, record=record)


def _first_turns(record: Any) -> list[Any]:
    try:
        return [turn["value"] for turn in record["conversations"][:2]]
    except (KeyError, TypeError):
        return []
