"""Drives an engine in this process, once all that it can run has been compiled."""

import time
from collections.abc import Sequence

from offload import Chunk
from specstream_jax.api.prompts import RequestMaker
from specstream_jax.bench.load import Exchange
from specstream_jax.core.request import Request
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.engine.engine import Engine

_WARM_UP_TOKENS = 15  # less than the smallest page, which is the least that the prefix cache keeps


class EngineClient:
    def __init__(self, engine: Engine, requests: Sequence[Request]) -> None:
        self._engine = engine
        self._requests = requests
        self._open: dict[Request, Exchange] = {}
        self.peak_host_kv_bytes = 0
        self.peak_draft_copy_bytes = 0

    def send(self, exchange: Exchange) -> None:
        request = self._requests[exchange.index]
        self._open[request] = exchange
        self._engine.add(request)

    def poll(self, timeout: float | None) -> list[Exchange]:
        if not self._open:
            time.sleep(timeout or 0)
            return []
        stepped = self._engine.step()
        now = time.perf_counter()
        stats = self._engine.stats()
        self.peak_host_kv_bytes = max(self.peak_host_kv_bytes, stats.host_kv_used_bytes)
        self.peak_draft_copy_bytes = max(self.peak_draft_copy_bytes, stats.draft_copy_bytes)
        ended = []
        for request in stepped:
            exchange = self._open[request]
            if request.output_length > exchange.output_tokens:
                exchange.deliveries.append(now)
                exchange.output_tokens = request.output_length
            if request.done:
                exchange.prompt_tokens = request.prompt_length
                exchange.cached_tokens = request.cached_tokens
                exchange.output = request.tokens[request.prompt_length :]
                exchange.ended = now
                exchange.error = str(request.error) if request.error else None
                ended.append(self._open.pop(request))
        return ended


def warm_up(engine: Engine, maker: RequestMaker, lengths: Sequence[int]) -> None:
    """Leaves the engine compiled for requests of these lengths at once, with nothing cached, counted or learned."""
    may_offload = engine.scheduler.cache.may_offload(lengths)
    engine.warm_up.now(offloading=may_offload)
    if may_offload:
        engine.executor.transfer_seconds([Chunk(b"")])  # the first question measures the link
    max_tokens = min(_WARM_UP_TOKENS, maker.max_context) - 1
    engine.add(maker.make([0], SamplingParams(max_tokens=max_tokens, ignore_eos=True, seed=0)))
    while engine.busy:
        engine.step()
    forget(engine)


def forget(engine: Engine) -> None:
    """All that an idle engine has counted or learned."""
    engine.widths.forget()
    engine.drafter.forget()
    engine.reset_stats()
