"""A model to call and differentiate, outside any engine."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from specstream_jax.core.cuda_notices import import_jax_quietly
from specstream_jax.core.options import Options

if TYPE_CHECKING:
    from specstream_jax.models.language_model import LanguageModel


def load_model(
    model: str | os.PathLike[str],
    dtype: Any = "auto",
    *,
    revision: str | None = None,
    quantization: str | None = None,
    max_context: int | None = None,
    rope_scaling: Mapping[str, Any] | None = None,
) -> "LanguageModel":
    """Any model that `LLM` runs, as a Flax NNX module on the first device. The arguments are those of `LLM`.

        model = load_model("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
        logits, hidden = model([[1, 2, 3]], hidden_states=True)

    Pass the model to a function under `jax.jit` as an argument, or its weights become constants of the program.
    """
    import_jax_quietly()
    from checkpoints_convert import open_checkpoint, quantise
    from pallas_kernels.runtime import Devices
    from specstream_jax.engine import runtime
    from specstream_jax.engine.assembly import sharded_configs
    from specstream_jax.models import load_weights
    from specstream_jax.models.language_model import LanguageModel

    options = Options.from_keywords(
        model=model,
        dtype=getattr(dtype, "__name__", None) or getattr(dtype, "name", dtype),  # jnp.float32, or an array's dtype
        revision=revision,
        quantization=quantization,
        max_context=max_context,
        rope_scaling=rope_scaling,
        drafter="none",
        attention_backend="xla",  # for quantised matrices: the kernels' unused tiles could spoil a gradient
    )
    plain = open_checkpoint(options.model, options.revision, options.rope_scaling)
    checkpoint = quantise(plain, options.quantization)
    if not runtime.jax_has_started():  # so that an LLM can follow in this process
        runtime.start_jax(options)
    sharded, _ = sharded_configs(options, checkpoint.config, None, Devices.first(1))
    with runtime.explaining_memory("the model's size with dtype or quantization"):
        return LanguageModel(sharded, load_weights(sharded, checkpoint, "the model"))
