"""Time launch settings and transfer batches at a model's shapes on this GPU, and store the winners for the engine."""

from absl import flags

from launch import flag_sets
from specstream_jax.core.options import Options

NO_GPU = (
    "There is nothing to tune: launch settings and transfer batches are a GPU's, and JAX runs on the CPU here. "
    "If this machine has a GPU, run `specstream doctor`."
)


def define_flags(values: flags.FlagValues) -> None:
    flag_sets.define_fields(values, Options)  # all of them, so that a deployment's flagfile serves here too


def run(values: flags.FlagValues) -> None:
    options = flag_sets.options(values)

    from specstream_jax.diagnostics.tuning.tuner import tune
    from specstream_jax.engine.runtime import start_jax

    if start_jax(options).platform != "gpu":
        print(NO_GPU)
        return
    for news in tune(options):
        print(news, end="\n\n", flush=True)
