"""/v1/completions."""

from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core import checks
from specstream_jax.protocols import fields
from specstream_jax.protocols.choices import COMMON_FIELDS, Choices, finite
from specstream_jax.protocols.generation import Step
from specstream_jax.protocols.json_text import Json
from specstream_jax.protocols.logprobs import Entry, bare_entries

_DEFAULT_MAX_TOKENS = 16  # OpenAI's and vLLM's; an explicit null lifts it


class Completion(Choices):
    ID_PREFIX = "cmpl"
    WHOLE = "text_completion"
    CHUNK = "text_completion"

    def __init__(self, body: Json, maker: RequestMaker, model: str) -> None:
        known = (*COMMON_FIELDS, "prompt", "add_special_tokens")
        if body.get("prompt", "") is None:
            body = body | {"prompt": ""}
        given = fields.read({"max_tokens": _DEFAULT_MAX_TOKENS} | body, known, needed=["prompt"])
        prompt = given["prompt"]
        self._prompts = (
            prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]
        )
        self._asks_for_nothing = checks.integer("max_tokens", given.get("max_tokens", 1), 0) == 0
        super().__init__(given, maker, model, len(self._prompts))

    def prepare(self) -> None:
        params = fields.sampling_params(self._given, **({"max_tokens": 1} if self._asks_for_nothing else {}))
        special = fields.flag(self._given, "add_special_tokens", True)
        for prompt in self._prompts:
            self.generation.add_text(self._encode(prompt, special), params)
        if self._asks_for_nothing:
            self.generation.drop_output()

    def _encode(self, prompt: object, add_special_tokens: bool) -> list[int]:
        if prompt == "":  # by OpenAI's spec, the start of a new document
            tokenizer = self._maker.need_tokenizer("An empty prompt")
            return [token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id) if token is not None][:1]
        if isinstance(prompt, str):
            return self._maker.encode_text(prompt, add_special_tokens)
        return self._maker.encode(prompt)

    def _choice(self, step: Step) -> Json:
        delta = step.delta
        if delta.logprobs is None:
            return {"text": delta.text, "logprobs": None, "finish_reason": delta.finish_reason}
        entries = self._entries(step)
        logprobs = {
            "tokens": [_name(entry.data) for entry in entries],
            "token_logprobs": [finite(entry.logprob) for entry in entries],
            "top_logprobs": list(map(self._top, entries)),
            "text_offset": list(map(_offset, entries)),
        }
        # Each event has just the text of its log-probabilities.
        text = "".join(entry.text for entry in entries)
        return {"text": text, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    def _entries(self, step: Step) -> list[Entry]:
        if step.entries is None:
            return [entry._replace(data=self._spelling(entry.token)) for entry in bare_entries(step.delta)]
        return step.entries

    def _top(self, entry: Entry) -> Json:
        """The sampled token is always among them."""
        others = [(self._spelling(token), logprob) for token, logprob in entry.top_logprobs if token != entry.token]
        ranked = sorted([*others, (entry.data, entry.logprob)], key=lambda pair: -pair[1])
        return {_name(data): finite(logprob) for data, logprob in ranked} | {_name(entry.data): finite(entry.logprob)}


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
