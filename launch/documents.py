"""The files of --document: they open the conversation, so that every question has them as its prefix."""

import contextlib
import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from absl import flags

from launch import console, flag_sets
from launch.document_files import MAX_CHARACTERS, Document, read_document
from specstream_jax.core.sampling_params import SamplingParams

if TYPE_CHECKING:
    from specstream_jax.api.capacity import Capacity
    from specstream_jax.api.llm_engine import LLMEngine
    from specstream_jax.api.prompts import RequestMaker

Message = dict[str, str]

_SPARE_TOKENS = 1024  # for questions and answers, in the flag that a refusal suggests
_PART = 2**16  # characters
_ALWAYS_COUNTED = 2**20  # characters, about a second of tokenising
_ESTIMATE_MARGIN = 0.1


def define_flags(values: flags.FlagValues) -> None:
    description = "A text file to ask about. It is read once, and goes before every question."
    flag_sets.define(values, "document", None, description, list)
    flag_sets.define(values, "system", None, "A system message to open the conversation.")


class Opening:
    """All that comes before the first question. `chat` and `generate` write it alike, and so share its KV."""

    def __init__(
        self, values: flags.FlagValues, params: SamplingParams, template_kwargs: Mapping[str, Any] | None
    ) -> None:
        self._documents: list[Document] = [read_document(path) for path in values.document or ()]
        self._system = [{"role": "system", "content": values.system}] if values.system else []
        self._text = "".join(map(_written, self._documents))
        self._params = params
        self._template_kwargs = template_kwargs

    def ask(self, question: str) -> list[Message]:
        """A conversation's first turn."""
        return [*self._system, {"role": "user", "content": self._text + question}]

    def check(self, maker: "RequestMaker", capacity: "Capacity", question: str = "Hi") -> None:
        """Refuses documents that leave no room for the question and its answer."""
        if not self._documents:
            return
        maker.need_tokenizer("--document")
        if maker.template is None:
            raise ValueError("--document needs a chat template, and the model has none. Set --chat_template.")
        output = self._params.max_tokens or 1
        spare = _SPARE_TOKENS
        if estimate := self._estimate_if_huge(maker):
            tokens = estimate
            length = f"{'about' if all(each.size_known for each in self._documents) else 'more than'} {tokens:,}"
            spare += math.ceil(tokens * _ESTIMATE_MARGIN)
        else:
            tokens = len(maker.template.encode(self.ask(question), template_kwargs=self._template_kwargs))
            length = f"{tokens:,}"
        paths = ", ".join(document.path for document in self._documents)
        if shortfall := capacity.shortfall(tokens + output, spare):
            answer = f" and --max_tokens adds {output:,}" if self._params.max_tokens else ""
            raise ValueError(
                f"Too long: {paths}. With a question that is {length} tokens{answer}, but {shortfall} "
                "Or give a part of the text."
            )
        if not all(document.whole for document in self._documents):
            raise ValueError(f"Too long: {paths}. A document may have {MAX_CHARACTERS:,} characters. Give a part.")

    def read(self, llm_engine: "LLMEngine") -> None:
        """Apart from the question, so that a hybrid leaves a snapshot where the documents end."""
        from specstream_jax.api.prefixes import Prefilled, conversation_prefix, reading_request

        if not self._documents:
            return
        if not llm_engine.reuses_prefixes:
            console.say("[no prefix is cached with these options, so each question reads the documents again]")
            return
        maker = llm_engine.requests
        prefix = conversation_prefix(maker, self.ask(""), None, self._template_kwargs)
        request = reading_request(maker, prefix, self._params)
        with contextlib.closing(llm_engine.stream(request)) as deltas:
            list(deltas)
        tokens, cached, seconds = Prefilled.of(request)
        console.say(f"[read {tokens:,} tokens{f' ({cached:,} cached)' * bool(cached)} in {seconds:.1f} s]")

    def _estimate_if_huge(self, maker: "RequestMaker") -> int | None:
        """Counts only until the text is plainly too long, and takes the rest to be like its start."""
        if len(self._text) <= _ALWAYS_COUNTED:
            return None
        tokenizer = maker.need_tokenizer("--document")
        tokens = 0
        for end in range(_PART, len(self._text), _PART):
            tokens += len(tokenizer.encode_plain(self._text[end - _PART : end]))
            if end >= _ALWAYS_COUNTED and tokens > maker.max_context * (1 + _ESTIMATE_MARGIN):
                return round(tokens * _characters(self._documents) / end)
        return None


def _characters(documents: Sequence[Document]) -> int:
    return sum(document.characters for document in documents)


def _written(document: Document) -> str:
    """With no folder, and the name last, so that moving or renaming a file does not cost its KV."""
    name = os.fsencode(os.path.basename(document.path)).decode(errors="replace")
    source = f"<source>{name}</source>\n" if document.is_file else ""  # a pipe's name is a number that changes
    return f"<document>\n{document.text}\n{source}</document>\n\n"
