"""The shapes and sizes of KV in every tier."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from offload.packing import Packing
from pallas_kernels.runtime import Devices, Spec

LARGEST_PAGE = 64  # tokens; a page is the kernel's step along the keys

Work = TypeVar("Work")


@dataclass(frozen=True)
class KVLayout:
    """Pool, frontier, chunks and staging are all arrays [pages, 2, kv_heads, page_tokens, head_dim], one a layer.

    Heads and bytes are those of one device.
    """

    devices: Devices
    layers: int
    kv_heads: int
    head_dim: int
    dtype: str
    chunk_tokens: int
    packs: bool = False  # offloaded chunks are packed, but for those that do not fit

    @functools.cached_property
    def page_tokens(self) -> int:
        return min(self.chunk_tokens, LARGEST_PAGE)

    @functools.cached_property
    def chunk_pages(self) -> int:
        return self.chunk_tokens // self.page_tokens

    @functools.cached_property
    def token_bytes(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_dim * jnp.dtype(self.dtype).itemsize

    @property
    def page_bytes(self) -> int:
        return self.page_tokens * self.token_bytes

    @property
    def chunk_bytes(self) -> int:
        return self.chunk_tokens * self.token_bytes

    @functools.cached_property
    def offloaded_bytes(self) -> int:
        """Of a chunk in host memory, unless it failed to pack."""
        return 2 * self.layers * self.packing.words if self.packs else self.chunk_bytes

    @property
    def packing(self) -> Packing:
        return Packing((self.chunk_pages, 2, self.kv_heads, self.page_tokens, self.head_dim), self.stored_dtype)

    @property
    def stored_dtype(self) -> Any:
        # XLA's CPU backend widens a whole array of 16-bit floats to update one row, so there KV is kept as its bits.
        narrow = jnp.dtype(self.dtype).itemsize == 2
        return jnp.uint16 if narrow and self.devices.platform == "cpu" else self.dtype

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def spec(self, pages: int, host: bool = False) -> Spec:
        shape = (pages, 2, self.kv_heads, self.page_tokens, self.head_dim)
        return self.devices.spec(shape, self.stored_dtype, split=2, host=host)

    @property
    def page_spec(self) -> Spec:
        """One page in host memory, with the layers along its first axis."""
        return self.spec(self.layers, host=True)

    def host_spec(self, host: bool = True) -> Spec:
        """One layer of an offloaded chunk, unless it failed to pack."""
        if self.packs:
            return self.devices.spec((self.packing.words,), jnp.uint16, split=0, host=host)
        return self.spec(self.chunk_pages, host=host)

    def is_raw(self, layer: Array) -> bool:
        """Whether it is of a chunk that failed to pack."""
        return self.packs and layer.ndim > 1

    def to_device(self, layer: Array) -> Shaped[Array, "chunk_pages 2 kv_heads page_tokens head_dim"]:
        """In a program: one DMA from host memory, and then any unpacking."""
        return self.to_device_beside([layer], ())[0][0]

    def to_device_beside(self, layers: Sequence[Array], work: Work) -> tuple[list[Array], Work]:
        """As `to_device`, in a program that computes `work` while the copies run. Use the `work` that comes back."""
        chunks: list[Array] = []
        for layer in layers:
            arrived = jax.device_put(layer, jax.memory.Space.Device)
            if arrived.ndim == 1:
                # Each chunk is unpacked after `work`, and while the next crosses. Left alone, XLA may unpack all at
                # once before the last kernels of `work`, which then wait for the link.
                arrived, chunks, work = lax.optimization_barrier((arrived, chunks, work))
                arrived = self.packing.unpack(arrived)
            chunks.append(arrived)
        return chunks, work


def read_tokens(
    pages: Shaped[Array, "pages 2 kv_heads page_tokens head_dim"], slots: Int[Array, "tokens"]
) -> Shaped[Array, "tokens 2 kv_heads head_dim"]:
    return pages.reshape(-1, pages.shape[-1]).at[_vectors(pages, slots)].get(mode="clip")


def write_tokens(
    pages: Shaped[Array, "pages 2 kv_heads page_tokens head_dim"],
    slots: Int[Array, "tokens"],
    kv: Float[Array, "tokens 2 kv_heads head_dim"],
) -> Shaped[Array, "pages 2 kv_heads page_tokens head_dim"]:
    """A slot is `page * page_tokens + offset`. Tokens whose slot is negative are dropped."""
    # Scattering along the first axis alone is what XLA does in place, with no transpose of the pool.
    flat = pages.reshape(-1, pages.shape[-1])
    vectors = jnp.where(slots[:, None, None] < 0, len(flat), _vectors(pages, slots))
    return flat.at[vectors].set(lax.bitcast_convert_type(kv, pages.dtype), mode="drop").reshape(pages.shape)


def _vectors(pages: Array, slots: Int[Array, "tokens"]) -> Int[Array, "tokens 2 kv_heads"]:
    page_tokens = pages.shape[3]
    planes = math.prod(pages.shape[1:3])
    page, offset = jnp.divmod(slots[:, None, None], page_tokens)
    return (page * planes + jnp.arange(planes).reshape(pages.shape[1:3])) * page_tokens + offset
