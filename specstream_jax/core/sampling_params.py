"""How one request is sampled, and when it ends."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from specstream_jax.core import checks
from specstream_jax.core import structured_outputs as structured

MAX_CHOICES = 128
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARACTERS = 32_768  # in all
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 256  # every token of output is searched for each of them
MAX_STOP_CHARACTERS = 4096
MAX_SALT_CHARACTERS = 4096
_MAX_ID = 2**31 - 1  # larger keys can be chosen to collide in a dict

# The fields for which a model's generation_config.json has defaults, with the values that change nothing.
NEUTRAL_SAMPLING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


def _field(description: str, check: Callable[[str, Any], Any], default: Any = None) -> Any:
    return checks.field(default, description, check)


def _list(name: str, value: Any, wanted: str) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple | set | frozenset | range):
        raise checks.invalid(name, value, wanted)
    return tuple(value)


def _stop_strings(name: str, value: Any) -> tuple[str, ...]:
    strings = (value,) if isinstance(value, str) else _list(name, value, "a string or a list of strings")
    if not all(isinstance(string, str) for string in strings):
        raise checks.invalid(name, value, "a string or a list of strings")
    if len(strings) > MAX_STOP_STRINGS or max(map(len, strings), default=0) > MAX_STOP_CHARACTERS:
        raise checks.invalid(
            name, value, f"at most {MAX_STOP_STRINGS} strings of up to {MAX_STOP_CHARACTERS} characters"
        )
    return tuple(filter(None, strings))  # "" is how some clients say none


def _bad_words(name: str, value: Any) -> tuple[str, ...]:
    words = (value,) if isinstance(value, str) else _list(name, value, "a list of strings")
    if not all(isinstance(word, str) and word for word in words):
        raise checks.invalid(name, value, "a list of strings, none of them empty")
    if len(words) > MAX_BAD_WORDS or sum(map(len, words)) > MAX_BAD_WORD_CHARACTERS:
        raise checks.invalid(
            name, value, f"at most {MAX_BAD_WORDS} words, of {MAX_BAD_WORD_CHARACTERS} characters in all"
        )
    return words


def _kept_tokens(name: str, value: Any) -> int:
    if not (count := checks.integer(name, value, -1)):
        raise checks.invalid(name, value, "1 or more, or -1 for as many as fit")
    return count


def _token_ids(name: str, value: Any) -> tuple[int, ...]:
    return tuple(checks.integer(f"Each of {name}", token, 0) for token in _list(name, value, "a list of token ids"))


def _bias(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise checks.invalid(name, value, "a mapping from token ids to numbers")
    # JSON can write a key only as a string.
    ids = (int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key for key in value)
    return {
        checks.integer(f"Each key of {name}", token, 0, _MAX_ID): checks.number(f"{name}[{token}]", bias, -100, 100)
        for token, bias in zip(ids, value.values(), strict=True)
    }


def _penalty(name: str, value: Any) -> float:
    return checks.number(name, value, -2, 2)


def _seed(name: str, value: Any) -> int:
    """Only the low 64 bits count. OpenAI's range starts just below what a signed 64-bit number holds."""
    seed = checks.integer(name, value, -(2**64), 2**64 - 1)
    return seed % 2**64 if seed < -(2**63) else seed


def _salt(name: str, value: Any) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= MAX_SALT_CHARACTERS:
        raise checks.invalid(name, value, f"text of 1 to {MAX_SALT_CHARACTERS} characters")
    return value


