"""Turns questions into token ids that fit the model's context."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from specstream_jax.core.progress import report_progress
from specstream_jax.evaluation.datasets import Question
from specstream_jax.text import ChatTemplate, Tokenizer

# Prose and code average about 5. Text beyond this bound is not tokenized, which saves gigabytes of work.
_MOST_CHARACTERS_A_TOKEN = 12


@dataclass(frozen=True)
class Prompt:
    number: int  # the question's place in the data set, from 1
    ids: np.ndarray
    expected: tuple[str, ...]
    shortened: bool

    @property
    def checksum(self) -> str:
        return hashlib.sha256(self.ids.tobytes()).hexdigest()[:16]


@dataclass(frozen=True)
class PromptMaker:
    tokenizer: Tokenizer
    template: ChatTemplate
    template_kwargs: Mapping[str, Any]
    room: int  # tokens

    def first(self, questions: Iterable[Question], limit: int | None) -> tuple[list[Prompt], int]:
        """The first `limit` questions that fit, and how many were passed over on the way."""
        prompts = []
        number = 0
        for number, question in enumerate(questions, 1):
            ids, shortened = self._fit(question)
            if ids is not None:
                prompts.append(Prompt(number, np.array(ids, "<i4"), question.expected, shortened))
            report_progress("Tokenizing", number, 0, "question")
            if len(prompts) == limit:
                break
        return prompts, number - len(prompts)

    def _fit(self, question: Question) -> tuple[list[int] | None, bool]:
        whole = self._encode(question, question.document)
        if whole is not None and len(whole) <= self.room:
            return whole, False
        # A document loses its middle, as LongBench has it. The question and the chat template stay whole.
        end = self.room * _MOST_CHARACTERS_A_TOKEN // 2
        head, tail = (self.tokenizer.encode_plain(text) for text in _ends(question.document, end))
        bare = self._encode(question, "") if question.document else None
        kept = self.room - len(bare) if bare else 0
        while kept > 1:
            document = "".join(map(self.tokenizer.decode, _ends(head + tail, kept // 2)))
            ids = self.template.encode(question.messages(document), template_kwargs=self.template_kwargs)
            if len(ids) <= self.room:
                return ids, True
            kept -= len(ids) - self.room  # text need not come back as the tokens that it was decoded from
        return None, False

    def _encode(self, question: Question, document: str) -> list[int] | None:
        messages = question.messages(document)
        if sum(len(message["content"]) for message in messages) > self.room * _MOST_CHARACTERS_A_TOKEN:
            return None
        return self.template.encode(messages, template_kwargs=self.template_kwargs)


def _ends(whole: Any, size: int) -> tuple[Any, Any]:
    """At most `size` from each end, with no overlap."""
    return whole[:size], whole[max(size, len(whole) - size) :]
