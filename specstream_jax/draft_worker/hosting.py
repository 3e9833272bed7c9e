"""Makes a draft worker of a loaded model, alone in its process or beside a server's own engine."""

from pallas_kernels.runtime import compile_together
from specstream_jax.core.options import Options
from specstream_jax.draft_worker.chains import Chains
from specstream_jax.draft_worker.transport import Endpoint, is_local
from specstream_jax.draft_worker.worker import DraftWorker
from specstream_jax.engine.assembly import draft_model
from specstream_jax.executor import ExecutorShape, catalogue
from specstream_jax.models import Weights
from specstream_jax.text import Tokenizer


def check_listening(address: str, key_file: str | None, has_api_key: bool) -> None:
    """For a server, before its weights load. Whoever connects can run the model, so that needs a lock of its own."""
    if key_file is None and (has_api_key or not is_local(address)):
        who = "Those who lack the API key" if has_api_key else "Other machines"
        raise ValueError(
            f"{who} could use this model through draft_listen={address}. Set draft_key to a secret file, here and on "
            "each target. To make one: head -c 32 /dev/urandom > draft.key"
        )
    Endpoint(address, key_file, listen=True).close()  # a bad key file or a taken port fails now


def draft_worker(
    options: Options,
    shape: ExecutorShape,
    weights: Weights,
    tokenizer: Tokenizer | None,
    address: str,
    snapshots: int = 0,
) -> DraftWorker:
    """It listens only once it has compiled everything, since a target would time out meanwhile."""
    model = draft_model(options, shape, weights, snapshots=snapshots)
    list(compile_together(catalogue.resident_programs(shape, model.executor.vocab_size)))
    vocabulary = tokenizer.tokens if tokenizer else {}
    return DraftWorker(Chains(model), vocabulary, Endpoint(address, options.draft_key, listen=True))
