"""A model as one device sees it."""

from dataclasses import dataclass

from checkpoints_convert import ModelConfig
from offload import KVLayout
from pallas_kernels.runtime import Devices


@dataclass(frozen=True)
class ShardedConfig:
    """Sizes here are each device's share. What does not divide evenly is padded with weights of zero."""

    config: ModelConfig
    devices: Devices
    dtype: str
    max_context: int

    @property
    def kv_copies(self) -> int:
        """With more devices than KV heads, several hold the same head and split its queries."""
        return max(1, self.devices.count // self.config.kv_heads)

    @property
    def kv_heads(self) -> int:
        return self._share(self.config.kv_heads * self.kv_copies)

    @property
    def group(self) -> int:
        return -(-self.config.query_heads // (self.config.kv_heads * self.kv_copies))

    @property
    def intermediate_size(self) -> int:
        return self._share(self.config.intermediate_size)

    @property
    def vocab_size(self) -> int:
        return self._share(self.config.vocab_size)

    @property
    def rows_per_node(self) -> int:
        """In a decoding round: the main stream, and any speculative ones."""
        return 1 + (self.config.streams.count if self.config.streams else 0)

    def kv_layout(self, chunk_tokens: int) -> KVLayout:
        return KVLayout(self.devices, self.config.layers, self.kv_heads, self.config.head_dim, self.dtype, chunk_tokens)

    def _share(self, size: int) -> int:
        return -(-size // self.devices.count)
