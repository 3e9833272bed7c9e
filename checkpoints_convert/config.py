"""What a checkpoint says about its model, in terms that no family owns."""

import itertools
from dataclasses import dataclass, replace
from typing import Literal, Self

import ml_dtypes
import numpy as np

from checkpoints_convert.quantised.scheme import Scheme, Schemes

DTYPES: dict[str, np.dtype] = {
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
}

LayerKind = Literal["attention", "delta_net"]


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding. Each kind reads only its own fields."""

    theta: float
    kind: Literal["default", "linear", "dynamic", "yarn", "llama3"] = "default"
    factor: float = 1.0
    original_length: int = 0  # the length trained on, before scaling: dynamic, yarn, llama3
    attention_factor: float = 1.0  # yarn: multiplies cos and sin
    beta_fast: float = 32.0  # yarn
    beta_slow: float = 1.0  # yarn
    truncate: bool = True  # yarn
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0  # llama3


@dataclass(frozen=True)
class Experts:
    """A mixture of experts in place of every layer's MLP."""

    count: int
    per_token: int
    normalize: bool  # whether the chosen experts' weights are rescaled to sum to one
    shared_size: int = 0  # the width of an expert that every token uses, weighted by a sigmoid of its own


@dataclass(frozen=True)
class DeltaNet:
    """The sizes of a Gated DeltaNet layer, which keeps a state of [key_dim, value_dim] for each value head."""

    key_heads: int
    value_heads: int  # a multiple of key_heads: neighbours share a key head
    key_dim: int
    value_dim: int
    conv_size: int  # tokens, the current one included

    @property
    def channels(self) -> int:
        """Of the convolution: all queries, then all keys, then all values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class Multipliers:
    """Granite's constant factors."""

    embedding: float = 1.0
    residual: float = 1.0  # on the output of each attention and MLP, before it is added
    attention: float | None = None  # on the scores, in place of head_dim ** -0.5
    logits: float = 1.0


@dataclass(frozen=True)
class Streams:
    """Speculative streams (Bhendawade et al., 2024): rows in the top layers that predict tokens after the next."""

    count: int  # the paper's gamma
    layers: int  # the paper's Ns
    rank: int  # of the adapters that act on the streams alone
    exit_rank: int  # of the early-exit adapter, which prunes
    main_rank: int = 0  # of adapters on every row of every layer; with none, the model's output is unchanged


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int  # of one expert, where there are experts
    layers: int
    query_heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rope: Rope
    context_length: int  # the default for max_context
    dtype: str  # "bfloat16", "float16" or "float32"
    tied_embeddings: bool = False
    qk_norm: bool = False
    qkv_bias: bool = False
    experts: Experts | None = None
    streams: Streams | None = None  # where they draft
    schemes: Schemes | None = None  # where any matrix is quantised
    layer_pattern: tuple[LayerKind, ...] = ("attention",)  # repeats from the first layer to the last
    delta_net: DeltaNet | None = None
    rotary_share: float = 1.0  # of each head's dimensions
    layers_without_rope: frozenset[int] = frozenset()
    gated_attention: bool = False  # whether sigmoid(q_gate x) multiplies the attention's output
    zero_centred_norms: bool = False  # whether every norm but delta_norm multiplies by 1 + w
    multipliers: Multipliers = Multipliers()
    has_mtp: bool = False  # whether there is a multi-token-prediction head

    @property
    def layer_kinds(self) -> tuple[LayerKind, ...]:
        return tuple(itertools.islice(itertools.cycle(self.layer_pattern), self.layers))

    @property
    def kv_layers(self) -> int:
        return self.layer_kinds.count("attention")

    @property
    def recurrent_layers(self) -> int:
        return self.layer_kinds.count("delta_net")

    @property
    def blocks(self) -> tuple[range, ...]:
        """Each attention layer, with the recurrent layers before it."""
        ends = [index + 1 for index, kind in enumerate(self.layer_kinds) if kind == "attention"]
        return tuple(itertools.starmap(range, itertools.pairwise([0, *ends])))

    @property
    def rotary_dim(self) -> int:
        """The first so many dimensions of a head rotate, as a whole head of that size would."""
        return int(self.head_dim * self.rotary_share)

    @property
    def attention_scale(self) -> float:
        return self.multipliers.attention or self.head_dim**-0.5

    def mtp_config(self) -> Self:
        """The MTP head as a model of one attention layer, with this model's embedding and head."""
        if not self.has_mtp:
            raise ValueError("The model has no MTP head.")
        return replace(
            self,
            layers=1,
            layer_pattern=("attention",),
            delta_net=None,
            has_mtp=False,
            streams=None,
            schemes=Schemes.of(self.shared_schemes(), [self.mtp_schemes()]),
        )

    def shared_schemes(self) -> dict[str, Scheme]:
        """Of the embedding and the head, where they are quantised."""
        return dict(self.schemes.shared) if self.schemes else {}

    def layer_schemes(self, index: int) -> dict[str, Scheme]:
        """Of those matrices of a layer that are quantised."""
        return dict(self.schemes.layers[index]) if self.schemes else {}

    def mtp_schemes(self) -> dict[str, Scheme]:
        return dict(self.schemes.mtp) if self.schemes else {}

    @property
    def longest_context(self) -> int:
        """The largest max_context. Dynamic NTK reaches past the default, at the price of a changed base."""
        if self.rope.kind == "dynamic":
            return int(self.rope.factor * self.rope.original_length)
        return self.context_length
