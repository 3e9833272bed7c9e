"""The executor of a draft model."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxtyping import Array

from specstream_jax.core.batch import Entry
from specstream_jax.core.proposal import Proposal, deferred
from specstream_jax.core.request import Request
from specstream_jax.executor.commit import Moves, commit
from specstream_jax.executor.executor import DraftStep, Executor
from specstream_jax.executor.sampler import Nodes, Role


class DraftExecutor(Executor):
    """It keeps the KV of its own drafts once the target has accepted them."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._chained = self._sampler.nothing

    def holds(self, request: Request) -> bool:
        return request in self._frontier

    def chain(self, entries: Sequence[Entry], counts: Mapping[Request, int]) -> dict[Request, list[int]]:
        """So many drafts for each held entry, with no wait: each step's tokens go to the next on the device.

        They are deferred, and lie in `chained` until they are resolved. No request may have a logits processor.
        """
        drafts: dict[Request, list[int]] = {entry.request: [] for entry in entries}
        lengths = [min(counts[entry.request], entry.max_drafts + 1) for entry in entries]
        for index in range(max(lengths)):
            steps = []
            for entry, length in zip(entries, lengths, strict=True):
                if index < length:
                    steps.append(DraftStep(entry, Proposal.chain([entry.known[-1], *drafts[entry.request]]), wanted=1))
            earlier = self._chained
            tiles, nodes = self._draft_logits(steps, earlier)
            self._chained = self._sampler.sample(tiles, Nodes.of(nodes), Role.DRAFT, earlier)
            for place, step in enumerate(steps, earlier.size):
                drafts[step.entry.request].append(deferred(place))
        return drafts

    @property
    def chained(self) -> Array:
        return self._chained.tokens

    def resolve(self, values: Sequence[int]) -> None:
        """Takes the values of `chained`, which the target's round has read."""
        if self._chained.size:
            self._frontier.resolve(values)
            self._chained = self._sampler.nothing

    def keep(self, entries: Sequence[Entry]) -> None:
        """Commits as many of each entry's known tokens as the frontier has KV for, into reserved room."""
        rows: list[int] = []
        slots: list[int] = []
        paths = []
        for entry in entries:
            own = self._frontier.take(entry.request, entry.history, entry.known)
            rows += own
            slots += self.cache.next_slots(entry.history, len(own))
            paths.append(own)
        commit(self.shape, self._store, Moves(rows, slots, orders=[0] * len(rows)), self.chained, self.chained)
        self._recurrent.keep([entry.history for entry in entries], paths, self.chained)
        for entry, path in zip(entries, paths, strict=True):
            self.cache.grow(entry.history, len(path))

    def recover(self) -> None:
        self._chained = self._sampler.nothing
        super().recover()
