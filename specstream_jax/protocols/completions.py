"""/v1/completions."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core import checks
from specstream_jax.core.sampling_params import MAX_LOGPROBS, SamplingParams
from specstream_jax.protocols import fields
from specstream_jax.protocols.choices import COMMON_FIELDS, Choices
from specstream_jax.protocols.echo import prompt_entries
from specstream_jax.protocols.generation import Step
from specstream_jax.protocols.json_text import Json
from specstream_jax.protocols.logprobs import Entry, bare_entries, finite

MAX_ECHOED_CHARACTERS = 1 << 26  # of a call with several choices: a token may spell hundreds

_DEFAULT_MAX_TOKENS = 16  # OpenAI's and vLLM's; an explicit null lifts it
_ECHOED_AT_ONCE = 256  # scored tokens in an event, since a stream is written on the event loop


class Completion(Choices):
    ID_PREFIX = "cmpl"
    WHOLE = "text_completion"
    CHUNK = "text_completion"

    def __init__(self, body: Json, maker: RequestMaker, model: str) -> None:
        known = (*COMMON_FIELDS, "prompt", "add_special_tokens", "echo")
        if body.get("prompt", "") is None:
            body = body | {"prompt": ""}
        given = fields.read({"max_tokens": _DEFAULT_MAX_TOKENS} | body, known, needed=["prompt"])
        prompt = given["prompt"]
        self._prompts = (
            prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]
        )
        self._echo = fields.flag(given, "echo")
        self._echoes: list[str] = []  # for each choice, what comes before its output
        self._alternatives = (
            checks.integer("logprobs", given["logprobs"], 0, MAX_LOGPROBS) if "logprobs" in given else None
        )
        super().__init__(given, maker, model, len(self._prompts))

    def prepare(self) -> None:
        params = self._params()
        special = fields.flag(self._given, "add_special_tokens", True)
        truncated = params.truncate_prompt_tokens is not None
        for prompt in self._prompts:
            ids = self._encode(prompt, special, truncated)
            # Harnesses count the scores back from the end, so a stop token must have one too.
            self.generation.add_text(ids, params, every_token=self._echo)
            echo = self._echoed_text(prompt, ids) if self._echo else ""
            self._echoes += [echo] * (len(self.generation.requests) - len(self._echoes))
            if self.generation.choices > 1 and sum(map(len, self._echoes)) > MAX_ECHOED_CHARACTERS:
                raise ValueError(
                    f"echo of the prompts, for each of n, is more than {MAX_ECHOED_CHARACTERS:,} characters. "
                    "Make several calls."
                )

    def answer_size(self) -> int:
        return super().answer_size() + sum(map(len, self._echoes))

    def events(self, step: Step) -> Iterator[Json]:
        """The prompt's echo has events of its own."""
        if step.first and self._echo:
            for choice in self._echo_in_parts(step):
                yield self._chunk({"index": step.choice, **choice, "finish_reason": None}, step)
        yield from super().events(step)

    def _params(self) -> SamplingParams:
        wanted = (self._prompt_alternatives, self._alternatives if self._echo else None)
        return fields.sampling_params(
            self._given,
            max_tokens=fields.max_tokens(self._given, "max_tokens", least=0),
            prompt_logprobs=max((count for count in wanted if count is not None), default=None),
        )

    def _encode(self, prompt: object, add_special_tokens: bool, truncated: bool) -> list[int]:
        if prompt == "":  # by OpenAI's spec, the start of a new document
            tokenizer = self._maker.need_tokenizer("An empty prompt")
            return [token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id) if token is not None][:1]
        if isinstance(prompt, str):
            return self._maker.encode_text(prompt, add_special_tokens, truncated=truncated)
        return self._maker.encode(prompt)

    def _echoed_text(self, prompt: object, ids: list[int]) -> str:
        """Of the prompt that was added last. Text comes back as it was sent, unless it was truncated."""
        kept = self._prompt_ids(-1)
        if isinstance(prompt, str) and len(kept) == len(ids):
            return prompt
        return self._maker.tokenizer.decode(kept, skip_special=False) if self._maker.tokenizer else ""

    def _echo_in_parts(self, step: Step) -> Iterator[Json]:
        if self._alternatives is None:
            yield {"text": self._echoes[step.choice], "logprobs": None}
            return
        entries = self._echoed_entries(step)
        while part := list(itertools.islice(entries, _ECHOED_AT_ONCE)):
            yield self._scored(part)

    def _echoed_entries(self, step: Step) -> Iterator[Entry]:
        ids = self._prompt_ids(step.choice)
        return prompt_entries(self._maker.tokenizer, ids, self._echoes[step.choice], step.delta)

    def _choice(self, step: Step) -> Json:
        echo = self._echoes[step.choice]
        echoes_now = self._echo and not self.stream
        if self._alternatives is None:
            choice = {"text": (echo if echoes_now else "") + step.delta.text, "logprobs": None}
        else:
            output = bare_entries(step.delta) if step.entries is None else step.entries
            moved = [entry._replace(offset=len(echo) + entry.offset) for entry in output]
            choice = self._scored([*self._echoed_entries(step), *moved] if echoes_now else moved)
        return choice | {"finish_reason": step.finish_reason}

    def _scored(self, entries: list[Entry]) -> Json:
        """Each event has just the text of its log-probabilities."""
        named = entries
        if self._echo or not self._maker.tokenizer:  # there, tokens that are not shown have entries
            named = [entry._replace(data=entry.data or self._spelling(entry.token)) for entry in entries]
        logprobs = {
            "tokens": [_name(entry.data) for entry in named],
            "token_logprobs": _where_scored(named, lambda entry: finite(entry.logprob)),
            "top_logprobs": _where_scored(named, self._top),
            "text_offset": list(map(_offset, named)),
        }
        return {"text": "".join(entry.text for entry in named), "logprobs": logprobs}

    def _top(self, entry: Entry) -> Json:
        """The token itself is always among them."""
        likeliest = entry.top_logprobs[: self._alternatives]
        others = [(self._spelling(token), logprob) for token, logprob in likeliest if token != entry.token]
        ranked = sorted([*others, (entry.data, entry.logprob)], key=lambda pair: -pair[1])
        return {_name(data): finite(logprob) for data, logprob in ranked} | {_name(entry.data): finite(entry.logprob)}


def _where_scored(entries: Iterable[Entry], show: Callable[[Entry], object]) -> list[object]:
    return [None if math.isnan(entry.logprob) else show(entry) for entry in entries]


def _offset(entry: Entry) -> int:
    """A token's text starts with the U+FFFD of any unfinished character before it."""
    name = _name(entry.data)
    return entry.offset + (len(entry.text) - len(name) if name and entry.text.endswith(name) else 0)


def _name(data: bytes) -> str:
    """Part of a character is written as OpenAI does, which keeps such tokens apart as keys."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
