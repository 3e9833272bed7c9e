"""transformers on the same loads, with its KV resident, and with its offloaded cache.

JAX's backend does not start in this process, so the two never load each other's CUDA libraries.
"""

import importlib.util
import statistics
import time
from collections.abc import Iterator
from typing import Any

from scripts.gpu_parts import configs, loads
from scripts.gpu_parts.goals import OFFLOADED, RESIDENT
from specstream_jax.diagnostics.findings import Finding, Skip
from specstream_jax.draft_worker.gpus import visible_gpus
from specstream_jax.engine import runtime

_ROUNDS = 9


def measure_transformers() -> Iterator[Finding]:
    for package in ("torch", "transformers"):
        if not importlib.util.find_spec(package):
            raise Skip(f"{package} is not installed")
    on_gpu = runtime.may_use_gpu() and bool(visible_gpus())
    import torch
    import transformers

    if on_gpu and not torch.cuda.is_available():
        raise Skip("this PyTorch cannot use the GPU")
    config, (alone, long, batch), _ = loads.setting(on_gpu)
    torch.set_grad_enabled(False)
    try:
        with torch.device("cuda" if on_gpu else "cpu"):
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.for_model(**config), dtype=torch.bfloat16, attn_implementation="sdpa"
            ).eval()
    except torch.OutOfMemoryError:
        raise Skip("the model does not fit this card") from None

    _time(model, alone, offloads=False)  # loads the kernels
    for subject, load in ((RESIDENT, alone), (RESIDENT, long), (OFFLOADED, long), (RESIDENT, batch)):
        if subject == OFFLOADED and not on_gpu:
            yield Finding(loads.title(subject, load), "skipped", "that cache needs a GPU")
            continue
        try:
            prefill_seconds, round_seconds = _time(model, load, offloads=subject == OFFLOADED)
        except torch.OutOfMemoryError:
            yield Finding(loads.title(subject, load), "skipped", "it does not fit this card")
            continue
        moved = {"cache_bytes_per_s": _cache_bytes(config, load) / round_seconds} if subject == OFFLOADED else {}
        yield loads.report(subject, load, prefill_seconds, round_seconds, **moved)


def _cache_bytes(config: configs.Config, load: loads.Load) -> int:
    """Keys and values in 16 bits, all of which an offloaded cache brings to the device in every round."""
    values = config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    return 2 * 2 * values * load.requests * load.prompt_tokens


def _time(model: Any, load: loads.Load, offloads: bool) -> tuple[float, float]:
    """The seconds of the prefill, and the median of some rounds. Each ends as the host reads its tokens."""
    import torch
    from transformers import DynamicCache

    cache = DynamicCache(config=model.config, offloading=offloads)
    tokens = torch.randint(model.config.vocab_size, (load.requests, load.prompt_tokens), device=model.device)
    seconds = []
    for _ in range(1 + _ROUNDS):
        start = time.perf_counter()
        tokens = model(tokens, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)
        tokens.tolist()
        seconds.append(time.perf_counter() - start)
    return seconds[0], statistics.median(seconds[1:])
