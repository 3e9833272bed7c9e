"""The Python interface."""

import contextlib
import numbers
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from specstream_jax.core import checks
from specstream_jax.core.cuda_notices import import_jax_quietly
from specstream_jax.core.options import Options
from specstream_jax.core.results import Delta, Result, Stats
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.text.effort import with_effort
from specstream_jax.text.tools import ToolRule, tool_rule

if TYPE_CHECKING:
    from specstream_jax.api.llm_engine import LLMEngine

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model, with an optional draft, loaded on this machine's devices.

    `model` is a hub name, a Hugging Face folder or a converted checkpoint. The options are those that
    `specstream generate --help` lists. Bad input raises ValueError, and leaves the engine usable.
    Its memory returns when it is closed or no longer referred to, and while it is idle if another LLM needs the room.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        checked = Options.from_keywords(model=model, **options)
        import_jax_quietly()
        from specstream_jax.api.llm_engine import LLMEngine  # imports JAX, which takes seconds

        self._wrap(LLMEngine(checked, compiles_ahead=True))

    def generate(self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None) -> list[Result]:
        """Continues each prompt, text or token ids, and returns the results in the same order."""
        return self._run(_as_batch(prompts, numbers.Number), sampling_params, self._llm_engine.requests.encode)

    def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
    ) -> list[Result]:
        """Answers each conversation, and returns the results in the same order.

        A `tool_choice` of "required", or one that names a function as in OpenAI's API, makes the answer a call.
        `reasoning_effort` takes OpenAI's values, from "none" to "max".
        """
        chat_template_kwargs = with_effort(chat_template_kwargs, reasoning_effort)

        def encode(conversation: Conversation) -> list[int]:
            return self._llm_engine.requests.encode_chat(conversation, tools, chat_template_kwargs)

        return self._run(_as_batch(conversations, Mapping), sampling_params, encode, rule_for(tools, tool_choice))

    def stream(
        self,
        prompt: Prompt | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
    ) -> Iterator[Delta]:
        """Yields the output of one prompt or conversation as it comes. Closing the iterator cancels the request."""
        chat_template_kwargs = with_effort(chat_template_kwargs, reasoning_effort)
        requests = self._llm_engine.requests
        ids: list[int]
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            ids = requests.encode_chat(prompt, tools, chat_template_kwargs)
        elif chat_template_kwargs or tools:
            raise ValueError(
                "reasoning_effort, chat_template_kwargs and tools need a conversation. Pass a list of messages."
            )
        else:
            ids = requests.encode(prompt)
        return self._stream(requests.make(ids, sampling_params, rule_for(tools, tool_choice)))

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

    def _wrap(self, llm_engine: "LLMEngine") -> None:
        from specstream_jax.api.tenancy import tenants

        self._llm_engine = llm_engine
        tenants.add(llm_engine)
        weakref.finalize(self, llm_engine.close).atexit = False

    def _stream(self, request: Any) -> Iterator[Delta]:
        """A method, so that this LLM lives for as long as the stream does."""
        yield from self._llm_engine.stream(request)

    def _run(
        self, prompts: list[Any], params: Params, encode: Callable[[Any], list[int]], tools: ToolRule | None = None
    ) -> list[Result]:
        each: Sequence[Any] = params if isinstance(params, list | tuple) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise ValueError(f"There are {len(each)} SamplingParams for {len(prompts)} prompts. Give one, or one each.")
        requests = []
        for index, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
            try:
                requests.append(self._llm_engine.requests.make(encode(prompt), own, tools))
            except ValueError as error:
                if len(prompts) == 1:
                    raise
                raise ValueError(f"Prompt {index}: {error}") from None
        with contextlib.closing(self._llm_engine.run(requests)) as ended:
            failed = [request for request in ended if request.error]
        results: list[Any] = [None if request.error else request.result() for request in requests]
        if failed:
            cause = failed[0].error
            where = f"Prompt {requests.index(failed[0])}: " * (len(requests) > 1)
            failure: Any = (MemoryError if isinstance(cause, MemoryError) else ValueError)(f"{where}{cause}")
            failure.results = results
            if any(results):
                failure.add_note("The other prompts were answered: see this exception's `results`.")
            raise failure
        return results


def rule_for(tools: Any, tool_choice: Any = None) -> ToolRule | None:
    """Tools that only the template reads may have any shape. They are checked beside a tool_choice or `strict`."""
    for tool in tools if isinstance(tools, list | tuple) else ():
        match tool:
            case {"function": {"strict": True}}:
                return tool_rule(tools, tool_choice)
    return None if tool_choice is None else tool_rule(tools, tool_choice)


def _as_batch(given: Any, part: type) -> list[Any]:
    """A bare prompt or conversation, known by the type of its parts, is a batch of one."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str):
        return [given]
    if not isinstance(given, list | tuple | range):
        raise checks.invalid("The prompts", given, "a list")
    return [given] if given and isinstance(given[0], part) else list(given)
