"""Checks prompts and sampling settings against the model, and makes requests of them."""

import copy
import functools
import reprlib
import secrets
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from checkpoints_convert import Checkpoint, context_remedy
from specstream_jax.api.grammar import Grammar, Grammars, needs_grammar
from specstream_jax.core import checks
from specstream_jax.core.logits_processors import logits_processors_for
from specstream_jax.core.request import Request
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.text import ChatPrompt, ChatTemplate, Speller, Stops, TextStream, Tokenizer
from specstream_jax.text.reply import END_THINK, THINK, Thinking
from specstream_jax.text.tools import ToolRule

_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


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
        self._defaults = _NEUTRAL | dict(checkpoint.sampling_defaults)
        ends = {tokenizer and tokenizer.eos_token_id, template and template.end_of_turn_id} - {None}
        self._stop_tokens = checkpoint.stop_token_ids | ends
        self._stop_strings = checkpoint.stop_strings
        self._suppressed = checkpoint.suppressed_token_ids

    def encode(self, prompt: Any) -> list[int]:
        """Of text, or of token ids."""
        if isinstance(prompt, str):
            return self.encode_text(prompt)
        ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(ids, Mapping) and "role" in ids:
            raise ValueError(f"The prompt {reprlib.repr(prompt)} is a message. Pass a list of messages to chat().")
        if not isinstance(ids, list | tuple | range):
            raise checks.invalid("A prompt", prompt, "text or a list of token ids")
        if ids and isinstance(ids[0], Mapping):
            raise ValueError(f"The prompt {reprlib.repr(prompt)} is a conversation. Pass it to chat(), or as messages.")
        return [token if type(token) is int else checks.integer("A token id", token, 0) for token in ids]

    def encode_text(self, text: str, add_special_tokens: bool = True) -> list[int]:
        tokenizer = self.need_tokenizer("A text prompt")
        tokenizer.check_length(text, self.max_context)
        return tokenizer.encode(text, add_special_tokens=add_special_tokens) if text else []

    def encode_chat(
        self, messages: Any, tools: Sequence[Any] | None = None, template_kwargs: Mapping[str, Any] | None = None
    ) -> ChatPrompt:
        self.need_tokenizer("A conversation")
        if self.template is None:
            raise ValueError("The model has no chat template. Set chat_template, or give a plain prompt.")
        return self.template.encode(messages, tools=tools, template_kwargs=template_kwargs, limit=self.max_context)

    def make(self, prompt: Sequence[int], params: SamplingParams | None, tools: ToolRule | None = None) -> Request:
        return self.make_choices(prompt, params, tools)[0]

    def make_choices(
        self,
        prompt: Sequence[int],
        params: SamplingParams | None,
        tools: ToolRule | None = None,
        count: int = 1,
        cancelled: threading.Event | None = None,
        grammars: dict[Thinking, Grammar] | None = None,
    ) -> list[Request]:
        """Requests that differ only in their seeds. What they share is checked and compiled once.

        The output is a chat's reply if `prompt` is as `encode_chat` gave it.
        Prompts with the same `params` and `tools` may share a dict as `grammars`, to read their schemas once.
        """
        if not prompt:
            raise ValueError("The prompt is empty. Give at least one token.")
        params = self._resolve(SamplingParams() if params is None else params)
        for name, ids in (
            ("The prompt", prompt),
            ("stop_token_ids", params.stop_token_ids),
            ("logit_bias", params.logit_bias),
        ):
            self.check_ids(name, ids or ())
        stops = Stops(self.need_tokenizer("A stop string"), params.stop) if params.stop else None
        stop_tokens = frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else self._stop_tokens)
        max_length = self._max_length(len(prompt), params.max_tokens)
        grammar = self._grammar(prompt, params, tools, cancelled, {} if grammars is None else grammars)
        processors = logits_processors_for(params, prompt, self._suppressed)
        boundaries = self._boundaries(prompt)
        return [
            Request(
                prompt,
                params.for_choice(choice),
                max_length,
                stop_tokens,  # type: ignore[arg-type]
                self._text_stream(prompt, stops),
                [each.fork() for each in processors] + ([grammar.constraint(len(prompt))] if grammar else []),
                boundaries,
            )
            for choice in range(count)
        ]

    def thinking(self, prompt: Sequence[int]) -> Thinking:
        """Where the reply to a prompt starts: a template may open a thought, close it, or leave that to the model."""
        if not self.tokenizer:
            return Thinking.OVER
        end = b"".join(map(self.tokenizer.token_bytes, prompt[-64:]))
        if end.rstrip().endswith(THINK.encode()):
            return Thinking.OPEN
        if isinstance(prompt, ChatPrompt):
            return Thinking.OVER if end.rstrip().endswith(END_THINK.encode()) else Thinking.POSSIBLE
        at_turn = self._known_to_think and self._turn_opening and end.endswith(self._turn_opening)
        return Thinking.POSSIBLE if at_turn else Thinking.OVER

    def speller(self, prompt: Sequence[int]) -> Speller:
        """For one output of this prompt."""
        tokenizer = self.need_tokenizer("Text")
        continues = not isinstance(prompt, ChatPrompt) and not tokenizer.special_ids.issuperset(prompt)
        return Speller(tokenizer, continues)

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

    def _boundaries(self, prompt: Sequence[int]) -> list[int]:
        """By the tokens, so that a client which applies the template itself has them too."""
        end_of_turn = self.template.end_of_turn_id if self.template else None
        return [position for position, token in enumerate(prompt, 1) if token == end_of_turn]

    def _text_stream(self, prompt: Sequence[int], stops: Stops | None) -> TextStream | None:
        if not self.tokenizer:
            return None
        thinking = self.thinking(prompt) if isinstance(prompt, ChatPrompt) else Thinking.OVER
        return TextStream(self.speller(prompt), stops, thinking)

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
        if params.ignore_eos and (params.response_format or (tools and tools.required)):
            raise ValueError("ignore_eos cannot go on past the end of a response_format or tool_choice. Leave it out.")
        if tools and isinstance(prompt, ChatPrompt):
            tools = tools.written_in(prompt.call_format)
        thinking = self.thinking(prompt)
        if thinking is Thinking.POSSIBLE and not self._known_to_think:
            thinking = Thinking.OVER  # or a first "<" would be made into a thought, which the model may never close
        if thinking not in known:
            known[thinking] = self._grammars.compile(
                params.response_format, tools, thinking, cancelled, params.cache_salt
            )
        return known[thinking]

    @property
    def _known_to_think(self) -> bool:
        in_vocabulary = self.tokenizer and END_THINK in self.tokenizer.vocabulary()
        return bool(in_vocabulary or (self.template and self.template.knows_thoughts))

    @functools.cached_property
    def _grammars(self) -> Grammars:
        tokenizer = self.need_tokenizer("response_format")
        return Grammars(tokenizer, self._config.vocab_size, self._stop_tokens)  # type: ignore[arg-type]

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
        asked = (
            f"The request needs {needed} tokens ({prompt_tokens} of prompt and {max_tokens or 'at least 1'} of output)"
        )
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
        return needed if max_tokens else self.max_model_len
