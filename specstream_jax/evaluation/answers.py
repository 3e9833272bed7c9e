"""The file of answers: a header that describes the run, then one JSON line for each answer as it ends."""

import dataclasses
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from specstream_jax.core.text_files import FilePath
from specstream_jax.files.journal import Journal

VERSION = 1


@dataclass(frozen=True)
class Answer:
    question: int
    prompt_checksum: str
    prompt_tokens: int
    text: str
    token_ids: list[int]
    finish_reason: str
    scores: dict[str, float]
    rounds: int
    seconds: float  # since the answer before, so that they add up to the time of the run

    @property
    def cut_off(self) -> bool:
        return self.finish_reason == "length"


class AnswerFile(Journal):
    def __init__(self, path: FilePath) -> None:
        super().__init__(path, "specstream_eval", VERSION, _answer)
        self._run.pop("draft_key", None)  # which release 0.1.0 noted
        self.answers: dict[int, Answer] = {answer.question: answer for answer in self.records}

    def add_answer(self, answer: Answer) -> None:
        self.add(dataclasses.asdict(answer))
        self.answers[answer.question] = answer


def _answer(record: Mapping[str, Any]) -> Answer:
    for field in dataclasses.fields(Answer):
        kind: Any = int | float if field.type is float else typing.get_origin(field.type) or field.type
        if not isinstance(record[field.name], kind):
            raise TypeError(field.name)
    return Answer(**{field.name: record[field.name] for field in dataclasses.fields(Answer)})
