"""The host's side of a round's end: which rows are sampled, which may be committed, and which were accepted."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from specstream_jax.core.batch import Accepted, Entry
from specstream_jax.core.proposal import Node, accept, deferred
from specstream_jax.core.request import Request, SampledToken
from specstream_jax.executor.commit import Drafts, Moves
from specstream_jax.executor.forward import Kept
from specstream_jax.executor.metadata import PassPlan
from specstream_jax.executor.sampler import Nodes

_ROOT = (0,)


class Verification:
    """Each entry's tree is its known tokens and then its proposal. Those before the proposal's root are its stem."""

    def __init__(self, entries: Sequence[Entry], plan: PassPlan, kept: Kept) -> None:
        self._entries = entries
        self._plan = plan
        self.kept = kept
        forest = kept.forest
        self._stems = np.array([len(entry.known) for entry in entries]) - 1
        wanted = np.array([entry.logits != "none" for entry in entries])
        self._past_stem = forest.nodes - self._stems[forest.owners]
        self._is_sampled = (self._past_stem >= 0) & wanted[forest.owners]
        self._counts = (forest.sizes - self._stems) * wanted  # of each entry's sampled tokens
        self.sampled_rows = kept.rows[self._is_sampled]

    def nodes(self) -> Nodes:
        forest = self.kept.forest
        owners = forest.owners[self._is_sampled]
        positions = self._plan.lengths[owners] + forest.depths[self._is_sampled] + 1
        return Nodes([entry.request for entry in self._entries], owners, positions, self._listed_nodes)

    def moves(self) -> Moves:
        forest = self.kept.forest
        slots = self._plan.pool_slots(forest.owners, forest.depths)
        drafts = Drafts.of(forest, self._past_stem > 0, sampled_index=self._is_sampled.cumsum() - 1)
        return Moves(self.kept.rows, slots, forest.firsts[forest.owners] + forest.enter, drafts)

    def draft_samples(self) -> Int[np.ndarray, "nodes"]:
        """Of each draft, the index of the token that is sampled at it. Negative for the known tokens."""
        return np.where(self._past_stem > 0, self._is_sampled.cumsum() - 1, -1)

    def first_rows(self) -> list[int]:
        return self.kept.rows[self.kept.forest.firsts].tolist()

    def next_tokens(self) -> dict[Request, int]:
        """Deferred, for each request that is sampled. Only for a round with no drafts."""
        requests = [entry.request for entry in self._entries if entry.logits != "none"]
        return dict(zip(requests, deferred(np.arange(len(requests))).tolist(), strict=True))

    def accepted(self, sampled: list[SampledToken], deferred_values: Sequence[int]) -> list[Accepted]:
        """The device has come to the same paths, and committed them."""
        proposals = self.kept.proposals
        accepted = []
        end = 0
        for index, count in enumerate(self._counts.tolist()):
            own = sampled[end : end + count]
            end += count
            if count < 2:
                accepted.append(Accepted(_ROOT, own))
                continue
            proposal = proposals[index].resolved(deferred_values) if deferred_values else proposals[index]
            path = accept(proposal, [each.token for each in own])
            accepted.append(Accepted(path, [own[node] for node in path]))
        return accepted if self.kept.streams is None else list(map(self._with_streams, range(len(accepted)), accepted))

    def _with_streams(self, index: int, accepted: Accepted) -> Accepted:
        forest, rows, _, streams = self.kept
        assert streams is not None
        last = forest.firsts[index] + self._stems[index] + accepted.path[-1]
        return accepted._replace(stream_rows=range(rows[last] + 1, rows[last] + 1 + streams[last]))

    def _listed_nodes(self) -> list[Node]:
        nodes = []
        for index, count in enumerate(self._counts.tolist()):
            request, history, known, *_ = self._entries[index]
            if count > 1:
                nodes += [Node(request, path) for path in self.kept.proposals[index].paths()]
            elif count:  # in a round ahead, the request has yet to take its known token
                nodes.append(Node(request, known[len(request.tokens) - history.length :]))
        return nodes
