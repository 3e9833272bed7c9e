"""/v1/completions."""

from collections import Counter

from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core.results import Delta
from specstream_jax.serving import fields
from specstream_jax.serving.handler import COMMON_FIELDS, Handler, Json, finite

_DEFAULT_MAX_TOKENS = 16  # OpenAI's and vLLM's; an explicit null lifts it


class Completion(Handler):
    ID_PREFIX = "cmpl"
    WHOLE = "text_completion"
    CHUNK = "text_completion"

    def __init__(self, body: Json, maker: RequestMaker, model: str) -> None:
        known = (*COMMON_FIELDS, "prompt", "add_special_tokens")
        given = fields.read({"max_tokens": _DEFAULT_MAX_TOKENS} | body, known, needed=["prompt"])
        prompt = given["prompt"]
        self._prompts = (
            prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]
        )
        self._offsets: Counter[int] = Counter()
        super().__init__(given, maker, model, len(self._prompts))

    def prepare(self) -> None:
        params = fields.sampling_params(self._given)
        special = fields.flag(self._given, "add_special_tokens", True)
        for prompt in self._prompts:
            ids = self._maker.encode_text(prompt, special) if isinstance(prompt, str) else self._maker.encode(prompt)
            self._add_requests(ids, params)

    def _choice(self, index: int, delta: Delta) -> Json:
        return {"text": delta.text, "logprobs": self._logprobs(index, delta), "finish_reason": delta.finish_reason}

    def _logprobs(self, index: int, delta: Delta) -> Json | None:
        if delta.logprobs is None or delta.top_logprobs is None:
            return None
        tokens = list(map(self._text, delta.token_ids))
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token)
        return {
            "tokens": tokens,
            "token_logprobs": list(map(finite, delta.logprobs)),
            "top_logprobs": [  # the picked token is always among them
                {self._text(token): finite(logprob) for token, logprob in (*top, own)}
                for top, own in zip(delta.top_logprobs, zip(delta.token_ids, delta.logprobs, strict=True), strict=True)
            ],
            "text_offset": offsets,
        }

    def _text(self, token: int) -> str:
        """Part of a character is written as OpenAI does, which keeps such tokens apart as keys."""
        try:
            return self._spelling(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._spelling(token))
