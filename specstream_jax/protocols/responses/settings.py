"""The fields of a request to /v1/responses, other than its items and tools."""

import contextlib
import re
from collections.abc import Iterator

from specstream_jax.core import checks
from specstream_jax.core.sampling_params import MAX_LOGPROBS, SamplingParams
from specstream_jax.protocols import fields
from specstream_jax.protocols.errors import unsupported
from specstream_jax.protocols.json_text import Json
from specstream_jax.protocols.responses.history import SEND_HISTORY
from specstream_jax.text.messages import MAX_VALUES, check_values

_OF_CHAT_ONLY = ("max_tokens", "logprobs", "response_format")
_FIELDS = (
    *("model", "input", "instructions", "stream", "include", "reasoning", "text", "chat_template_kwargs"),
    *("tools", "tool_choice", "parallel_tool_calls", "max_output_tokens", "top_logprobs"),
    *(name for name in fields.SAMPLING if name not in _OF_CHAT_ONLY),
)
# These change no answer here. `max_tool_calls` limits hosted tools, and an input that is too long is always refused.
_HARMLESS = ("client_metadata", "access_programs", "request_country", "stream_options", "max_tool_calls", "truncation")
_STATEFUL = {
    "previous_response_id": SEND_HISTORY,
    "conversation": SEND_HISTORY,
    "prompt": "This server stores no prompts, so send its text as instructions.",
    "background": "This server stores no responses, so wait for the answer, or stream it.",
}
_INSTEAD = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}
_LOGPROBS = "message.output_text.logprobs"
_CHAT_NAMES = re.compile(r"^response_format\b|(?<= a )response_format\b|(?<=lower )max_tokens\b")


def read(body: Json) -> Json:
    """The fields that are set, and that are used."""
    remedies = _STATEFUL | {name: f"Use {other}." for name, other in _INSTEAD.items()}
    for name, remedy in remedies.items():
        if body.get(name):
            raise unsupported(name, remedy)
    rest = {name: value for name, value in body.items() if name not in _HARMLESS and name not in _STATEFUL}
    return fields.read(rest, _FIELDS, needed=["input"])


def check_echoed(head: Json) -> None:
    """A stream repeats these fields, and writes them on the event loop."""
    for name in ("metadata", "tools", "tool_choice", "text"):
        try:
            check_values(head[name])
        except ValueError:
            raise ValueError(f"{name} holds more than {MAX_VALUES:,} JSON values. Shorten it.") from None
        checks.shallow(name, head[name])


def text_format(given: Json) -> Json:
    match checks.shallow("text", fields.json_object(given, "text")).get("format"):
        case None:
            return {"type": "text"}
        case {"type": "text" | "json_object"} | {"type": "json_schema", "schema": dict()} as chosen:
            return dict(chosen)
    wanted = '{"type": "text"}, {"type": "json_object"} or {"type": "json_schema", "name": ..., "schema": {...}}'
    raise checks.invalid("text.format", given["text"]["format"], wanted)


def has_grammar(given: Json) -> bool:
    return text_format(given)["type"] != "text" or "structured_outputs" in given


def sampling_params(given: Json) -> SamplingParams:
    chosen = text_format(given)
    return fields.sampling_params(
        given,
        max_tokens=fields.max_tokens(given, "max_output_tokens", least=1),
        logprobs=_logprobs(given),
        response_format={"type": chosen["type"], "json_schema": chosen},
    )


def _logprobs(given: Json) -> int | None:
    """All else that `include` may name belongs to hosted tools, or to thoughts that OpenAI hides."""
    include = given.get("include", [])
    if not isinstance(include, list):
        raise checks.invalid("include", include, "a list of names")
    top = checks.integer("top_logprobs", given.get("top_logprobs", 0), 0, MAX_LOGPROBS)
    return top if top or _LOGPROBS in include else None


@contextlib.contextmanager
def under_own_names() -> Iterator[None]:
    """The library's errors use the names of chat completions."""
    try:
        yield
    except ValueError as error:
        raise ValueError(_CHAT_NAMES.sub(lambda name: _INSTEAD[name[0]], str(error))) from None
