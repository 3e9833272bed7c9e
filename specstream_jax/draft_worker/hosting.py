"""Makes a draft worker of a loaded model, alone in its process or beside a server's own engine."""

from pallas_kernels.runtime import compile_together
from specstream_jax.core.options import Options
from specstream_jax.draft_worker.chains import Chains
from specstream_jax.draft_worker.transport import Endpoint
from specstream_jax.draft_worker.worker import DraftWorker
from specstream_jax.engine.assembly import draft_model
from specstream_jax.executor import ExecutorShape, catalogue
from specstream_jax.models import Weights
from specstream_jax.text import Tokenizer


def draft_worker(
    options: Options, shape: ExecutorShape, weights: Weights, tokenizer: Tokenizer | None, address: str
) -> DraftWorker:
    """It listens only once it has compiled everything, since a target would time out meanwhile."""
    model = draft_model(options, shape, weights)
    list(compile_together(catalogue.resident_programs(shape, model.executor.vocab_size)))
    vocabulary = tokenizer.tokens if tokenizer else {}
    return DraftWorker(Chains(model), vocabulary, Endpoint(address, options.draft_key, listen=True))
