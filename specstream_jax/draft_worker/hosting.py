"""Makes a draft worker of a loaded model, alone in its process or beside a server's own engine."""

import logging

from specstream_jax.api.llm_engine import LLMEngine
from specstream_jax.core.options import Options
from specstream_jax.draft_worker.spectre import FairShare
from specstream_jax.draft_worker.transport import Endpoint
from specstream_jax.draft_worker.worker import DraftWorker
from specstream_jax.drafting.chains import Chains
from specstream_jax.engine.assembly import draft_runner
from specstream_jax.executor.sampler import Sampler
from specstream_jax.executor.shapes import RunnerShape
from specstream_jax.models import Weights
from specstream_jax.text import Tokenizer

_IDLE_SECONDS = 0.005  # the most that a server's own request waits while the engine's thread listens for targets

_log = logging.getLogger("specstream")


def draft_worker(
    options: Options, shape: RunnerShape, weights: Weights, tokenizer: Tokenizer | None, address: str
) -> DraftWorker:
    """It listens only once it has compiled everything, since a target would time out meanwhile."""
    chains = Chains(draft_runner(options, shape, weights), Sampler(shape.model.devices, shape.model.config.vocab_size))
    for program in chains.programs():
        program.compile()
    vocabulary = tokenizer.tokens if tokenizer else {}
    return DraftWorker(chains, vocabulary, Endpoint(address, options.draft_key, listen=True))


class SideJob:
    """Drafting for remote targets on the thread of a server's engine."""

    def __init__(self, llm_engine: LLMEngine, address: str) -> None:
        """It shares the engine's weights, and has KV of its own."""
        assert llm_engine.plan.draft
        llm_engine.engine.warm_up()  # before it listens, since the thread will not answer while it compiles
        weights, tokenizer = llm_engine.engine.runner.weights, llm_engine.requests.tokenizer
        self.worker = draft_worker(llm_engine.options, llm_engine.plan.draft, weights, tokenizer, address)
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
