"""What a training reports, and keeps beside its streams."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

RECORD_VERSION = 1
_MARGIN = 0.02  # of accuracy over chance, which luck alone gives on a few held-out prompts
_USEFUL = 0.5  # an accuracy at which streams save rounds, however easy the text

Completions = Sequence[Sequence[int]]


@dataclass(frozen=True)
class TrainedStreams:
    """It can stand for its folder, as in `LLM(model, speculative_streams=trained)`."""

    path: Path
    parameters: int
    settings: Mapping[str, Any]
    # Of each step. None for one that release 0.1.0 took, before the training was resumed.
    losses: Sequence[float | None] = field(repr=False)
    # Of each evaluation on the held-out prompts: its step, and the accuracy of next_token, streams and early_exit.
    accuracy: Sequence[Mapping[str, Any]] = field(repr=False)
    chance: float  # the first stream's accuracy without any learning

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def learned_nothing(self) -> bool:
        """The first stream decides, since the others' tokens count only after its own."""
        return bool(self.accuracy[-1]["streams"][0] < min(self.chance + _MARGIN, _USEFUL))

    def record(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        del fields["path"]
        return {"format_version": RECORD_VERSION} | fields


def chance_of(learned: Completions, measured: Completions) -> float:
    """The better of two ways to guess the token after the next: the commonest one, or the next one again."""
    commonest = dict(Counter(token for completion in learned for token in completion[1:]).most_common(1))
    sites = [site for completion in measured for site in itertools.pairwise(completion)]
    by_count = sum(wanted in commonest for _, wanted in sites)
    by_echo = sum(wanted == following for following, wanted in sites)
    return max(by_count, by_echo) / max(len(sites), 1)
