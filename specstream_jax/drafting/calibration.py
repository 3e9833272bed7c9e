"""Turns a draft model's own confidence into the chance that the target agrees."""

from collections.abc import Mapping

_MEMORY = 0.99
_MOST_DOUBT = 1.5


class Calibration:
    """Scales the model's doubt by how often it has been wrong, against how often it expected to be."""

    def __init__(self) -> None:
        self._misses = 0.0  # trusted until its first miss
        self._expected = 0.5

    def chances(self, claimed: Mapping[int, float]) -> dict[int, float]:
        """`claimed` has the best token first, and so has the result."""
        if not claimed:
            return {}
        (best, confidence), *rest = claimed.items()
        scale = min(self._misses / self._expected, _MOST_DOUBT)
        if scale > 1:  # the runners-up are no likelier for the best one's being less so
            return {token: chance / (scale - (scale - 1) * confidence) for token, chance in claimed.items()}
        return {best: 1 - (1 - confidence) * scale} | {token: chance * scale for token, chance in rest}

    def record(self, claimed: Mapping[int, float], sampled: int) -> None:
        best, confidence = next(iter(claimed.items()))
        self._misses = _MEMORY * self._misses + (sampled != best)
        self._expected = max(_MEMORY * self._expected + 1 - confidence, 0.5)
