"""Chooses between a draft model's tree, for which the host waits at every step, and its chain, which has no wait."""

from dataclasses import dataclass, field

SECOND_LOOK = 16  # every so many rounds, the slower of the two is tried again
_MEMORY = 0.9

Level = tuple[int, int]  # rounds of one level cost about the same


@dataclass
class ChainOrTree:
    """Accepted tokens are too noisy to compare between rounds. But a tree shows what its chain would have got."""

    _tree_tokens: float = 21.0  # a hope of 5% more, which fades
    _chain_tokens: float = 20.0
    _seconds: dict[tuple[Level, bool], float] = field(default_factory=dict)  # of a round, by whether it was a chain
    _rounds: int = 0

    def wants_chain(self, level: Level) -> bool:
        self._rounds += 1
        tree = self._seconds.get((level, False))
        chain = self._seconds.get((level, True))
        if tree is None or chain is None:
            return tree is not None
        faster = chain / self._chain_tokens < tree / self._tree_tokens
        return faster != (self._rounds % SECOND_LOOK == 0)

    def record_seconds(self, level: Level, chain: bool, seconds: float) -> None:
        earlier = self._seconds.get((level, chain), seconds)
        self._seconds[level, chain] = (earlier + seconds) / 2

    def record_tree(self, tokens: int, by_its_chain: int) -> None:
        self._tree_tokens = _MEMORY * self._tree_tokens + tokens
        self._chain_tokens = _MEMORY * self._chain_tokens + by_its_chain
