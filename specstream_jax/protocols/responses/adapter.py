"""/v1/responses."""

import itertools
import time
from collections.abc import Iterable, Iterator

from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core import checks
from specstream_jax.protocols import fields
from specstream_jax.protocols.adapter import Adapter
from specstream_jax.protocols.conversation import Conversation
from specstream_jax.protocols.errors import TOO_LONG, ApiError
from specstream_jax.protocols.generation import Generation, Step
from specstream_jax.protocols.json_text import Json
from specstream_jax.protocols.logprobs import Entry, as_json
from specstream_jax.protocols.responses import settings
from specstream_jax.protocols.responses.dialect import ResponsesDialect, cause
from specstream_jax.protocols.responses.history import History
from specstream_jax.protocols.responses.items import COMPLETED, IN_PROGRESS, INCOMPLETE, new_id
from specstream_jax.protocols.responses.output import Output
from specstream_jax.protocols.responses.tools import Toolbox
from specstream_jax.text.effort import LEVELS, with_effort, with_verbosity
from specstream_jax.text.tools import tool_rule


class Responses(Adapter):
    DIALECT = ResponsesDialect()

    def __init__(self, body: Json, maker: RequestMaker, model: str) -> None:
        given = settings.read(body)
        toolbox = Toolbox()
        offered = toolbox.add(given.get("tools", []), "tools")
        history = History(given.get("instructions"), given["input"], toolbox)
        tools = toolbox.for_chat()
        parallel = fields.flag(given, "parallel_tool_calls", True)
        rule = tool_rule(tools, toolbox.choice_for_chat(given.get("tool_choice")), parallel)
        effort = history.effort or fields.json_object(given, "reasoning").get("effort")
        if effort is not None:
            checks.choice("reasoning.effort", effort, LEVELS)
        variables = with_effort(given.get("chat_template_kwargs"), effort)
        variables = with_verbosity(variables, fields.json_object(given, "text").get("verbosity"))
        constrained = settings.has_grammar(given) or bool(rule and rule.constrains)
        super().__init__(Generation(maker), fields.flag(given, "stream"), constrained)
        self._given = given
        self._maker = maker
        self._conversation = Conversation(history.messages, tools, rule, variables)
        self._output = Output(toolbox, self._logprob)
        self._sequence = itertools.count()
        self._cut_short = False
        self._head: Json = {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "instructions": given.get("instructions"),
            "tools": offered,
            "tool_choice": given.get("tool_choice", "auto"),
            "parallel_tool_calls": parallel,
            "reasoning": {"effort": effort, "summary": None},
            "text": {"format": settings.text_format(given)},
            "metadata": body.get("metadata") or {},
            "previous_response_id": None,
            "store": False,
            "truncation": "disabled",
        }
        settings.check_echoed(self._head)

    def prepare(self) -> None:
        with settings.under_own_names():
            self.generation.add_chat(self._conversation, settings.sampling_params(self._given))
        params = self.generation.requests[0].params
        self._head |= {"temperature": params.temperature, "top_p": params.top_p, "max_output_tokens": params.max_tokens}

    def whole(self, steps: Iterator[Step]) -> Json:
        for step in steps:
            self._take(step)
        return self._final_response()

    def opening_events(self) -> Iterable[Json]:
        response = self._response(IN_PROGRESS)
        return self._numbered([{"type": f"response.{kind}", "response": response} for kind in ("created", IN_PROGRESS)])

    def events(self, step: Step) -> Iterable[Json]:
        return self._numbered(self._take(step))

    def closing_events(self) -> Iterable[Json]:
        response = self._final_response()
        return self._numbered([{"type": f"response.{response['status']}", "response": response}])

    def failure_events(self, error: ApiError) -> Iterable[Json]:
        """Codex acts only on `response.failed`."""
        failed = {"type": "response.failed", "response": self._response("failed") | {"error": cause(error)}}
        return self._numbered([self.DIALECT.error_event(error), failed])

    def keep_alive(self) -> bytes:
        """A comment would not do: only events reset Codex's idle timer. It leaves out whatever may be long."""
        brief = {name: self._head[name] for name in ("id", "object", "created_at", "model", "parallel_tool_calls")}
        response = brief | {"status": IN_PROGRESS, "output": [], "tools": [], "tool_choice": "auto"}
        (event,) = self._numbered([{"type": "response.in_progress", "response": response}])
        return self.DIALECT.frame(event)

    def refuses_in_stream(self, error: ApiError) -> bool:
        """Only there does Codex take it for a full context. To Codex, a 400 is just a bad request."""
        return error.code == TOO_LONG

    def _take(self, step: Step) -> list[Json]:
        self._cut_short = step.finish_reason == "length"
        return self._output.add(step)

    def _numbered(self, events: list[Json]) -> list[Json]:
        return [event | {"sequence_number": next(self._sequence)} for event in events]

    def _response(self, status: str) -> Json:
        output = [item.as_json() for item in self._output.items]
        unset = {"error": None, "incomplete_details": None, "usage": None}
        return self._head | unset | {"status": status, "output": output}

    def _final_response(self) -> Json:
        if self._cut_short:
            response = self._response(INCOMPLETE) | {"incomplete_details": {"reason": "max_output_tokens"}}
        else:
            response = self._response(COMPLETED) | {"completed_at": int(time.time())}
        return response | {"usage": self._usage()}

    def _usage(self) -> Json:
        usage = self.generation.usage
        return {
            "input_tokens": usage.prompt_tokens,
            # Writes are a class of OpenAI's prices, which has no counterpart here.
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
        }

    def _logprob(self, entry: Entry) -> Json:
        return as_json(entry, self._maker.need_tokenizer("top_logprobs").token_bytes)
