"""/v1/chat/completions."""

import uuid
from collections import Counter
from collections.abc import Sequence
from typing import Any

from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core import checks
from specstream_jax.core.sampling_params import MAX_LOGPROBS, SamplingParams
from specstream_jax.protocols import fields
from specstream_jax.protocols.choices import COMMON_FIELDS, Choices
from specstream_jax.protocols.conversation import Conversation
from specstream_jax.protocols.generation import Step
from specstream_jax.protocols.json_text import Json
from specstream_jax.protocols.logprobs import Entry, as_json
from specstream_jax.text.calls.interface import MoreArguments, ToolCall
from specstream_jax.text.effort import EFFORT, with_effort, with_verbosity
from specstream_jax.text.reply import Content, Part, Reasoning
from specstream_jax.text.tools import ToolRule, tool_rule

TEMPLATE_FIELDS = (
    *("messages", "tools", "chat_template_kwargs", EFFORT, "verbosity"),
    *("add_generation_prompt", "continue_final_message"),
)
_FIELDS = (
    *COMMON_FIELDS,
    *TEMPLATE_FIELDS,
    "max_completion_tokens",
    "top_logprobs",
    "tool_choice",
    "parallel_tool_calls",
)
_BESIDE_CHOICES = ("prompt_token_ids", "prompt_logprobs")  # where vLLM puts them, since a chat has one prompt


def conversation_of(given: Json, rule: ToolRule | None = None) -> Conversation:
    variables = with_effort(given.get("chat_template_kwargs"), given.get(EFFORT))
    return Conversation(
        given["messages"],
        given.get("tools"),
        rule,
        with_verbosity(variables, given.get("verbosity")),
        given.get("add_generation_prompt"),
        given.get("continue_final_message"),
    )


def without_special_tokens(body: Json) -> Json:
    """A chat may ask that none be added, which is so: the template writes them."""
    return body | {"add_special_tokens": None} if body.get("add_special_tokens") is False else body


class Chat(Choices):
    ID_PREFIX = "chatcmpl"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def __init__(self, body: Json, maker: RequestMaker, model: str) -> None:
        super().__init__(fields.read(without_special_tokens(body), _FIELDS, needed=["messages"]), maker, model)
        parallel = fields.flag(self._given, "parallel_tool_calls", True)
        self._tools = tool_rule(self._given.get("tools"), self._given.get("tool_choice"), parallel)
        self.constrained |= bool(self._tools and self._tools.constrains)
        self._calls: Counter[int] = Counter()  # those begun, by choice

    def prepare(self) -> None:
        self.generation.add_chat(conversation_of(self._given, self._tools), self._params())

    def _params(self) -> SamplingParams:
        given = self._given
        wanted = fields.flag(self._given, "logprobs")
        top = checks.integer("top_logprobs", given.get("top_logprobs", 0), 0, MAX_LOGPROBS)
        if top and not wanted:
            raise ValueError("top_logprobs needs logprobs to be true.")
        limit = "max_completion_tokens" if "max_completion_tokens" in given else "max_tokens"
        return fields.sampling_params(
            given,
            logprobs=top if wanted else None,
            max_tokens=fields.max_tokens(given, limit, least=1),
            prompt_logprobs=self._prompt_alternatives,
        )

    def _choice(self, step: Step) -> Json | None:
        entries = step.entries
        contents = [part for part in step.parts if isinstance(part, Content)]
        # Each event has just the text of its log-probabilities.
        content = "".join(each.text for each in (contents if entries is None else entries))
        message = ({"content": content} if content else {}) | self._beside_content(step.choice, step.parts)
        if not self.stream:
            message = {"role": "assistant", "content": None if message else "", "refusal": None} | message
        elif step.first:
            message = {"role": "assistant", "content": ""} | message
        elif not (message or step.finish_reason or entries or self._with_ids):
            return None
        key = "delta" if self.stream else "message"
        logprobs = None if entries is None else {"content": list(map(self._logprob, entries)), "refusal": None}
        return {key: message, "logprobs": logprobs, "finish_reason": step.finish_reason}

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
        return as_json(entry, self._spelling)

    def _envelope(self, kind: str, choices: list[Any], with_usage: bool) -> Json:
        beside = {name: choice.pop(name) for choice in choices for name in _BESIDE_CHOICES if name in choice}
        return super()._envelope(kind, choices, with_usage) | beside
