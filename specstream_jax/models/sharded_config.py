"""A model as one device sees it."""

import functools
import math
from dataclasses import asdict, dataclass, replace

from checkpoints_convert import DeltaNet, ModelConfig
from offload import KVLayout, StateLayout
from pallas_kernels.runtime import Devices
from specstream_jax.models.heads import HeadShare

_MOST_PADDING = 1 / 16  # of the MLP, to keep its groups whole. Past that, smaller groups take less memory
_SMALLEST_GROUP = 32


@dataclass(frozen=True)
class ShardedConfig:
    """Sizes here are each device's share. What does not divide evenly is padded with weights of zero."""

    config: ModelConfig
    devices: Devices
    dtype: str
    max_context: int
    backend_name: str = "auto"  # attention's, which also chooses the kernels that read quantised matrices
    host_embedding: bool = False  # whether the embedding table lies in host memory
    is_mtp_head: bool = False  # whether it drafts for a target whose embedding and head it borrows

    @functools.cached_property
    def kv_layers(self) -> int:
        """The number of blocks. A block is an attention layer with the recurrent layers just before it."""
        return self.config.kv_layers

    @functools.cached_property
    def recurrent_layers(self) -> int:
        return self.config.recurrent_layers

    @functools.cached_property
    def blocks(self) -> tuple[range, ...]:
        """For each block, the places of its recurrent layers among all the recurrent ones."""
        return tuple(range(layers[0] - block, layers[-1] - block) for block, layers in enumerate(self.config.blocks))

    @functools.cached_property
    def forms(self) -> tuple[int, ...]:
        """For each block, a number from 0. Blocks of one form have the same specs and code, and so share programs."""
        config = self.config
        layers = [(kind, *config.layer_schemes(index).items()) for index, kind in enumerate(config.layer_kinds)]
        blocks = [tuple(layers[index] for index in block) for block in config.blocks]
        numbers: dict[object, int] = {}
        return tuple(numbers.setdefault(block, len(numbers)) for block in blocks)

    @functools.cached_property
    def is_uniform(self) -> bool:
        return not any(self.forms)

    @functools.cached_property
    def attention_heads(self) -> HeadShare:
        return HeadShare(self.config.kv_heads, self.config.query_heads, self.devices.count)

    @property
    def kv_heads(self) -> int:
        return self.attention_heads.leaders

    @property
    def group(self) -> int:
        return self.attention_heads.group

    @property
    def delta_net_heads(self) -> HeadShare:
        assert self.config.delta_net
        return HeadShare(self.config.delta_net.key_heads, self.config.delta_net.value_heads, self.devices.count)

    @functools.cached_property
    def delta_net(self) -> DeltaNet | None:
        if not self.config.delta_net or not self.recurrent_layers:
            return None
        heads = self.delta_net_heads
        return replace(self.config.delta_net, key_heads=heads.leaders, value_heads=heads.leaders * heads.group)

    @functools.cached_property
    def intermediate_size(self) -> int:
        return self._share_of_inputs("down", self.config.intermediate_size)

    @functools.cached_property
    def shared_expert_size(self) -> int:
        return self._share_of_inputs("shared_down", self.config.experts.shared_size if self.config.experts else 0)

    @property
    def vocab_size(self) -> int:
        return self.share(self.config.vocab_size)

    @property
    def rows_per_node(self) -> int:
        """In a decoding round: the main stream, and any speculative ones."""
        return 1 + (self.config.streams.count if self.config.streams else 0)

    def kv_layout(self, chunk_tokens: int) -> KVLayout:
        return KVLayout(self.devices, self.kv_layers, self.kv_heads, self.config.head_dim, self.dtype, chunk_tokens)

    @functools.cached_property
    def state_layout(self) -> StateLayout | None:
        if not self.delta_net:
            return None
        return StateLayout(self.devices, self.recurrent_layers, **asdict(self.delta_net), dtype=self.dtype)

    def share(self, size: int) -> int:
        return -(-size // self.devices.count)

    def _share_of_inputs(self, matrix: str, inputs: int) -> int:
        """A quantised matrix is cut between its groups."""
        share = self.share(inputs)
        if self.devices.count == 1:
            return share
        schemes = (self.config.layer_schemes(layer).get(matrix) for layer in range(self.config.layers))
        spans = [scheme.super_group or scheme.group for scheme in schemes if scheme and not scheme.reordered]
        span = math.lcm(*(span for span in spans if span < inputs))
        if -share % span > _MOST_PADDING * share:
            span = math.gcd(span, _SMALLEST_GROUP)
        return share + -share % span
