"""The loads that the engine and transformers are both timed on."""

from typing import Any, NamedTuple

from scripts.gpu_parts import configs
from specstream_jax.diagnostics.findings import Finding


class Load(NamedTuple):
    name: str
    requests: int
    prompt_tokens: int


class Setting(NamedTuple):
    config: configs.Config
    loads: tuple[Load, Load, Load]
    rounds: int  # of decoding, that are timed


def setting(on_gpu: bool) -> Setting:
    if on_gpu:
        return Setting(configs.QWEN3_8B, (Load("alone", 1, 512), Load("long", 1, 32768), Load("batch", 32, 1024)), 64)
    return Setting(configs.SMALL, (Load("alone", 1, 8), Load("long", 1, 96), Load("batch", 3, 16)), 4)


def hybrid_setting(on_gpu: bool) -> Setting:
    """The same loads on an eighth of Qwen3.6-27B: 8 of its layers, and as much of its vocabulary."""
    config = configs.QWEN3_6_27B | {"num_hidden_layers": 8, "vocab_size": 31040} if on_gpu else configs.SMALL_HYBRID
    return setting(on_gpu)._replace(config=config)


def report(subject: str, load: Load, prefill_seconds: float, round_seconds: float, **more: Any) -> Finding:
    prefill, decode = load.requests * load.prompt_tokens / prefill_seconds, load.requests / round_seconds
    figures = {"subject": subject, "load": load.name, "prefill_tokens_per_s": prefill, "decode_tokens_per_s": decode}
    detail = f"prefill {prefill:,.0f} tokens/s, decoding {decode:,.1f} tokens/s"
    return Finding(title(subject, load), "ok", detail, figures=figures | more)


def title(subject: str, load: Load) -> str:
    return f"{subject}, {load.requests} x {load.prompt_tokens} tokens"
