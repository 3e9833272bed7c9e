"""One call's requests and their output, in no API's shape."""

import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import NamedTuple

from specstream_jax.api.grammar import Grammar
from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core.request import Request
from specstream_jax.core.results import Delta
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.protocols.conversation import Conversation
from specstream_jax.protocols.logprobs import Aligner, Entry
from specstream_jax.protocols.thoughts import ThoughtCounter
from specstream_jax.text import ChatPrompt
from specstream_jax.text.reply import Content, Part, ReplyParser, Thinking
from specstream_jax.text.tools import ToolRule

MAX_PROMPT_TOKENS = 1 << 24  # of a call, in which each choice has its own copy: 128 of 131,072 tokens
MAX_LISTED_IDS = 1 << 20  # of logit_bias and stop_token_ids, for which each prompt has its own tables
MAX_PROMPT_SCORES = 1 << 22  # of a call, with their alternatives: about 100 bytes each


class Usage(NamedTuple):
    prompt_tokens: int  # a prompt counts once, however many choices it has
    cached_tokens: int  # of prompt_tokens
    output_tokens: int
    reasoning_tokens: int  # of output_tokens


class Step(NamedTuple):
    """What one delta adds to one choice. Without a stream, that is the whole output."""

    choice: int
    delta: Delta
    parts: list[Part]
    entries: list[Entry] | None  # the content's tokens, if log-probabilities are wanted and there is a tokenizer
    first: bool
    finish_reason: str | None  # "stop", "length" or "tool_calls"


class _PlainText:
    """Stands in for a ReplyParser where an output has no markup."""

    whole_calls = 0

    def __init__(self) -> None:
        self.settled = 0

    def push(self, text: str, last: bool) -> list[Part]:
        start = self.settled
        self.settled += len(text)
        return [Content(text, start)] if text else []


@dataclass
class _Reader:
    parser: ReplyParser | _PlainText
    aligner: Aligner | None
    thought: ThoughtCounter | None = None
    started: bool = False


class Generation:
    """`n` choices for each of its prompts. Adding a prompt may take long, and belongs on a thread."""

    def __init__(self, maker: RequestMaker, n: int = 1, prompts: int = 1) -> None:
        self.choices = prompts * n
        self.requests: list[Request] = []  # one for each choice
        self.cancelled = threading.Event()  # stops the work on a thread
        self._maker = maker
        self._n = n
        self._readers: list[_Reader] = []
        self._grammars: dict[Thinking, Grammar] = {}
        self._output_tokens = 0

    @property
    def usage(self) -> Usage:
        """Of the steps so far. How much was cached is known from a prompt's first step on."""
        firsts = self.requests[:: self._n]
        return Usage(
            prompt_tokens=sum(request.prompt_length for request in firsts),
            cached_tokens=sum(request.cached_tokens for request in firsts),
            output_tokens=self._output_tokens,
            reasoning_tokens=sum(reader.thought.tokens for reader in self._readers if reader.thought),
        )

    def add_chat(self, conversation: Conversation, params: SamplingParams) -> None:
        self.add_reply(
            conversation.encode(self._maker, params.truncate_prompt_tokens is not None), params, conversation.rule
        )

    def add_reply(self, prompt: ChatPrompt, params: SamplingParams, rule: ToolRule | None) -> None:
        """To a conversation that has been encoded."""
        rule = rule and rule.written_in(prompt.call_format)
        may_call = bool(rule and rule.functions)
        thinking = self._maker.thinking(prompt)
        for request in self._add_requests(prompt, params, rule):
            thought = ThoughtCounter(self._maker.speller(prompt), thinking)
            self._readers.append(
                _Reader(ReplyParser(thinking, may_call, rule), self._aligner(prompt, request), thought)
            )

    def add_text(self, prompt: Sequence[int], params: SamplingParams, every_token: bool = False) -> None:
        """With `every_token`, a step has an entry even for a token that is not shown."""
        for request in self._add_requests(prompt, params, None):
            self._readers.append(_Reader(_PlainText(), self._aligner(prompt, request, every_token)))

    def read(self, choice: int, delta: Delta) -> Step:
        reader = self._readers[choice]
        self._output_tokens += len(delta.token_ids)
        if reader.thought:
            reader.thought.push(delta.token_ids)
        parts = reader.parser.push(delta.text, last=delta.finish_reason is not None)
        contents = [part for part in parts if isinstance(part, Content)]
        entries = reader.aligner.push(delta, contents, reader.parser.settled) if reader.aligner else None
        called = delta.finish_reason == "stop" and reader.parser.whole_calls
        step = Step(choice, delta, parts, entries, not reader.started, "tool_calls" if called else delta.finish_reason)
        reader.started = True
        return step

    def check_wanted(self) -> None:
        if self.cancelled.is_set():
            raise CancelledError

    def _add_requests(self, prompt: Sequence[int], params: SamplingParams, rule: ToolRule | None) -> list[Request]:
        self.check_wanted()
        self._check_size(prompt, params)
        requests = self._maker.make_choices(prompt, params, rule, self._n, self.cancelled, self._grammars)
        self.requests += requests
        return requests

    def _aligner(self, prompt: Sequence[int], request: Request, every_token: bool = False) -> Aligner | None:
        if request.params.logprobs is None or not self._maker.tokenizer:
            return None
        hidden = () if request.params.include_stop_str_in_output else request.stop_tokens
        return Aligner(self._maker.speller(prompt, request.params), hidden, every_token)

    def _kept(self, prompt: Sequence[int], params: SamplingParams) -> int:
        """At most so many of its tokens."""
        limit = params.truncate_prompt_tokens
        return len(prompt) if limit is None else min(len(prompt), limit if limit > 0 else self._maker.max_model_len)

    def _check_size(self, prompt: Sequence[int], params: SamplingParams) -> None:
        if self.choices == 1:
            return
        tokens = self._n * self._kept(prompt, params) + sum(request.prompt_length for request in self.requests)
        if tokens > MAX_PROMPT_TOKENS:
            raise ValueError(f"n times the prompts' tokens is more than {MAX_PROMPT_TOKENS:,}. Make several calls.")
        if params.prompt_logprobs is not None and tokens * (1 + params.prompt_logprobs) > MAX_PROMPT_SCORES:
            raise ValueError(
                f"The prompts' log-probabilities, with their alternatives and for each of n, are more than "
                f"{MAX_PROMPT_SCORES:,}. Make several calls."
            )
        listed = len(params.logit_bias or ()) + len(params.stop_token_ids)
        if listed * (self.choices // self._n) > MAX_LISTED_IDS:
            raise ValueError(
                f"The prompts times the ids in logit_bias and stop_token_ids is more than {MAX_LISTED_IDS:,}. "
                "Make several calls."
            )
