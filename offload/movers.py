"""The programs that move KV into and out of the pool. All but the commit work on one layer."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Shaped

from offload.layout import KVLayout, read_tokens, write_tokens
from offload.quantised_copies import SINK_TOKENS
from pallas_kernels import quantised_kv
from pallas_kernels.runtime import Program, Spec

Pool = Shaped[Array, "pages 2 kv_heads page_tokens head_dim"]
ChunkLayer = Shaped[Array, "chunk_pages 2 kv_heads page_tokens head_dim"]
Pages = Int[Array, "chunk_pages"]


@functools.cache
def allocation_program(layout: KVLayout, pool_pages: int, frontier_pages: int) -> Program:
    specs = [layout.spec(pool_pages), layout.spec(frontier_pages)]

    def allocate() -> list[Pool]:
        return [jnp.zeros(spec.sharding.shard_shape(spec.shape), spec.dtype) for spec in specs]

    return Program("memory allocation", layout.devices, allocate, (), specs)


@functools.cache
def commit_program(layout: KVLayout, pool_pages: int, frontier_pages: int, num_tokens: int) -> Program:
    def commit(pools: list[Pool], frontiers: list[Pool], moves: Int[Array, "2 num_tokens"]) -> list[Pool]:
        rows, slots = moves
        accepted = [read_tokens(frontier, rows) for frontier in frontiers]
        return [write_tokens(pool, slots, kv) for pool, kv in zip(pools, accepted, strict=True)]

    pools = [layout.spec(pool_pages)] * layout.layers
    frontiers = [layout.spec(frontier_pages)] * layout.layers
    moves = layout.devices.spec((2, num_tokens), jnp.int32)
    name = f"commit of {num_tokens} tokens"
    return Program(name, layout.devices, commit, (pools, frontiers, moves), pools, donate=(0,))


@functools.cache
def offload_program(layout: KVLayout, pool_pages: int) -> Program:
    def offload(pool: Pool, pages: Pages) -> tuple[Array, Array | None]:
        chunk = _read_pages(pool, pages)
        return layout.packing.pack(chunk) if layout.packs else (chunk, None)

    flag = layout.devices.spec((1,), jnp.bool_, split=0) if layout.packs else None
    arguments = (layout.spec(pool_pages), _pages_spec(layout))
    return Program("offloading a chunk", layout.devices, offload, arguments, (layout.host_spec(), flag))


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
