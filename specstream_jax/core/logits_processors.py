"""What a request changes in its logits before sampling."""

import copy
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Int

from specstream_jax.core.sampling_params import SamplingParams


class ConstraintError(ValueError):
    """What the request itself asked for left no token to go on with."""


class LogitsEdit(NamedTuple):
    """For one node. It is sparse, since it crosses the link that the history needs."""

    # Token id; its uses, 0 if unseen and else 1 more than its count in the output; and the bits of its bias.
    entries: Int[np.ndarray, "entries 3"] | None = None
    allowed: Bool[np.ndarray, "vocab"] | None = None


class LogitsProcessor(Protocol):
    def fault(self, tokens: Sequence[int]) -> str | None:
        """Why it allows no token after the committed `tokens`, with the remedy. None if it allows one."""

    def edit(self, tokens: Sequence[int], path: Sequence[int]) -> LogitsEdit:
        """At the node that `path` leads to from the committed `tokens`."""


class Penalties:
    """The bias, and the counts that penalties need. A node counts its ancestors, as if they were committed."""

    def __init__(self, params: SamplingParams, prompt: Sequence[int], suppressed: Collection[int] = ()) -> None:
        self._counts = bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)
        bias = {**(params.logit_bias or {}), **dict.fromkeys(suppressed, -np.inf)}
        seen = set(prompt if params.repetition_penalty != 1 else ())
        self._row_of = {token: row for row, token in enumerate(seen.union(bias))}
        self._entries = np.array([(token, token in seen, 0) for token in self._row_of], np.int32).reshape(-1, 3)
        self._entries[:, 2] = np.array([bias.get(token, 0) for token in self._row_of], np.float32).view(np.int32)
        self._counted = len(prompt)

    def edit(self, tokens: Sequence[int], path: Sequence[int]) -> LogitsEdit:
        if not self._counts:
            return LogitsEdit(self._entries)
        if len(tokens) > self._counted:
            self._entries, new_rows = self._count(tokens[self._counted :])
            self._row_of = self._row_of | new_rows if new_rows else self._row_of
            self._counted = len(tokens)
        return LogitsEdit(self._count(path)[0])

    def fork(self) -> "Penalties":
        """For another choice of the same prompt. They share the tables, which are replaced and never changed."""
        return copy.copy(self)

    def fault(self, tokens: Sequence[int]) -> None:
        return None

    def _count(self, output: Sequence[int]) -> tuple[np.ndarray, dict[int, int]]:
        unseen = dict.fromkeys(token for token in output if token not in self._row_of)
        new_rows = {token: row for row, token in enumerate(unseen, len(self._entries))}
        entries = np.concatenate(
            [self._entries, np.array([(token, 0, 0) for token in unseen], np.int32).reshape(-1, 3)]
        )
        for token in output:
            row = new_rows[token] if token in new_rows else self._row_of[token]
            entries[row, 1] = max(entries[row, 1], 1) + 1
        return entries, new_rows


def logits_processors_for(
    params: SamplingParams, prompt: Sequence[int], suppressed: Collection[int] = ()
) -> list[Penalties]:
    changes = params.logit_bias or params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
    return [Penalties(params, prompt, suppressed)] if changes or suppressed else []
