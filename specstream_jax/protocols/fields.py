"""Reads the body of a request. Every field is used, known to be harmless, or refused by name."""

import contextlib
import dataclasses
import re
import secrets
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from specstream_jax.core import checks
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.protocols.errors import TOO_LONG, ApiError, unsupported

# Not every API has a place for the answers to the others.
SAMPLING = tuple(
    field.name for field in dataclasses.fields(SamplingParams) if field.name not in ("n", "prompt_logprobs")
)

# These label a request, or hint at how to run it, and change no answer.
_HARMLESS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "request_id", "session_id", "priority"),
    "guided_decoding_backend",
}
# What OpenAI or vLLM offers and a route here may not, each with the value that asks for nothing.
_NEUTRAL: dict[str, Any] = {
    "add_generation_prompt": True,
    "bad_words": [],
    "best_of": 1,
    "continue_final_message": False,
    "echo": False,
    "include_reasoning": True,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "min_tokens": 0,
    "modalities": ["text"],
    "return_tokens_as_token_ids": False,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "suffix": "",
    "use_beam_search": False,
    "verbosity": "medium",
}
_INSTEAD = {
    "functions": "tools",
    "function_call": "tool_choice",
}


def read(body: Mapping[str, Any], known: Collection[str], needed: Collection[str] = ()) -> dict[str, Any]:
    """The known fields that are set. Null counts as absent."""
    given = {name: value for name, value in body.items() if value is not None and name not in _HARMLESS}
    if given.get("best_of") == given.get("n"):  # all that are sampled come back
        given.pop("best_of", None)
    for name, value in given.items():
        if name not in known and value != _NEUTRAL.get(name):
            remedy = f"Use {_INSTEAD[name]}." if name in _INSTEAD else "Leave it out."
            raise unsupported(name, remedy)
    for name in needed:
        if name not in given:
            raise ApiError(400, f"{name} is missing.", name, "missing_required_parameter")
    return {name: value for name, value in given.items() if name in known}


def flag(fields: Mapping[str, Any], name: str, default: bool = False) -> bool:
    return default if fields.get(name) is None else checks.boolean(name, fields[name])


def json_object(fields: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Unlike a flag's value, it cannot be JSON text, which would be parsed outside the body's limits."""
    value = fields.get(name, {})
    if not isinstance(value, dict):
        raise checks.invalid(name, value, "a JSON object")
    return value


def max_tokens(fields: Mapping[str, Any], name: str, least: int) -> int | None:
    """None for no limit, which llama.cpp's clients write as -1."""
    value = fields.get(name)
    return None if value is None or value == -1 else checks.integer(name, value, least)


def sampling_params(fields: Mapping[str, Any], **overrides: Any) -> SamplingParams:
    given: dict[str, Any] = {name: fields.get(name) for name in SAMPLING} | overrides
    if given["stop"] == "":  # how some clients say none
        del given["stop"]
    if not flag(fields, "cache_prompt", True):
        given["cache_salt"] = secrets.token_hex()  # so it finds nothing cached
    return SamplingParams(**given)


@contextlib.contextmanager
def blaming_the_client(names: Collection[str]) -> Iterator[None]:
    """`names` are the body's fields."""
    try:
        yield
    except ValueError as error:
        raise refusal(error, names) from None


def refusal(error: ValueError, names: Collection[str]) -> ApiError:
    """The library's messages start with the name of the value at fault, where there is one."""
    message = str(error)
    first_word = re.split(r"[ \[.]", message, maxsplit=1)[0]
    param = first_word if first_word in names else None
    return ApiError(400, message, param, TOO_LONG if "maximum context length" in message else None)
