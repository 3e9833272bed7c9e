"""Checks prompts and sampling settings against the model, and makes requests of them."""

import contextlib
import copy
import functools
import reprlib
import secrets
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from checkpoints_convert import Checkpoint, context_remedy
from specstream_jax.api.forbidden import Forbidden
from specstream_jax.api.grammar import Grammar, Grammars, needs_grammar
from specstream_jax.core import checks
from specstream_jax.core.logits_processors import logits_processors_for
from specstream_jax.core.request import Request
from specstream_jax.core.sampling_params import NEUTRAL_SAMPLING, SamplingParams
from specstream_jax.text import ChatPrompt, ChatTemplate, Speller, Stops, TextStream, Tokenizer
from specstream_jax.text.continuing import with_turn
from specstream_jax.text.reply import END_THINK, THINK, Thinking
from specstream_jax.text.tools import ToolRule

MAX_UNTRUNCATED_TOKENS = 2**20  # a text is tokenised whole before it is cut


class RequestMaker:
    """Touches no engine state, so any thread may use it."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer | None,
        template: ChatTemplate | None,
        max_context: int,
        longest_request: int,
    ) -> None:
        self.tokenizer = tokenizer
        self.template = template
        self.max_context = max_context
        self._config = checkpoint.config
        self._longest_request = longest_request
        self.max_model_len = min(max_context, longest_request)
        self._defaults = NEUTRAL_SAMPLING | dict(checkpoint.sampling_defaults)
        ends = {tokenizer and tokenizer.eos_token_id, template and template.end_of_turn_id} - {None}
        self._stop_tokens: frozenset[int] = checkpoint.stop_token_ids | ends  # type: ignore[assignment]
        self._stop_strings = checkpoint.stop_strings
        self._forbidden = Forbidden(checkpoint, tokenizer, self._stop_tokens)

    def with_defaults(self, sampling: Mapping[str, Any] | None) -> "RequestMaker":
        """A maker whose requests have these settings in place of the model's, where they give none of their own."""
        maker = copy.copy(self)
        maker._defaults = self._defaults | dict(sampling or {})
        return maker

    def encode(self, prompt: Any, *, truncated: bool = False) -> list[int]:
        """Of text, or of token ids. One that is to be `truncated` may be longer than the context."""
        if isinstance(prompt, str):
            return self.encode_text(prompt, truncated=truncated)
        ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(ids, Mapping) and "role" in ids:
            raise ValueError(f"The prompt {reprlib.repr(prompt)} is a message. Pass a list of messages to chat().")
        if not isinstance(ids, list | tuple | range):
            raise checks.invalid("A prompt", prompt, "text or a list of token ids")
        if ids and isinstance(ids[0], Mapping):
            raise ValueError(f"The prompt {reprlib.repr(prompt)} is a conversation. Pass it to chat(), or as messages.")
        return [token if type(token) is int else checks.integer("A token id", token, 0) for token in ids]

    def encode_text(self, text: str, add_special_tokens: bool = True, *, truncated: bool = False) -> list[int]:
        tokenizer = self.need_tokenizer("A text prompt")
        with self._token_limit(truncated) as limit:
            tokenizer.check_length(text, limit)
        return tokenizer.encode(text, add_special_tokens=add_special_tokens) if text else []

    def encode_chat(
        self,
        messages: Any,
        tools: Sequence[Any] | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        *,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
        truncated: bool = False,
    ) -> ChatPrompt:
        self.need_tokenizer("A conversation")
        if self.template is None:
            raise ValueError("The model has no chat template. Set chat_template, or give a plain prompt.")
        variables = with_turn(template_kwargs, add_generation_prompt, continue_final_message)
        with self._token_limit(truncated) as limit:
            return self.template.encode(messages, tools=tools, template_kwargs=variables, limit=limit)

    def make(self, prompt: Sequence[int], params: SamplingParams | None, tools: ToolRule | None = None) -> Request:
        if isinstance(params, SamplingParams) and params.n > 1:
            raise ValueError(f"n is {params.n}, but this gives one output. Leave n out, or use generate or LLM.chat.")
        return self.make_choices(prompt, params, tools)[0]

    def make_choices(
        self,
        prompt: Sequence[int],
        params: SamplingParams | None,
        tools: ToolRule | None = None,
        count: int | None = None,
        cancelled: threading.Event | None = None,
        grammars: dict[Thinking, Grammar] | None = None,
    ) -> list[Request]:
        """Requests that differ only in their seeds, by default `n`. What they share is checked and compiled once.

        The output is a chat's reply if `prompt` is as `encode_chat` gave it.
        Prompts with the same `params` and `tools` may share a dict as `grammars`, to read their schemas once.
        """
        if not prompt:
            raise ValueError("The prompt is empty. Give at least one token.")
        params = self._resolve(SamplingParams() if params is None else params)
        prompt = self._truncated(prompt, params)
        for name, ids in (
            ("The prompt", prompt),
            ("stop_token_ids", params.stop_token_ids),
            ("logit_bias", params.logit_bias),
        ):
            self.check_ids(name, ids or ())
        stops = self._stops(params)
        stop_tokens = frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else self._stop_tokens)
        max_length = self._max_length(len(prompt), params.max_tokens)
        grammar = self._grammar(prompt, params, tools, cancelled, {} if grammars is None else grammars)
        if params.bad_words:
            self.need_tokenizer("bad_words")
        suppressed, bans = self._forbidden.of(params, len(prompt))
        penalties = logits_processors_for(params, prompt, suppressed)
        boundaries = self._boundaries(prompt)
        return [
            Request(
                prompt,
                params.for_choice(choice),
                max_length,
                stop_tokens,
                self._text_stream(prompt, params, stops),
                [*(each.fork() for each in penalties), *bans, *([grammar.constraint(len(prompt))] if grammar else [])],
                boundaries,
                choice,
            )
            for choice in range(params.n if count is None else count)
        ]

    def thinking(self, prompt: Sequence[int]) -> Thinking:
        """Where the reply to a prompt starts: a template may open a thought, close it, or leave that to the model."""
        if not self.tokenizer:
            return Thinking.OVER
        if isinstance(prompt, ChatPrompt) and prompt.begun:
            return prompt.begun
        end = b"".join(map(self.tokenizer.token_bytes, prompt[-64:]))
        if end.rstrip().endswith(THINK.encode()):
            return Thinking.OPEN
        if isinstance(prompt, ChatPrompt):
            return Thinking.OVER if end.rstrip().endswith(END_THINK.encode()) else Thinking.POSSIBLE
        at_turn = self._known_to_think and self._turn_opening and end.endswith(self._turn_opening)
        return Thinking.POSSIBLE if at_turn else Thinking.OVER

    def speller(self, prompt: Sequence[int], params: SamplingParams | None = None) -> Speller:
        """For one output of this prompt."""
        tokenizer = self.need_tokenizer("Text")
        continues = (
            bool(prompt.begun) if isinstance(prompt, ChatPrompt) else not tokenizer.special_ids.issuperset(prompt)
        )
        return Speller(tokenizer, continues, skip_special=params is None or params.skip_special_tokens)

    def prepare_for_grammars(self) -> None:
        """Now, rather than in the first request with one, where it would pause all the others."""
        if self.tokenizer:
            self._grammars.index_vocabulary()

    def need_tokenizer(self, what: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(
                f"{what} needs a tokenizer, and the model's folder has none. Set tokenizer, or use token ids."
            )
        return self.tokenizer

    @contextlib.contextmanager
    def _token_limit(self, truncated: bool) -> Iterator[int]:
        """Past it, a prompt is refused before it is tokenised."""
        limit = max(self.max_context, MAX_UNTRUNCATED_TOKENS) if truncated else self.max_context
        try:
            yield limit
        except ValueError as error:
            if limit == self.max_context or f"maximum context length is {limit}" not in str(error):
                raise
            raise ValueError(
                f"truncate_prompt_tokens cuts prompts of up to {limit} tokens. Shorten this one."
            ) from None

    def _truncated(self, prompt: Sequence[int], params: SamplingParams) -> Sequence[int]:
        count = params.truncate_prompt_tokens
        if count == -1:
            count = self.max_model_len - (params.max_tokens or params.min_tokens or 1)
        if count is None or not 0 < count < len(prompt):
            return prompt
        return prompt.last(count) if isinstance(prompt, ChatPrompt) else prompt[-count:]

    def _stops(self, params: SamplingParams) -> Stops | None:
        if not params.stop:
            return None
        tokenizer = self.need_tokenizer("A stop string")
        return Stops(tokenizer, params.stop, params.include_stop_str_in_output, params.min_tokens)

    def _boundaries(self, prompt: Sequence[int]) -> list[int]:
        """By the tokens, so that a client which applies the template itself has them too."""
        end_of_turn = self.template.end_of_turn_id if self.template else None
        return [position for position, token in enumerate(prompt, 1) if token == end_of_turn]

    def _text_stream(self, prompt: Sequence[int], params: SamplingParams, stops: Stops | None) -> TextStream | None:
        if not self.tokenizer:
            return None
        thinking = self.thinking(prompt) if isinstance(prompt, ChatPrompt) else Thinking.OVER
        return TextStream(self.speller(prompt, params), stops, thinking)

    def _grammar(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        tools: ToolRule | None,
        cancelled: threading.Event | None,
        known: dict[Thinking, Grammar],
    ) -> Grammar | None:
        if not needs_grammar(params, tools):
            return None
        if params.ignore_eos and (params.answer_format or (tools and tools.required)):
            raise ValueError(
                "ignore_eos cannot go on past the end of a response_format, structured_outputs or tool_choice. "
                "Leave it out."
            )
        if tools and isinstance(prompt, ChatPrompt):
            tools = tools.written_in(prompt.call_format)
        thinking = self.thinking(prompt)
        if thinking is Thinking.POSSIBLE and not self._known_to_think:
            thinking = Thinking.OVER  # or a first "<" would be made into a thought, which the model may never close
        if thinking not in known:
            known[thinking] = self._grammars.compile(
                params.answer_format, tools, thinking, cancelled, params.cache_salt
            )
        return known[thinking]

    @property
    def _known_to_think(self) -> bool:
        in_vocabulary = self.tokenizer and END_THINK in self.tokenizer.vocabulary()
        return bool(in_vocabulary or (self.template and self.template.knows_thoughts))

    @functools.cached_property
    def _grammars(self) -> Grammars:
        tokenizer = self.need_tokenizer("response_format or structured_outputs")
        return Grammars(tokenizer, self._config.vocab_size, self._stop_tokens)

    @functools.cached_property
    def _turn_opening(self) -> bytes:
        """What the template writes to start an assistant's turn, before any thought."""
        if not (self.tokenizer and self.template):
            return b""
        question = [{"role": "user", "content": "Hi"}]
        closed = self.encode_chat(question, None, {"add_generation_prompt": False})
        opening = b"".join(map(self.tokenizer.token_bytes, self.encode_chat(question)[len(closed) :]))
        return opening.partition(THINK.encode())[0]

    def _resolve(self, params: SamplingParams) -> SamplingParams:
        if not isinstance(params, SamplingParams):
            raise checks.invalid("The sampling settings", params, "a SamplingParams")
        # 53 bits, so that a seed survives any JSON reader.
        defaults: dict[str, Any] = self._defaults | {"seed": secrets.randbits(53)}
        unset = {key: value for key, value in defaults.items() if getattr(params, key) is None}
        if self._stop_strings and not (params.stop or params.ignore_eos):
            self.need_tokenizer("stop_strings in generation_config.json")
            unset["stop"] = self._stop_strings
        checked = SamplingParams(**unset)
        resolved = copy.copy(params)  # the rest is not checked again: a bias may name the whole vocabulary
        for key in unset:
            object.__setattr__(resolved, key, getattr(checked, key))
        return resolved

    def check_ids(self, name: str, ids: Any) -> None:
        size = self._config.vocab_size
        if ids and not 0 <= min(ids) <= max(ids) < size:
            wrong = next(token for token in ids if not 0 <= token < size)
            raise ValueError(f"{name} holds the token id {wrong}. This model's ids go from 0 to {size - 1}.")

    def _max_length(self, prompt_tokens: int, max_tokens: int | None) -> int:
        needed = prompt_tokens + (max_tokens or 1)
        output = "1 to spare" if max_tokens == 0 else f"{max_tokens or 'at least 1'} of output"
        asked = f"The request needs {needed} tokens ({prompt_tokens} of prompt and {output})"
        shorter = "Shorten the prompt" + (" or lower max_tokens" if max_tokens else "")
        if needed > self.max_context:
            raise ValueError(
                f"{asked}, but the maximum context length is {self.max_context}. {shorter}. "
                + context_remedy(self._config, needed)
            )
        if needed > self._longest_request:
            raise ValueError(
                f"{asked}, but the KV budgets give a maximum context length of {self._longest_request}. "
                f"{shorter}, or raise host_kv_bytes or device_kv_bytes."
            )
        return self.max_model_len if max_tokens is None else needed
