"""Answers a file of requests."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator
from typing import Any

from specstream_jax.api.llm_engine import LLMEngine
from specstream_jax.core.options import Options
from specstream_jax.core.progress import report_progress
from specstream_jax.core.request import Request
from specstream_jax.core.results import Stats
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.engine.opening import model_checksum
from specstream_jax.files.arrivals import as_they_arrive
from specstream_jax.files.requests import RequestFile, RequestLine
from specstream_jax.files.results import Results

# The others are of speed and memory, and a run that ran out of either must be able to go on with new values.
_DECIDING = ("tokenizer", "chat_template", "dtype", "max_context", "rope_scaling")
_REPORTED = (
    "text",
    "token_ids",
    "finish_reason",
    "seed",
    "logprobs",
    "top_logprobs",
    "prompt_logprobs",
    "prompt_top_logprobs",
)

_log = logging.getLogger("specstream")


def answer_file(options: Options, requests: RequestFile, results: Results) -> tuple[Stats, float] | None:
    """Writes each result as it ends, and goes on past a bad line. Returns the stats and seconds, if work was left."""
    if results.total is not None:
        results.begin(_describe(options, requests))
    if results.written:
        _log.info("%s already has %d of the %d results.", results.path, results.written, results.total)
        if not any(results.missing()):
            return None
    lines: dict[Request, RequestLine] = {}

    def write(line: RequestLine, fields: dict[str, Any]) -> None:
        results.add(line, fields)
        report_progress("Answering", results.written, results.total or 0, "request")

    def valid(missing: Iterator[RequestLine | None]) -> Iterator[Request | None]:
        for line in missing:
            if line is None:
                yield None
                continue
            try:
                lines[request := line.request(llm_engine.requests)] = line
            except ValueError as error:
                write(line, {"error": str(error)})
            else:
                yield request

    missing: Iterator[RequestLine | None] = results.missing()
    if results.total is None:  # a pipe, whose writer may be slow, or be waiting for a result
        missing = as_they_arrive(missing, options.most_requests, busy=lambda: bool(lines))
    with (
        contextlib.closing(LLMEngine(options)) as llm_engine,
        contextlib.closing(llm_engine.run(valid(missing))) as ended,
    ):
        start = time.perf_counter()
        report_progress("Answering", results.written, results.total or 0, "request")
        for request in ended:
            if results.resumable and isinstance(request.error, MemoryError):
                raise request.error  # no fault of the line, which the next run should answer
            write(lines.pop(request), _fields(request))
        return llm_engine.engine.stats(), time.perf_counter() - start


def _describe(options: Options, requests: RequestFile) -> dict[str, Any]:
    """What is unset is left out, so that a later release with more settings can resume the run."""
    run = {"the model's checksum": model_checksum(options)}
    settings = {name: getattr(options, name) for name in _DECIDING} | dataclasses.asdict(requests.params)
    settings |= {"chat": requests.prompts_are_messages, "chat_template_kwargs": requests.template_kwargs}
    del settings["cache_salt"]  # a secret, and no result depends on it
    unset = dataclasses.asdict(SamplingParams()) | {"chat": False, "dtype": "auto"}
    return run | {name: value for name, value in settings.items() if value != unset.get(name)}


def _fields(request: Request) -> dict[str, Any]:
    if request.error:
        return {"error": str(request.error)}
    result = vars(request.result())
    return {name: result[name] for name in _REPORTED if result[name] is not None}
