"""The options of training. The flags of `train_streams` and their help come from here."""

from dataclasses import dataclass
from functools import partial

from specstream_jax.core import checks

MODES = ("lossless", "finetune")
# Those of an engine's options that training takes.
MODEL_OPTIONS = (
    "model",
    "revision",
    "tokenizer",
    "chat_template",
    "dtype",
    "max_context",
    "rope_scaling",
    "gpu_memory_utilization",
)


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    mode: str = checks.field(
        MODES[0],
        "lossless keeps the model's output as it is. finetune is the paper's: it also adapts the model to the pairs.",
        partial(checks.choice, choices=MODES),
    )
    steps: int | None = checks.field(
        None, "Of the optimiser. By default, enough for three passes over the pairs.", partial(checks.integer, low=1)
    )
    streams: int = checks.field(3, "How many tokens ahead to draft.", partial(checks.integer, low=1, high=7))
    stream_layers: int | None = checks.field(
        None, "The top layers in which streams run. By default a third.", partial(checks.integer, low=1)
    )
    own_completions: bool = checks.field(
        False, "Learn the model's own completions, even where the file has others.", checks.boolean
    )
    max_tokens: int = checks.field(128, "Most tokens of the model's own completions.", partial(checks.integer, low=2))
    batch_tokens: int | None = checks.field(
        None, "In a step, on all devices. By default 4096 a GPU, or 512 on a CPU.", partial(checks.integer, low=1)
    )
    learning_rate: float = checks.field(
        0.01, "At its peak, relative to the size of each weight.", partial(checks.number, low=0, high=1, above=True)
    )
    seed: int = checks.field(0, "Of the first weights and the order of the pairs.", partial(checks.integer, low=0))

    def __post_init__(self) -> None:
        checks.check_fields(self)
