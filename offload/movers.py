"""The programs that move KV into and out of the pool. All but offloading work on one layer."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Shaped

from offload.layout import KVLayout, write_tokens
from offload.quantised_copies import SINK_TOKENS
from pallas_kernels import quantised_kv
from pallas_kernels.runtime import Program, Spec

Pool = Shaped[Array, "pages 2 kv_heads page_tokens head_dim"]
ChunkLayer = Shaped[Array, "chunk_pages 2 kv_heads page_tokens head_dim"]
Pages = Int[Array, "chunk_pages"]


class Offloading(NamedTuple):
    """How a chunk leaves the device."""

    layers: int = 1  # in one program
    # A program waits for its own copies, and the next waits for it. So to cross behind later programs, the chunk is
    # written to device memory and copied from there, which takes room for one.
    behind: bool = False


BY_LAYER = Offloading()


@functools.cache
def allocation_program(layout: KVLayout, pool_pages: int, frontier_pages: int) -> Program:
    specs = [layout.spec(pool_pages), layout.spec(frontier_pages)]

    def allocate() -> list[Pool]:
        return [jnp.zeros(spec.sharding.shard_shape(spec.shape), spec.dtype) for spec in specs]

    return Program("memory allocation", layout.devices, allocate, (), specs)


@functools.cache
def offload_program(layout: KVLayout, pool_pages: int, offloading: Offloading) -> Program:
    def offload(pools: list[Pool], pages: Pages) -> tuple[list[Array], Array | None]:
        chunks = [_read_pages(pool, pages) for pool in pools]
        if not layout.packs:
            return chunks, None
        packed, fits = zip(*map(layout.packing.pack, chunks), strict=True)
        return list(packed), jnp.concatenate(fits).all(keepdims=True)

    flag = layout.devices.spec((1,), jnp.bool_, split=0) if layout.packs else None
    arguments = ([layout.spec(pool_pages)] * offloading.layers, _pages_spec(layout))
    layers = [layout.host_spec(host=not offloading.behind)] * offloading.layers
    return Program("offloading a chunk", layout.devices, offload, arguments, (layers, flag))


@functools.cache
def read_program(layout: KVLayout, pool_pages: int) -> Program:
    arguments = (layout.spec(pool_pages), _pages_spec(layout))
    return Program("reading a chunk", layout.devices, _read_pages, arguments, layout.spec(layout.chunk_pages))


@functools.cache
def write_program(layout: KVLayout, pool_pages: int) -> Program:
    def write(pool: Pool, pages: Pages, chunk: ChunkLayer) -> Pool:
        return pool.at[pages].set(chunk, unique_indices=True, mode="drop")

    pool = layout.spec(pool_pages)
    arguments = (pool, _pages_spec(layout), layout.spec(layout.chunk_pages))
    return Program("writing a chunk", layout.devices, write, arguments, pool, donate=(0,))


@functools.cache
def quantise_program(layout: KVLayout, pool_pages: int) -> Program:
    def quantise(pool: Pool, chunk: ChunkLayer, slots: Int[Array, "2*chunk_pages+1"]) -> Pool:
        code_slots, scale_slots, sink_slot = jnp.split(slots, [len(chunk), 2 * len(chunk)])
        tokens = jnp.arange(layout.chunk_tokens).reshape(-1, 1, 1, layout.page_tokens, 1)
        counted = (tokens >= SINK_TOKENS) | (sink_slot < 0)
        codes, scales = quantised_kv.encode(lax.bitcast_convert_type(chunk, layout.dtype), counted)
        sinks = chunk[:1, :, :, :SINK_TOKENS]
        targets = []
        rows = []
        for starts, part in ((code_slots, codes), (scale_slots, scales), (sink_slot, sinks)):
            targets.append((starts[:, None] + jnp.arange(part.shape[3])).ravel())
            bits = lax.bitcast_convert_type(part, quantised_kv.bits_dtype(pool.dtype))
            rows.append(lax.collapse(bits.transpose(0, 3, 1, 2, 4), 0, 2))
        return write_tokens(pool, jnp.concatenate(targets), jnp.concatenate(rows))

    pool = layout.spec(pool_pages)
    slots = layout.devices.spec((2 * layout.chunk_pages + 1,), jnp.int32)
    arguments = (pool, layout.spec(layout.chunk_pages), slots)
    return Program("4-bit copy", layout.devices, quantise, arguments, pool, donate=(0,))


def _pages_spec(layout: KVLayout) -> Spec:
    return layout.devices.spec((layout.chunk_pages,), jnp.int32)


def _read_pages(pool: Pool, pages: Pages) -> ChunkLayer:
    return pool.at[pages].get(mode="clip")
