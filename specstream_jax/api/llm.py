"""The Python interface."""

import contextlib
import numbers
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import UnionType
from typing import TYPE_CHECKING, Any

from specstream_jax.api.keywords import no_effect, showing_fields, with_sampling
from specstream_jax.api.tokenizer import ModelTokenizer
from specstream_jax.core import checks
from specstream_jax.core.cuda_notices import import_jax_quietly
from specstream_jax.core.options import Options
from specstream_jax.core.request import Request
from specstream_jax.core.results import Delta, Result, Stats
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.text.continuing import with_turn
from specstream_jax.text.effort import with_effort
from specstream_jax.text.tools import rule_for

if TYPE_CHECKING:
    from specstream_jax.api.llm_engine import LLMEngine
    from specstream_jax.api.prefixes import Prefilled

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None

_takes_sampling = showing_fields(SamplingParams, "Sampling fields, which replace those of `sampling_params`:")


class LLM:
    """A model, with an optional draft, loaded on this machine's devices.

    Bad input raises ValueError, and leaves the engine usable.
    Its memory returns when it is closed or no longer referred to, and while it is idle if another LLM needs the room.
    """

    @showing_fields(Options, "Options:")
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        """Loads the model. Each option is also a flag of `specstream`."""
        checked = Options.from_keywords(model=model, **options)
        import_jax_quietly()
        from specstream_jax.api.llm_engine import LLMEngine  # imports JAX, which takes seconds

        self._wrap(LLMEngine(checked, compiles_ahead=True))

    @property
    def tokenizer(self) -> ModelTokenizer:
        """The model's, with `encode` and `decode`."""
        return self._llm_engine.tokenizer

    @_takes_sampling
    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        trace: bool = False,
        **sampling: Any,
    ) -> list[Result]:
        """Continues each prompt, text or token ids, and returns the results in the same order, `n` for each.

        With `trace`, each result's `trace` has its rounds, and a notebook shows who drafted each token.
        """
        sampling_params = with_sampling(sampling_params, sampling, LLM.generate)
        maker = self._llm_engine.requests

        def make(prompt: Prompt, params: SamplingParams | None) -> list[Request]:
            return maker.make_choices(maker.encode(prompt, truncated=_truncates(params)), params)

        return self._run(_as_batch(prompts, numbers.Number), sampling_params, make, trace=trace)

    @_takes_sampling
    def chat(
        self,
        messages: Conversation | Sequence[Conversation] | None = None,
        sampling_params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
        trace: bool = False,
        conversations: Conversation | Sequence[Conversation] | None = None,
        **sampling: Any,
    ) -> list[Result]:
        """Answers one conversation or several, and returns the results in the same order, `n` for each.

        A `tool_choice` of "required", or one that names a function as in OpenAI's API, makes the answer a call.
        `reasoning_effort` takes OpenAI's values, from "none" to "max".
        With `continue_final_message`, the output goes on with the last message's text.
        With `trace`, each result's `trace` has its rounds, and a notebook shows who drafted each token.
        `conversations` is another name for `messages`.
        """
        sampling_params = with_sampling(sampling_params, sampling, LLM.chat)
        if (messages is None) == (conversations is None):
            raise ValueError("chat needs its messages once. Pass a list of them, or a list of such lists, as messages.")
        variables = _variables(chat_template_kwargs, reasoning_effort, add_generation_prompt, continue_final_message)
        maker = self._llm_engine.requests
        rule = rule_for(tools, tool_choice)

        def make(conversation: Conversation, params: SamplingParams | None) -> list[Request]:
            prompt = maker.encode_chat(conversation, tools, variables, truncated=_truncates(params))
            return maker.make_choices(prompt, params, rule)

        return self._run(
            _as_batch(conversations if messages is None else messages, Mapping), sampling_params, make, trace=trace
        )

    @_takes_sampling
    def stream(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
        **sampling: Any,
    ) -> Iterator[Delta]:
        """Yields the output of one prompt or conversation as it comes. Closing the iterator cancels the request."""
        sampling_params = with_sampling(sampling_params, sampling, LLM.stream)
        variables = _variables(chat_template_kwargs, reasoning_effort, add_generation_prompt, continue_final_message)
        maker = self._llm_engine.requests
        ids: list[int]
        if _is_conversation(prompt, variables, tools):
            ids = maker.encode_chat(prompt, tools, variables, truncated=_truncates(sampling_params))
        else:
            ids = maker.encode(prompt, truncated=_truncates(sampling_params))
        return self._stream(maker.make(ids, sampling_params, rule_for(tools, tool_choice)))

    @_takes_sampling
    def prefill(
        self,
        prompts: Prompt | Conversation | Sequence[Prompt | Conversation],
        sampling_params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        **sampling: Any,
    ) -> list["Prefilled"]:
        """Reads prompts or conversations into the prefix cache, so that later questions on them start at once.

        Give it the keywords that the questions will have. Of the sampling fields, only `cache_salt` counts.
        """
        from specstream_jax.api.prefixes import Prefilled, conversation_prefix, prompt_prefix, reading_request

        sampling_params = with_sampling(sampling_params, sampling, LLM.prefill)
        chat_template_kwargs = with_effort(chat_template_kwargs, reasoning_effort)
        maker = self._llm_engine.requests
        rule_for(tools, tool_choice)  # it is checked, but changes no prompt
        if not self._llm_engine.reuses_prefixes:
            remedy = "Raise host_kv_bytes" if self._llm_engine.options.prefix_cache else "Leave out prefix_cache=False"
            raise ValueError(f"This LLM caches no prefix, so what prefill reads would be lost. {remedy}.")

        def make(prompt: Any, params: SamplingParams | None) -> list[Request]:
            if _is_conversation(prompt, chat_template_kwargs, tools):
                return [reading_request(maker, conversation_prefix(maker, prompt, tools, chat_template_kwargs), params)]
            return [reading_request(maker, prompt_prefix(maker, prompt), params)]

        return self._run(_as_batch(prompts, numbers.Number | Mapping), sampling_params, make, Prefilled.of)

    def reset_prefix_cache(self) -> None:
        """Forgets the prefixes that memory holds. What is on disk stays, until `specstream cache` clears it."""
        self._llm_engine.reset_prefix_cache()

    def warm_up(self) -> None:
        """Compiles every program now, rather than in the first call that may need it."""
        self._llm_engine.warm_up()

    def stats(self) -> Stats:
        with self._llm_engine.lock:
            return self._llm_engine.engine.stats()

    def reset_stats(self) -> None:
        with self._llm_engine.lock:
            self._llm_engine.engine.reset_stats()

    def close(self) -> None:
        """Frees the weights and all KV."""
        self._llm_engine.close()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LLM {self._llm_engine.options.model}. {self._llm_engine.plan.describe()}>"

    def __setattr__(self, name: str, value: Any) -> None:
        """A subclass may read attributes of its own, and a method that is replaced does get called."""
        if type(self) is LLM and not name.startswith("_") and not callable(getattr(LLM, name, None)):
            raise no_effect("an LLM", name)
        super().__setattr__(name, value)

    def _wrap(self, llm_engine: "LLMEngine") -> None:
        from specstream_jax.api.tenancy import tenants

        self._llm_engine = llm_engine
        tenants.add(llm_engine)
        weakref.finalize(self, llm_engine.close).atexit = False

    def _stream(self, request: Request) -> Iterator[Delta]:
        """A method, so that this LLM lives for as long as the stream does."""
        yield from self._llm_engine.stream(request)

    def _run(
        self,
        prompts: list[Any],
        params: Params,
        make: Callable[[Any, SamplingParams | None], list[Request]],
        result_of: Callable[[Request], Any] = Request.result,
        trace: bool = False,
    ) -> list[Any]:
        checks.boolean("trace", trace)
        each: Sequence[Any] = params if isinstance(params, list | tuple) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise ValueError(f"There are {len(each)} SamplingParams for {len(prompts)} prompts. Give one, or one each.")
        requests: dict[Request, int] = {}  # with the index of its prompt
        for index, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
            try:
                requests |= dict.fromkeys(make(prompt, own), index)
            except ValueError as error:
                if len(prompts) == 1:
                    raise
                raise ValueError(f"Prompt {index}: {error}") from None
        if trace:
            for request in requests:
                request.record_rounds()
        with contextlib.closing(self._llm_engine.run(requests)) as ended:
            failed = [request for request in ended if request.error]
        results: list[Any] = [None if request.error else result_of(request) for request in requests]
        if failed:
            cause = failed[0].error
            where = f"Prompt {requests[failed[0]]}: " * (len(prompts) > 1)
            failure: Any = (MemoryError if isinstance(cause, MemoryError) else ValueError)(f"{where}{cause}")
            failure.results = results
            if any(results):
                failure.add_note("The other prompts were answered: see this exception's `results`.")
            raise failure
        return results


def _variables(template_kwargs: Any, effort: Any, add_generation_prompt: Any, continue_final_message: Any) -> Any:
    """All the keywords that reach the chat template."""
    return with_turn(with_effort(template_kwargs, effort), add_generation_prompt, continue_final_message)


def _truncates(params: object) -> bool:
    return isinstance(params, SamplingParams) and params.truncate_prompt_tokens is not None


def _is_conversation(prompt: Any, template_kwargs: Mapping[str, Any] | None, tools: Any) -> bool:
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
        return True
    if template_kwargs or tools:
        raise ValueError(
            "continue_final_message, add_generation_prompt, reasoning_effort, chat_template_kwargs and tools need a "
            "conversation. Pass a list of messages."
        )
    return False


def _as_batch(given: Any, part: type | UnionType) -> list[Any]:
    """A bare prompt or conversation, known by the type of its parts, is a batch of one."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str):
        return [given]
    if not isinstance(given, list | tuple | range):
        raise checks.invalid("The prompts", given, "a list")
    return [given] if given and isinstance(given[0], part) else list(given)