def _response_format(name: str, value: Any) -> dict[str, Any] | None:
    match value:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "json_object"}
        case {"type": "json_schema", "json_schema": Mapping() as named} if named.get("schema") is None:
            return {"type": "json_object"}
        case {"type": "json_schema", "json_schema": {"schema": Mapping()}}:
            return dict(checks.shallow(name, value))
    wanted = '{"type": "json_object"} or {"type": "json_schema", "json_schema": {"schema": {...}}}'
    raise checks.invalid(name, value, wanted)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The names are vLLM's. What is left unset comes from the model's generation_config.json."""

    max_tokens: int | None = _field(
        "Most tokens to generate; 0 only scores the prompt. By default, until a stop or max_context.",
        partial(checks.integer, low=0),
    )
    min_tokens: int = _field(
        "No stop token or stop string ends the output this early.", partial(checks.integer, low=0), 0
    )
    n: int = _field(
        "Outputs for each prompt, with consecutive seeds.", partial(checks.integer, low=1, high=MAX_CHOICES), 1
    )
    temperature: float | None = _field("0 always picks the likeliest token.", partial(checks.number, low=0))
    top_k: int | None = _field(
        "Sample from so many of the likeliest tokens; 0 or -1 for all.", partial(checks.integer, low=-1, high=2**31)
    )
    top_p: float | None = _field(
        "Sample from the likeliest tokens that hold this much probability.", partial(checks.number, low=0, high=1)
    )
    min_p: float | None = _field(
        "Drop tokens less likely than this share of the likeliest.", partial(checks.number, low=0, high=1)
    )
    seed: int | None = _field("The same seed gives the same tokens. By default each request gets a fresh one.", _seed)
    stop: str | Sequence[str] = _field("Text that ends the output, and is left out of it.", _stop_strings, ())
    stop_token_ids: Sequence[int] = _field("Tokens that end the output, besides the model's own.", _token_ids, ())
    ignore_eos: bool = _field("Go on past the model's own stop tokens.", checks.boolean, False)
    include_stop_str_in_output: bool = _field("Keep the stop string or stop token in the text.", checks.boolean, False)
    skip_special_tokens: bool = _field("Leave special tokens out of the text.", checks.boolean, True)
    truncate_prompt_tokens: int | None = _field(
        "Keep only so many tokens from the end of the prompt; -1 for as many as fit.", _kept_tokens
    )
    bad_words: Sequence[str] = _field("Words whose last token is never generated after their others.", _bad_words, ())
    presence_penalty: float = _field("Subtracted from the logit of a token that is in the output.", _penalty, 0.0)
    frequency_penalty: float = _field("Subtracted for each time that a token is in the output.", _penalty, 0.0)
    repetition_penalty: float | None = _field(
        "Above 1, discourages tokens that are in the prompt or the output.",
        partial(checks.number, low=1e-30, high=1e30),  # past these, a logit overflows float32
    )
    logit_bias: Mapping[int, float] | None = _field("Added to the logits of these token ids, -100 to 100.", _bias)
    logprobs: int | None = _field(
        "Report each token's log-probability, and so many of the likeliest tokens.",
        partial(checks.integer, low=0, high=MAX_LOGPROBS),
    )
    prompt_logprobs: int | None = _field(
        "Report the same for each token of the prompt, which is then computed even if it is cached.",
        partial(checks.integer, low=0, high=MAX_LOGPROBS),
    )
    response_format: Mapping[str, Any] | None = _field(
        'Constrain the answer to JSON, in OpenAI\'s shape: {"type": "json_object"}, or a json_schema.', _response_format
    )
    structured_outputs: Mapping[str, Any] | None = _field(
        'Constrain the answer by one of choice, regex, json and grammar: {"choice": ["yes", "no"]}.', structured.checked
    )
    cache_salt: str | None = _field("Only requests with the same salt find each other's prompts cached.", _salt)

    def __post_init__(self) -> None:
        checks.check_fields(self)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise checks.invalid("min_tokens", self.min_tokens, f"at most max_tokens, which is {self.max_tokens}")
        if self.structured_outputs and self.response_format:
            raise ValueError("structured_outputs cannot be used with a response_format. Give one of them.")

    @property
    def answer_format(self) -> Mapping[str, Any] | None:
        """What `response_format` or `structured_outputs` asks for."""
        return structured.as_format(self.structured_outputs) if self.structured_outputs else self.response_format

    def for_choice(self, index: int) -> "SamplingParams":
        """The same with the next seeds, and not checked again: a bias may name the whole vocabulary."""
        choice = copy.copy(self)
        if index and self.seed is not None:
            object.__setattr__(choice, "seed", (self.seed + index) % 2**64)
        return choice
