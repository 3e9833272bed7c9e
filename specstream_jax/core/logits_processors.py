"""What a request changes in its logits before sampling."""

import copy
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Protocol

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
    repeated: bytes | bytearray | None = None  # a bit for each token that is in the text and has no entry


class LogitsProcessor(Protocol):
    def ready(self, tokens: Sequence[int], patient: bool) -> bool:
        """Before each round: False while it works on its edit after `tokens`. A `patient` round serves no one else."""

    def fault(self, tokens: Sequence[int]) -> str | None:
        """Why it allows no token after the committed `tokens`, with the remedy. None if it allows one."""

    def edit(self, tokens: Sequence[int], path: Sequence[int]) -> LogitsEdit:
        """At the node that `path` leads to from the committed `tokens`."""


class Penalties:
    """The bias, and what penalties need to know of the text. A node counts its ancestors, as if they were committed.

    A token has an entry if it is biased or counted. The others of a long text need only a bit each.
    """

    def __init__(self, params: SamplingParams, prompt: Sequence[int], suppressed: Collection[int] = ()) -> None:
        self._counts = bool(params.presence_penalty or params.frequency_penalty)
        self._repeats = params.repetition_penalty != 1
        bias = {**(params.logit_bias or {}), **dict.fromkeys(suppressed, -np.inf)}
        seen = set(prompt if self._repeats else ())
        self._row_of = {token: row for row, token in enumerate(bias)}
        self._entries = np.array([(token, token in seen, 0) for token in bias], np.int32).reshape(-1, 3)
        self._entries[:, 2] = np.array(list(bias.values()), np.float32).view(np.int32)
        marked = np.zeros(max(seen, default=0) + 1, bool)
        marked[list(seen - bias.keys())] = True
        self._bits = np.packbits(marked).tobytes()
        self._counted = len(prompt)

    def edit(self, tokens: Sequence[int], path: Sequence[int]) -> LogitsEdit:
        if not (self._counts or self._repeats):
            return LogitsEdit(self._entries)
        if len(tokens) > self._counted:
            self._entries, self._bits, new_rows = self._after(tokens[self._counted :])
            self._row_of = self._row_of | new_rows if new_rows else self._row_of
            self._counted = len(tokens)
        entries, bits, _ = self._after(path) if path else (self._entries, self._bits, None)
        return LogitsEdit(entries if len(entries) else None, None, bits if self._repeats else None)

    def fork(self) -> "Penalties":
        """For another choice of the same prompt. They share the tables, which are replaced and never changed."""
        return copy.copy(self)

    def ready(self, tokens: Sequence[int], patient: bool) -> bool:
        return True

    def fault(self, tokens: Sequence[int]) -> None:
        return None

    def _after(self, output: Sequence[int]) -> tuple[np.ndarray, Any, dict[int, int]]:
        """The entries and the bits with these tokens added, and the rows of the new entries."""
        listed = output if self._counts else [token for token in output if token in self._row_of]
        entries = self._entries
        new_rows: dict[int, int] = {}
        if listed:
            unseen = dict.fromkeys(token for token in listed if token not in self._row_of)
            new_rows = {token: row for row, token in enumerate(unseen, len(entries))}
            entries = np.concatenate([entries, np.array([(token, 0, 0) for token in unseen], np.int32).reshape(-1, 3)])
        for token in listed:
            row = new_rows[token] if token in new_rows else self._row_of[token]
            entries[row, 1] = max(entries[row, 1], 1) + 1
        if not self._repeats:
            return entries, self._bits, new_rows
        bits = bytearray(self._bits)
        for token in output:
            byte = token // 8
            bit = 128 >> token % 8
            if byte >= len(bits):
                bits += bytes(byte + 1 - len(bits))
            has_entry = self._counts or token in self._row_of
            bits[byte] = bits[byte] & ~bit if has_entry else bits[byte] | bit
        return entries, bits, new_rows


def why_no_token(processors: Sequence[LogitsProcessor], tokens: Sequence[int]) -> str | None:
    """As `fault`, of all of them together."""
    if fault := next(filter(None, (processor.fault(tokens) for processor in processors)), None):
        return fault
    edits = [processor.edit(tokens, ()) for processor in processors]
    entries = np.concatenate(
        [np.zeros((0, 3), np.int32), *(each.entries for each in edits if each.entries is not None)]
    )
    suppressed = entries[np.isneginf(entries.view(np.float32)[:, 2]), 0]
    masks = [edit.allowed for edit in edits if edit.allowed is not None]
    if masks and np.isin(np.flatnonzero(np.all(masks, axis=0)), suppressed).all():
        return (
            "response_format, structured_outputs or tool_choice needs a token that bad_words forbids or the model's "
            "generation_config.json suppresses, or must end before min_tokens. Change one of them."
        )
    return None


def logits_processors_for(
    params: SamplingParams, prompt: Sequence[int], suppressed: Collection[int] = ()
) -> list[Penalties]:
    changes = params.logit_bias or params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
    return [Penalties(params, prompt, suppressed)] if changes or suppressed else []
