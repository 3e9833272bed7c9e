"""Times work that a device does after the call has returned."""

import time
from collections.abc import Callable
from typing import Any

_SAMPLES, _SAMPLE_SECONDS, _MOST_CALLS = 3, 0.1, 200


def seconds_per_call(call: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """The best of a few runs of calls back to back, so that the wait at the end counts for little."""

    def sample(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            call()
        wait(call())
        return (time.perf_counter() - start) / calls

    sample(1)  # compiles
    calls = max(1, min(_MOST_CALLS, int(_SAMPLE_SECONDS / sample(1))))
    return min(sample(calls) for _ in range(_SAMPLES))
