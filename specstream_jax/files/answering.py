"""Answers a file of requests."""

import contextlib
import dataclasses
import functools
import logging
import reprlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

from specstream_jax.api.llm_engine import LLMEngine
from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core.options import Options
from specstream_jax.core.progress import report_progress
from specstream_jax.core.request import Request
from specstream_jax.core.results import Stats
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.engine.opening import model_checksum
from specstream_jax.files.arrivals import as_they_arrive
from specstream_jax.files.calls import call_job
from specstream_jax.files.lines import Job, Line
from specstream_jax.files.openai_lines import OpenAILine
from specstream_jax.files.requests import RequestFile, RequestLine
from specstream_jax.files.results import Results

# The others are of speed and memory, and a run that ran out of either must be able to go on with new values.
_DECIDING = ("tokenizer", "chat_template", "dtype", "max_context", "rope_scaling")
_OF_A_CHOICE = ("text", "token_ids", "finish_reason", "stop_reason", "seed", "logprobs", "top_logprobs")
_OF_THE_PROMPT = ("prompt_logprobs", "prompt_top_logprobs", "prompt_tokens", "cached_tokens")

_log = logging.getLogger("specstream")


def answer_file(options: Options, requests: RequestFile, results: Results) -> tuple[Stats, float] | None:
    """Writes each result as it ends, and goes on past a bad line. Returns the stats and seconds, if work was left."""
    if results.total is not None:
        results.begin(_describe(options, requests))
    if results.written:
        _log.info("%s already has %d of the %d results.", results.path, results.written, results.total)
        if not any(results.missing()):
            return None
    jobs: dict[Request, tuple[Line, Job, set[Request]]] = {}  # with those of the job's requests that are open

    def write(line: Line, fields: dict[str, Any]) -> None:
        results.add(line, fields)
        report_progress("Answering", results.written, results.total or 0, "request")

    def valid(missing: Iterator[Line | None]) -> Iterator[Request | None]:
        for line in missing:
            if line is None:
                yield None
                continue
            job = _job(line, llm_engine.requests, options.model)
            if not job.requests:
                write(line, job.result())
            jobs.update(dict.fromkeys(job.requests, (line, job, set(job.requests))))
            yield from job.requests

    missing: Iterator[Line | None] = _noting_other_models(results.missing(), options.model)
    if results.total is None:  # a pipe, whose writer may be slow, or be waiting for a result
        missing = as_they_arrive(missing, options.most_requests, busy=lambda: bool(jobs))
    with (
        contextlib.closing(LLMEngine(options)) as llm_engine,
        contextlib.closing(llm_engine.run(valid(missing))) as ended,
    ):
        start = time.perf_counter()
        report_progress("Answering", results.written, results.total or 0, "request")
        for request in ended:
            if results.resumable and isinstance(request.error, MemoryError):
                raise request.error  # no fault of the line, which the next run should answer
            line, job, still_open = jobs.pop(request)
            still_open.remove(request)
            if not still_open:
                write(line, job.result())
        return llm_engine.engine.stats(), time.perf_counter() - start


def _describe(options: Options, requests: RequestFile) -> dict[str, Any]:
    """What is unset is left out, so that a later release with more settings can resume the run."""
    run = {"the model's checksum": model_checksum(options)}
    settings = {name: getattr(options, name) for name in _DECIDING} | dataclasses.asdict(requests.params)
    settings |= {"chat": requests.prompts_are_messages, "chat_template_kwargs": requests.template_kwargs}
    del settings["cache_salt"]  # a secret, and no result depends on it
    unset = dataclasses.asdict(SamplingParams()) | {"chat": False, "dtype": "auto"}
    return run | {name: value for name, value in settings.items() if value != unset.get(name)}


def _noting_other_models(lines: Iterator[Line], model: str) -> Iterator[Line]:
    """A file that was made for a hosted model names that one, and should run as it is."""
    for line in lines:
        if line.model and line.model != model:
            named = reprlib.repr(line.model)
            _log.warning("Line %d names the model %s. Every line is answered by %s.", line.number, named, model)
            yield line
            break
        yield line
    yield from lines


def _job(line: Line, maker: RequestMaker, model: str) -> Job:
    try:
        if isinstance(line, OpenAILine):
            return call_job(line, maker, model)
        choices = line.choices(maker)
        return Job(choices, functools.partial(_result, line, choices))
    except ValueError as error:
        return Job([], functools.partial(line.failure, str(error)))


def _result(line: RequestLine, choices: Sequence[Request]) -> dict[str, Any]:
    """One record for all the choices, so that a line is either answered or not."""
    for request in choices:
        if request.error:
            return line.failure(str(request.error))
    results = [vars(request.result()) for request in choices]
    outputs = [_that_are_set(result, _OF_A_CHOICE) for result in results]
    numbered = [{"index": index} | output for index, output in enumerate(outputs)]
    fields = outputs[0] if len(outputs) == 1 else {"choices": numbered}
    count = {"completion_tokens": sum(request.output_length for request in choices)}
    return line.answer(fields | _that_are_set(results[0], _OF_THE_PROMPT) | count)


def _that_are_set(result: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: result[name] for name in names if result[name] is not None}
