"""/v1/messages."""

import uuid
from collections.abc import Iterator
from typing import Any

from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core import checks
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.protocols import fields
from specstream_jax.protocols.adapter import Adapter
from specstream_jax.protocols.anthropic.blocks import BlockStream, whole_blocks
from specstream_jax.protocols.anthropic.dialect import AnthropicDialect
from specstream_jax.protocols.anthropic.prompt import read_conversation, read_fields
from specstream_jax.protocols.errors import TOO_LONG, ApiError
from specstream_jax.protocols.generation import Generation, Step
from specstream_jax.protocols.json_text import Json

# Anthropic has the first three. The others are this server's, as in a chat completion.
_SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p", "seed", "cache_salt", "ignore_eos"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_FIELDS = ("max_tokens", "stream", "stop_sequences", "output_format", *_SAMPLING)


class Messages(Adapter):
    DIALECT = AnthropicDialect()

    def __init__(self, body: Json, maker: RequestMaker, model: str) -> None:
        given = read_fields(body, _FIELDS, needed=["max_tokens"])
        self._given = given
        self._maker = maker
        self._model = model
        self._max_tokens = checks.integer("max_tokens", given["max_tokens"], 0)
        self._conversation = read_conversation(given)
        self._format = _response_format(given)
        self._omit_thinking = given.get("thinking", {}).get("display") == "omitted"
        self._blocks = BlockStream(self._omit_thinking)
        self._started = False
        rule = self._conversation.rule
        constrained = bool(self._format or (rule and rule.constrains))
        super().__init__(Generation(maker), fields.flag(given, "stream"), constrained)

    def prepare(self) -> None:
        prompt = self._conversation.encode(self._maker)
        longest = self._maker.max_model_len - 1
        if len(prompt) > longest:
            message = f"{len(prompt)} tokens > {longest} maximum. Leave out or summarise the oldest turns."
            raise ApiError(400, message, "messages", TOO_LONG)
        # Agents ask for tens of thousands of tokens in every turn, however little room is left.
        max_tokens = min(self._max_tokens, self._maker.max_model_len - len(prompt))
        self.generation.add_reply(prompt, self._params(max_tokens), self._conversation.rule)

    def whole(self, steps: Iterator[Step]) -> Json:
        (step,) = steps
        return self._message() | {"content": whole_blocks(step.parts, self._omit_thinking)} | self._stop(step)

    def events(self, step: Step) -> Iterator[Json]:
        if not self._started:
            yield self._start()
        for part in step.parts:
            yield from self._blocks.push(part)
        if step.finish_reason:
            yield from self._blocks.close()
            yield {"type": "message_delta", "delta": self._stop(step), "usage": self._usage()}
            yield {"type": "message_stop"}

    def keep_alive(self) -> bytes:
        """A long prefill need not hold back message_start, which waits only to know how much was cached."""
        if not self._started and self.generation.requests[0].cached_known:
            return self.DIALECT.frame(self._start())
        return super().keep_alive()

    def _params(self, max_tokens: int) -> SamplingParams:
        stops = self._given.get("stop_sequences", [])
        if not isinstance(stops, list) or not all(isinstance(stop, str) and stop for stop in stops):
            raise checks.invalid("stop_sequences", stops, "a list of strings that are not empty")
        return fields.sampling_params(self._given, max_tokens=max_tokens, stop=stops, response_format=self._format)

    def _start(self) -> Json:
        self._started = True
        return {"type": "message_start", "message": self._message()}

    def _message(self) -> Json:
        return {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop(self, step: Step) -> Json:
        matched = step.delta.stop_reason
        if step.finish_reason == "length":
            out_of_room = self.generation.usage.output_tokens < self._max_tokens
            reason = "model_context_window_exceeded" if out_of_room else "max_tokens"
        elif step.finish_reason == "tool_calls" and not self._blocks.has_broken_call:
            reason = "tool_use"  # on which a client runs every call, even one that it has only half of
        elif matched in self._given.get("stop_sequences", []):  # a checkpoint may have stop strings of its own
            reason = "stop_sequence"
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": matched if reason == "stop_sequence" else None}

    def _usage(self) -> Json:
        """The three counts of input add up to the prompt."""
        usage = self.generation.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _response_format(given: Json) -> Any:
    """`output_format` is the beta's name."""
    match wanted := fields.json_object(given, "output_config").get("format") or given.get("output_format"):
        case None:
            return None
        case {"type": "json_schema", "schema": dict(schema)}:
            return {"type": "json_schema", "json_schema": {"name": "output", "schema": schema}}
    raise checks.invalid("output_config.format", wanted, '{"type": "json_schema", "schema": {...}}')
