"""Sums up the answers of a run."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from specstream_jax.evaluation.answers import Answer
from specstream_jax.evaluation.datasets import Dataset


@dataclass(frozen=True)
class Summary:
    dataset: Dataset
    answers: Sequence[Answer]
    too_long: int  # questions left out
    shortened: int

    def describe(self) -> str:
        lines = [f"{self.dataset.name}: {len(self.answers)} questions", *self._scores(self.answers)]
        lines += self._cut_off()
        lines += self._speed()
        notes = {
            "documents shortened to fit max_context": self.shortened,
            "questions left out as too long for max_context": self.too_long,
        }
        return "\n".join(lines + [f"{note}: {number}" for note, number in notes.items() if number])

    def _scores(self, answers: Sequence[Answer], label: str = "") -> Iterator[str]:
        for metric in answers[0].scores:
            scores = [100 * self._score(answer, metric) for answer in answers]
            line = f"{metric}{label}: {statistics.fmean(scores):.2f}%"
            if len(scores) > 1:
                line += f" (standard error {statistics.stdev(scores) / math.sqrt(len(scores)):.2f})"
            yield line

    def _score(self, answer: Answer, metric: str) -> float:
        """A file from release 0.1.0 may credit a reply with whichever number came last before the cut."""
        return 0.0 if answer.cut_off and self.dataset.answer_comes_last else answer.scores[metric]

    def _cut_off(self) -> Iterator[str]:
        whole = [answer for answer in self.answers if not answer.cut_off]
        if count := len(self.answers) - len(whole):
            treatment = "scored 0" if self.dataset.answer_comes_last else "scored as far as they go"
            yield f"replies cut off by max_tokens: {count}, {treatment}"
            if whole:
                yield from self._scores(whole, f" of the other {len(whole)}")

    def _speed(self) -> Iterator[str]:
        tokens = sum(len(answer.token_ids) for answer in self.answers)
        seconds = sum(answer.seconds for answer in self.answers)
        speed = tokens / max(seconds, 1e-6)
        yield f"speed: {speed:.1f} output tokens/s ({tokens:,} in {seconds:.1f} s, any compilation included)"
        if rounds := sum(answer.rounds for answer in self.answers):
            decoded = tokens - len(self.answers)  # first tokens come from the prefill
            yield f"accept length: {decoded / rounds:.2f}"
