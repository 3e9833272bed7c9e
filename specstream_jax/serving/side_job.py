"""Drafting for remote targets, on the thread of a server's engine."""

import logging

from specstream_jax.api.llm_engine import LLMEngine
from specstream_jax.draft_worker.hosting import draft_worker
from specstream_jax.draft_worker.spectre import FairShare

_IDLE_SECONDS = 0.005  # the most that a server's own request waits while the engine's thread listens for targets

_log = logging.getLogger("specstream")


class SideJob:
    def __init__(self, llm_engine: LLMEngine, address: str) -> None:
        """It shares the engine's weights, and has KV of its own."""
        assert llm_engine.plan.draft
        llm_engine.engine.warm_up.in_background()  # before it listens, since nothing answers meanwhile
        weights = llm_engine.engine.executor.weights
        tokenizer = llm_engine.requests.tokenizer
        snapshots = llm_engine.plan.draft_tiering.snapshots
        self.worker = draft_worker(llm_engine.options, llm_engine.plan.draft, weights, tokenizer, address, snapshots)
        self._share = FairShare()
        _log.info("Drafting for targets at %s", self.worker.endpoint.address)

    def close(self) -> None:
        self.worker.close()

    def takes_turn(self, engine_busy: bool) -> bool:
        """Runs a draft step if it is its turn. With nothing to do for anyone, it waits a moment for a target."""
        self.worker.receive(0 if engine_busy or self.worker.busy else _IDLE_SECONDS)
        if drafts := self._share.drafts_next(self.worker.busy, engine_busy):
            try:
                self.worker.work()
            except Exception:
                _log.exception("A draft step failed. Its targets start over, and this server's own users are unharmed")
                self.worker.recover()
        return drafts
