"""The device's KV arrays, and the programs that move KV into and out of the pool."""

import functools
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from offload.layout import KVLayout, read_tokens, write_tokens
from offload.quantised_copies import SINK_TOKENS, QuantisedCopy
from pallas_kernels import quantised_kv
from pallas_kernels.runtime import Program, Spec, release

HostChunk = tuple[Array, ...]  # one pinned array for each layer


class KVStore:
    """Committed KV lives in `pool` and provisional KV in `frontier`. Both are donated to every program that writes.

    Donation is also what makes copies safe. The runtime starts a program that overwrites the pool only after all
    earlier readers are done, so a page may be handed out again as soon as its copy has been issued.
    """

    def __init__(self, layout: KVLayout, pool_pages: int, frontier_pages: int) -> None:
        self.layout, self.pool_pages, self.frontier_pages = layout, pool_pages, frontier_pages
        self.pool: list[Array] = []
        self.frontier: list[Array] = []
        self.allocate()

    def allocate(self) -> None:
        """Starts from fresh arrays, as is needed after a program was interrupted with the old ones donated."""
        self.close()
        for arrays, pages in ((self.pool, self.pool_pages), (self.frontier, self.frontier_pages)):
            arrays += (self.layout.devices.zeros(self.layout.spec(pages)) for _ in range(self.layout.layers))

    def close(self) -> None:
        release(self.pool)
        release(self.frontier)

    def commit(self, rows: int, frontier_places: Sequence[int], pool_places: Sequence[int]) -> None:
        """Copies accepted tokens, at most `rows` of them, from the frontier to the pool."""
        moves = np.full((2, rows), -1, np.int32)
        moves[:, : len(pool_places)] = frontier_places, pool_places
        self.pool = self.commit_program(rows)(self.pool, self.frontier, self.layout.devices.upload(moves))

    def commit_program(self, rows: int) -> Program:
        return commit_program(self.layout, self.pool_pages, self.frontier_pages, rows)

    def moving_programs(self, raw: bool = False) -> list[Program]:
        return [make(self.layout, self.pool_pages, raw) for make in (offload_program, load_back_program)]

    def coarsening_programs(self) -> list[Program]:
        return [make(self.layout, self.pool_pages) for make in (read_program, quantise_program)]

    def copy_to_host(self, pages: Sequence[int], raw: bool = False) -> HostChunk | None:
        """Issues the copies. Only packing waits for them, and gives None if the chunk does not fit."""
        offload, indices = offload_program(self.layout, self.pool_pages, raw), self._upload(pages)
        layers, fits = zip(*(offload(pool, indices) for pool in self.pool), strict=True)
        return layers if fits[0] is None or np.all(jax.device_get(fits)) else None

    def read(self, pages: Sequence[int]) -> Iterator[Array]:
        """Each layer of a resident chunk, read only when it is asked for."""
        read, indices = read_program(self.layout, self.pool_pages), self._upload(pages)
        return (read(self.pool[layer], indices) for layer in range(self.layout.layers))

    def write_quantised(self, layers: Iterable[Array], copy: QuantisedCopy) -> None:
        """The copy may lie in the very pages that `layers` reads, since each layer is read before it is written."""
        places = self._upload([*copy.codes, *copy.scales, *(copy.sinks or [-SINK_TOKENS])])
        for index, layer in enumerate(layers):
            self.pool[index] = quantise_program(self.layout, self.pool_pages)(self.pool[index], layer, places)

    def copy_from_host(self, chunk: HostChunk, pages: Sequence[int], raw: bool = False) -> None:
        restore, indices = load_back_program(self.layout, self.pool_pages, raw), self._upload(pages)
        self.pool = [restore(pool, indices, layer) for pool, layer in zip(self.pool, chunk, strict=True)]

    def _upload(self, pages: Sequence[int]) -> Array:
        return self.layout.devices.upload(np.array(pages, np.int32))


@functools.cache
def commit_program(layout: KVLayout, pool_pages: int, frontier_pages: int, rows: int) -> Program:
    def commit(pool: list[Array], frontier: list[Array], moves: Int[Array, "2 rows"]) -> list[Array]:
        return [
            write_tokens(old, moves[1], read_tokens(new, moves[0])) for old, new in zip(pool, frontier, strict=True)
        ]

    pool, frontier = ([layout.spec(pages)] * layout.layers for pages in (pool_pages, frontier_pages))
    arguments = (pool, frontier, layout.devices.spec((2, rows), jnp.int32))
    return Program(f"commit of {rows} rows", layout.devices, commit, arguments, pool, donate=(0,))


@functools.cache
def offload_program(layout: KVLayout, pool_pages: int, raw: bool) -> Program:
    packs = layout.packs and not raw

    def offload(pool: Array, pages: Int[Array, "chunk_pages"]) -> tuple[Array, Array | None]:
        chunk = _read_pages(pool, pages)
        return layout.packing.pack(chunk) if packs else (chunk, None)

    results = (layout.host_spec(raw), layout.devices.spec((1,), jnp.bool_, split=0) if packs else None)
    return Program("offloading", layout.devices, offload, _pages_of(layout, pool_pages), results)


@functools.cache
def load_back_program(layout: KVLayout, pool_pages: int, raw: bool) -> Program:
    def restore(pool: Array, pages: Int[Array, "chunk_pages"], chunk: Array) -> Array:
        return pool.at[pages].set(layout.to_device(chunk), unique_indices=True)

    arguments = (*_pages_of(layout, pool_pages), layout.host_spec(raw))
    return Program("restoring", layout.devices, restore, arguments, arguments[0], donate=(0,))


@functools.cache
def read_program(layout: KVLayout, pool_pages: int) -> Program:
    arguments, chunk = _pages_of(layout, pool_pages), layout.spec(layout.chunk_pages)
    return Program("reading a chunk", layout.devices, _read_pages, arguments, chunk)


@functools.cache
def quantise_program(layout: KVLayout, pool_pages: int) -> Program:
    def coarsen(pool: Array, chunk: Array, places: Int[Array, "2*chunk_pages+1"]) -> Array:
        starts = jnp.split(places, [len(chunk), 2 * len(chunk)])
        tokens = jnp.arange(layout.chunk_tokens).reshape(-1, 1, 1, layout.page_tokens, 1)
        counted = (tokens >= SINK_TOKENS) | (starts[2] < 0)
        parts = (
            *quantised_kv.encode(lax.bitcast_convert_type(chunk, layout.dtype), counted),
            chunk[:1, :, :, :SINK_TOKENS],
        )
        targets = [(start[:, None] + jnp.arange(part.shape[3])).ravel() for start, part in zip(starts, parts)]  # noqa: B905
        rows = [
            lax.bitcast_convert_type(part, quantised_kv.bits_dtype(pool.dtype)).transpose(0, 3, 1, 2, 4)
            for part in parts
        ]
        return write_tokens(
            pool, jnp.concatenate(targets), jnp.concatenate([lax.collapse(part, 0, 2) for part in rows])
        )

    pool, places = layout.spec(pool_pages), layout.devices.spec((2 * layout.chunk_pages + 1,), jnp.int32)
    arguments = (pool, layout.spec(layout.chunk_pages), places)
    return Program("4-bit copy", layout.devices, coarsen, arguments, pool, donate=(0,))


def _pages_of(layout: KVLayout, pool_pages: int) -> tuple[Spec, Spec]:
    return layout.spec(pool_pages), layout.devices.spec((layout.chunk_pages,), jnp.int32)


def _read_pages(pool: Array, pages: Int[Array, "chunk_pages"]) -> Array:
    return pool.at[pages].get(mode="clip")
