"""/v1/chat/completions."""

import uuid
from collections import Counter
from collections.abc import Sequence
from typing import Any

from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core import checks
from specstream_jax.core.results import Delta
from specstream_jax.core.sampling_params import MAX_LOGPROBS, SamplingParams
from specstream_jax.serving import fields
from specstream_jax.serving.handler import COMMON_FIELDS, Handler, Json, finite
from specstream_jax.serving.logprobs import Aligner, Entry
from specstream_jax.text import ChatPrompt
from specstream_jax.text.calls.interface import MoreArguments, ToolCall
from specstream_jax.text.effort import EFFORT, with_effort
from specstream_jax.text.reply import Content, Part, Reasoning, ReplyParser
from specstream_jax.text.tools import tool_rule

_FIELDS = (
    *COMMON_FIELDS,
    *("messages", "chat_template_kwargs", EFFORT, "max_completion_tokens", "top_logprobs"),
    *("tools", "tool_choice", "parallel_tool_calls"),
)


def without_special_tokens(body: Json) -> Json:
    """A chat may ask that none be added, which is so: the template writes them."""
    return body | {"add_special_tokens": None} if body.get("add_special_tokens") is False else body


class Chat(Handler):
    ID_PREFIX = "chatcmpl"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def __init__(self, body: Json, maker: RequestMaker, model: str) -> None:
        super().__init__(fields.read(without_special_tokens(body), _FIELDS, needed=["messages"]), maker, model)
        parallel = fields.flag(self._given, "parallel_tool_calls", True)
        self._tools = tool_rule(self._given.get("tools"), self._given.get("tool_choice"), parallel)
        self.constrained |= bool(self._tools and self._tools.constrains)
        self._parsers: list[ReplyParser] = []
        self._aligners: list[Aligner] = []
        self._calls: Counter[int] = Counter()  # those begun, by choice

    def prepare(self) -> None:
        params = self._params()
        prompt = self._prompt()
        tools = self._tools and self._tools.written_in(prompt.call_format)
        may_call = bool(tools and tools.functions)
        self._add_requests(prompt, params, tools)
        thinking = self._maker.thinking(prompt)
        self._parsers = [ReplyParser(thinking, may_call, tools) for _ in self.requests]
        if params.logprobs is not None:
            self._aligners = [Aligner(self._maker.speller(prompt), each.stop_tokens) for each in self.requests]

    def _prompt(self) -> ChatPrompt:
        given = self._given
        offered = given.get("tools")
        template = self._maker.template
        if self._tools and not self._tools.functions and template and template.has_foreign_calls:
            offered = None  # no grammar can bar a call whose format is unknown
        variables = with_effort(given.get("chat_template_kwargs"), given.get(EFFORT))
        return self._maker.encode_chat(given["messages"], offered, variables)

    def _params(self) -> SamplingParams:
        given = self._given
        wanted = fields.flag(self._given, "logprobs")
        top = checks.integer("top_logprobs", given.get("top_logprobs", 0), 0, MAX_LOGPROBS)
        if top and not wanted:
            raise ValueError("top_logprobs needs logprobs to be true.")
        limit = next((name for name in ("max_completion_tokens", "max_tokens") if name in given), None)
        max_tokens = checks.integer(limit, given[limit], 1) if limit else None
        return fields.sampling_params(given, logprobs=top if wanted else None, max_tokens=max_tokens)

    def _choice(self, index: int, delta: Delta) -> Json | None:
        parser = self._parsers[index]
        parts = parser.push(delta.text, last=delta.finish_reason is not None)
        contents = [part for part in parts if isinstance(part, Content)]
        entries = self._aligners[index].push(delta, contents, parser.settled) if self._aligners else None
        # Each event has just the text of its log-probabilities.
        content = "".join(each.text for each in (contents if entries is None else entries))
        message = ({"content": content} if content else {}) | self._beside_content(index, parts)
        reason = "tool_calls" if delta.finish_reason == "stop" and parser.whole_calls else delta.finish_reason
        if not self.stream:
            message = {"role": "assistant", "content": None if message else ""} | message
        elif index not in self._started:
            message = {"role": "assistant", "content": ""} | message
        elif not (message or reason or entries or self._with_ids):
            return None
        key = "delta" if self.stream else "message"
        logprobs = None if entries is None else {"content": list(map(self._logprob, entries))}
        return {key: message, "logprobs": logprobs, "finish_reason": reason}

    def _beside_content(self, index: int, parts: Sequence[Part]) -> Json:
        message: Json = {}
        if reasoning := "".join(part.text for part in parts if isinstance(part, Reasoning)):
            message["reasoning"] = message["reasoning_content"] = reasoning  # clients know it by either name
        for part in parts:
            if isinstance(part, ToolCall):
                call = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": part._asdict()}
                place = {"index": self._calls[index]} if self.stream else {}
                message.setdefault("tool_calls", []).append(place | call)
                self._calls[index] += 1
            elif isinstance(part, MoreArguments):  # only in a stream
                more = {"index": self._calls[index] - 1, "function": {"arguments": part.text}}
                message.setdefault("tool_calls", []).append(more)
        return message

    def _logprob(self, entry: Entry) -> Json:
        own = {"token": entry.text, "logprob": finite(entry.logprob), "bytes": list(entry.data)}
        top = [own if token == entry.token else self._alternative(token, value) for token, value in entry.top_logprobs]
        return own | {"top_logprobs": top}

    def _alternative(self, token: int, logprob: float) -> Json:
        data = self._spelling(token)
        return {"token": data.decode(errors="backslashreplace"), "logprob": finite(logprob), "bytes": list(data)}

    def _envelope(self, kind: str, choices: list[Any], with_usage: bool) -> Json:
        # vLLM puts a chat's one prompt beside the choices.
        prompts = [choice.pop("prompt_token_ids") for choice in choices if "prompt_token_ids" in choice]
        return super()._envelope(kind, choices, with_usage) | ({"prompt_token_ids": prompts[0]} if prompts else {})
