"""The programs that move KV into and out of the pool. All but those for offloading and for a page work on one layer."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Shaped

from offload.layout import KVLayout
from pallas_kernels.runtime import Program, Spec

Pool = Shaped[Array, "pages 2 kv_heads page_tokens head_dim"]
ChunkLayer = Shaped[Array, "chunk_pages 2 kv_heads page_tokens head_dim"]
Page = Shaped[Array, "layers 2 kv_heads page_tokens head_dim"]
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
def restore_program(layout: KVLayout, pool_pages: int) -> Program:
    def restore(pool: Pool, pages: Pages, layer: Array) -> Pool:
        return pool.at[pages].set(layout.to_device(layer), unique_indices=True, mode="drop")

    pool = layout.spec(pool_pages)
    arguments = (pool, _pages_spec(layout), layout.host_spec())
    return Program("restoring a chunk", layout.devices, restore, arguments, pool, donate=(0,))


@functools.cache
def page_saving_program(layout: KVLayout, pool_pages: int) -> Program:
    def save(pools: list[Pool], page: Int[Array, ""]) -> Page:
        return jnp.concatenate([lax.dynamic_index_in_dim(pool, page) for pool in pools])

    arguments = ([layout.spec(pool_pages)] * layout.layers, layout.devices.spec((), jnp.int32))
    return Program("saving a page", layout.devices, save, arguments, layout.page_spec)


@functools.cache
def page_restoring_program(layout: KVLayout, pool_pages: int) -> Program:
    def restore(pools: list[Pool], page: Int[Array, ""], saved: Page) -> list[Pool]:
        arrived = jax.device_put(saved, jax.memory.Space.Device)
        return [lax.dynamic_update_index_in_dim(pool, arrived[layer], page, 0) for layer, pool in enumerate(pools)]

    pools = [layout.spec(pool_pages)] * layout.layers
    arguments = (pools, layout.devices.spec((), jnp.int32), layout.page_spec)
    return Program("restoring a page", layout.devices, restore, arguments, pools, donate=(0,))


def _pages_spec(layout: KVLayout) -> Spec:
    return layout.devices.spec((layout.chunk_pages,), jnp.int32)


def _read_pages(pool: Pool, pages: Pages) -> ChunkLayer:
    return pool.at[pages].get(mode="clip")
