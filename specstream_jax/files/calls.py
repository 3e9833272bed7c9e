"""Answers a line of OpenAI's shape as the server would answer its body."""

import functools
import json
import reprlib

from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.files.lines import Job
from specstream_jax.files.openai_lines import OpenAILine
from specstream_jax.files.requests import RequestFile, naming_line
from specstream_jax.protocols.adapter import Adapter
from specstream_jax.protocols.errors import ApiError, request_failed
from specstream_jax.protocols.fields import blaming_the_client
from specstream_jax.protocols.json_text import Json
from specstream_jax.protocols.routes import ADAPTERS, dialect_at

_CHAT = "/v1/chat/completions"
_COMPLETIONS = "/v1/completions"
_RESPONSES = "/v1/responses"
_MESSAGES = "/v1/messages"
_UNSET = vars(SamplingParams())


def call_job(line: OpenAILine, maker: RequestMaker, model: str) -> Job:
    """Raises ValueError for a line that is no call at all."""
    with naming_line(line.file, line.number):
        url, body = line.call()
        route = _route(url, body)
        try:
            adapter = _prepared(route, _with_flags(line.file, route, body), maker, model)
        except ApiError as error:
            return Job([], functools.partial(_refusal, line, route, error))
        return Job(adapter.generation.requests, functools.partial(_result, line, route, adapter))


def _route(url: str | None, body: Json) -> str:
    if url is None:
        return _RESPONSES if "input" in body else _COMPLETIONS if "prompt" in body else _CHAT
    path = url.strip().strip("/").removeprefix("v1/")  # Azure's files have no version
    return f"/v1/{path}"


def _with_flags(file: RequestFile, route: str, body: Json) -> Json:
    """The command's flags fill in what the body leaves out, under the names that its API has for them."""
    flags = {name: value for name, value in vars(file.params).items() if value != _UNSET[name]}
    if file.template_kwargs and route != _COMPLETIONS:
        flags["chat_template_kwargs"] = dict(file.template_kwargs)
    if route == _RESPONSES and "max_tokens" in flags:
        flags["max_output_tokens"] = flags.pop("max_tokens")
    if route == _MESSAGES and "stop" in flags:
        flags["stop_sequences"] = list(flags.pop("stop"))
    if route == _CHAT and (top := flags.pop("logprobs", None)) is not None and body.get("logprobs") is None:
        flags |= {"logprobs": True, "top_logprobs": top}
    given = {name: value for name, value in body.items() if value is not None or name not in flags}
    return flags | given | {"stream": None, "stream_options": None}  # a file holds only whole replies


def _prepared(route: str, body: Json, maker: RequestMaker, model: str) -> Adapter:
    if route not in ADAPTERS:
        raise ApiError(404, f"There is no url {reprlib.repr(route)}. Use one of {', '.join(ADAPTERS)}.", "url")
    with blaming_the_client(body):
        adapter = ADAPTERS[route](body, maker, model)
        adapter.prepare()
    return adapter


def _result(line: OpenAILine, route: str, adapter: Adapter) -> Json:
    requests = adapter.generation.requests
    for request in requests:
        if request.error:
            return _refusal(line, route, request_failed(request.error))
    deltas = {index: delta for index, request in enumerate(requests) if (delta := request.take_delta())}
    return line.answer(json.loads(b"".join(adapter.answer(deltas))))


def _refusal(line: OpenAILine, route: str, error: ApiError) -> Json:
    return line.refusal(error.status, dialect_at(route).error(error))
