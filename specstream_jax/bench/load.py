"""Sends requests on a schedule, under a concurrency limit. The engine and a server get the same treatment."""

import itertools
import random
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from specstream_jax.core.progress import report_progress


@dataclass
class Exchange:
    """One request, as its sender saw it. Times are `time.perf_counter`'s."""

    index: int  # in the workload
    sent: float
    deliveries: list[float] = field(default_factory=list)  # when output came; the first holds one token
    ended: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    output: Sequence[Any] = ()  # token ids, or from a server, text
    error: str | None = None
    held: bool = False  # the first delivery was a whole tool call, so it held many tokens


class Client(Protocol):
    def send(self, exchange: Exchange) -> None:
        """Starts the request, and fills in the exchange as output comes."""

    def poll(self, timeout: float | None) -> list[Exchange]:
        """Those that have ended, after working for one round or waiting for at most `timeout` seconds."""


def arrival_times(count: int, rate: float | None, seed: int) -> list[float]:
    """In seconds from the first: a Poisson process, or all at once."""
    draw = random.Random(seed)
    return list(itertools.accumulate((draw.expovariate(rate) if rate else 0.0 for _ in range(count - 1)), initial=0.0))


def drive(client: Client, arrivals: Sequence[float], limit: int | None) -> list[Exchange]:
    """A request's clock starts once it has both arrived and a place, even if the client is too busy to notice."""
    start, exchanges, ended = time.perf_counter(), list[Exchange](), 0
    due = deque(start + arrival for arrival in arrivals)
    places = deque([start] * min(limit or len(due), len(due)))  # since when each has been free
    while ended < len(arrivals):
        while due and places and due[0] <= time.perf_counter():
            exchanges.append(Exchange(len(exchanges), max(due.popleft(), places.popleft())))
            client.send(exchanges[-1])
        for exchange in client.poll(max(0.0, due[0] - time.perf_counter()) if due and places else None):
            places.append(exchange.ended)
            ended += 1
            report_progress("Measuring", ended, len(arrivals), "request")
    return exchanges
