"""Learns how many tokens a round of each width commits."""

from collections.abc import Sequence

MEMORY = 0.98  # weight of the past in the counts

Offer = tuple[int, Sequence[int]]  # the width that a request was allowed, and its accepted nodes


class Acceptance:
    """How often each node of a proposal is accepted, against the node before it.

    Drafters list their likeliest nodes first, so a narrower proposal is the start of a wider one, chain or tree.
    """

    def __init__(self, nodes: int, accepted: float, tried: float) -> None:
        """It starts from `accepted` of `tried`, a hope that fades like any other evidence."""
        self._tried = [tried] + [0.0] * nodes
        self._accepted = [accepted] + [0.0] * nodes
        self._excess = self._variance = 0.0  # of recent acceptances over those expected

    def record(self, offers: Sequence[Offer]) -> None:
        tried = [node for width, path in offers for node in path if node < width - 1]
        accepted = [node - 1 for _, path in offers for node in path[1:]]
        rate = min(max(self._overall(), 0.05), 0.95)
        self._excess = 0.8 * self._excess + len(accepted) - self._overall() * len(tried)
        self._variance = 0.8**2 * self._variance + rate * (1 - rate) * len(tried)
        memory = MEMORY if sum(self._tried) > 2 else 1.0
        if self._excess**2 > 12 * self._variance + 1:  # more than chance explains: the text has changed
            memory = 4 / max(sum(self._tried), 4)
            self._excess = self._variance = 0.0
        for counts, nodes in ((self._tried, tried), (self._accepted, accepted)):
            counts[:] = [count * memory for count in counts]
            for node in nodes:
                counts[node] += 1

    def tokens(self, width: int) -> float:
        """Expected from one request's round. A node with few trials leans on the rate of all nodes."""
        overall = self._overall()
        reach = total = 1.0
        for tried, accepted in zip(self._tried[: width - 1], self._accepted, strict=False):
            reach *= (accepted + 8 * overall) / (tried + 8)
            total += reach
        return total

    def _overall(self) -> float:
        return min(sum(self._accepted) / sum(self._tried), 1.0)
