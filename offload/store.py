"""The device's KV arrays, and the moves into and out of the pool."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from offload import movers
from offload.draft_copy.directory import Listing
from offload.draft_copy.refresh import Probes, Refresh, Visit, refresh_program
from offload.draft_copy.table import Holdings, Table
from offload.history import HostChunk
from offload.layout import KVLayout
from offload.movers import BY_LAYER, Offloading
from offload.staging import Buffer, Copy, fetch
from offload.state.layout import StateShape
from offload.state.store import StateStore
from pallas_kernels.runtime import Program, release, zeros


class HostCopy(NamedTuple):
    """A chunk on its way to host memory."""

    layers: HostChunk
    flags: Sequence[Array] = ()  # if it is packed: whether each program's exceptions all found a place

    def is_whole(self) -> bool:
        """Waits for the device."""
        return bool(np.all(jax.device_get(self.flags)))


class KVStore:
    """Committed KV lives in `pool` and provisional KV in `frontier`. Both are donated to every program that writes.

    Donation is also what makes copies safe. The runtime starts a program that overwrites the pool only after all
    earlier readers are done, so a page may be handed out again as soon as its copy has been issued.
    """

    def __init__(
        self,
        layout: KVLayout,
        pool_pages: int,
        frontier_pages: int,
        offloading: Offloading = BY_LAYER,
        refresh: Refresh | None = None,
        state: StateShape | None = None,
    ) -> None:
        self.layout = layout
        self.pool_pages = pool_pages
        self.frontier_pages = frontier_pages
        self.copy_shape = refresh.copy if refresh else None
        self._refresh = refresh
        self._offloading = offloading
        self._leaving: Callable[[], Array | None] = lambda: None  # the last layer of a chunk that may still be crossing
        self.pool: list[Array] = []
        self.frontier: list[Array] = []
        self.tables: list[Table] = []  # of the draft copy, if there can be one
        self.state = StateStore(state) if state else None
        self.allocate()

    def allocate(self) -> None:
        """Starts from fresh arrays, as is needed after a program was interrupted with the old ones donated."""
        # Programs that are still running hold the old arrays' memory. They may have failed, which is already known.
        for array in (*self.pool, *self.frontier, *(self.state.arrays if self.state else ())):
            with contextlib.suppress(RuntimeError):
                array.block_until_ready()
        self.close()
        allocate = movers.allocation_program(self.layout, self.pool_pages, self.frontier_pages)
        for _ in range(self.layout.layers):
            pool, frontier = allocate()
            self.pool.append(pool)
            self.frontier.append(frontier)
            if self.copy_shape:
                self.tables.append(Table(*map(zeros, self.copy_shape.table_spec())))
        if self.state:
            self.state.allocate()

    def close(self) -> None:
        release(self.pool)
        release(self.frontier)
        release(jax.tree.leaves(self.tables))
        self.tables.clear()
        if self.state:
            self.state.close()

    @property
    def is_copying(self) -> bool:
        """Whether `copy_to_host` would wait."""
        leaving = self._leaving()
        return leaving is not None and not leaving.is_ready()  # type: ignore[attr-defined]

    def copy_to_host(self, pages: Sequence[int], raw: bool = False) -> HostCopy:
        """Issues the copies, and waits only for room to do so. A `raw` chunk is one that failed to pack."""
        if raw:  # too rare to have a program
            pinned = self.layout.spec(self.layout.chunk_pages, host=True).sharding
            return HostCopy(tuple(jax.device_put(layer, pinned) for layer in self.read(pages)))
        size, behind = self._offloading
        offload = movers.offload_program(self.layout, self.pool_pages, self._offloading)
        indices = self._upload(pages)
        if (leaving := self._leaving()) is not None:
            jax.block_until_ready(leaving)
        layers: list[Array] = []
        flags = []
        while len(layers) < len(self.pool):
            first = min(len(layers), len(self.pool) - size)  # the last group may overlap the one before
            group, flag = offload(self.pool[first : first + size], indices)
            group = group[len(layers) - first :]
            layers += jax.device_put(group, self.layout.host_spec().sharding) if behind else group
            flags.append(flag)
        if behind:
            self._leaving = weakref.ref(layers[-1])
        return HostCopy(tuple(layers), flags if self.layout.packs else ())

    def copy_from_host(self, chunk: HostChunk, pages: Sequence[int]) -> None:
        self._write(self._fetched(chunk), pages, movers.write_program(self.layout, self.pool_pages))

    def read(self, pages: Sequence[int]) -> Iterator[Array]:
        """Each layer of a resident chunk, read only when it is asked for."""
        read = movers.read_program(self.layout, self.pool_pages)
        indices = self._upload(pages)
        return (read(self.pool[layer], indices) for layer in range(self.layout.layers))

    def page_to_host(self, page: int) -> Array:
        """Waits for nothing."""
        return movers.page_saving_program(self.layout, self.pool_pages)(self.pool, self._upload(page))

    def restore(self, arrays: HostChunk, pages: Sequence[int], whole_chunk: bool) -> None:
        """From pinned memory, the layers of a chunk or else the one array of a page."""
        if not whole_chunk:
            restore = movers.page_restoring_program(self.layout, self.pool_pages)
            self.pool[:] = restore(self.pool, self._upload(pages[0]), *arrays)
        elif self.layout.is_raw(arrays[0]):
            self.copy_from_host(arrays, pages)
        else:
            self._write(arrays, pages, movers.restore_program(self.layout, self.pool_pages))

    def refresh_copy(self, layer: int, holdings: Holdings, buffer: Buffer, visit: Visit, probes: Probes) -> None:
        assert self._refresh
        program = refresh_program(self._refresh, self.pool_pages)
        self.pool[layer], self.tables[layer] = program(
            self.pool[layer], self.tables[layer], holdings, buffer, visit, probes
        )

    def add_to_copy(self, pages: Sequence[int], listing: Listing, holdings: Holdings) -> None:
        """Fills free cells from a chunk. They may lie in its very pages: each layer is read before it is written."""
        assert self._refresh
        slots = self._refresh.slots
        visit = Visit.empty(slots)
        visit.chunks[0], visit.sinks[0] = listing
        holdings, visit = self.layout.devices.upload((holdings, visit))
        no_probes = Probes(*map(zeros, self._refresh.probes_spec))
        for index, layer in enumerate(self.read(pages)):
            self.refresh_copy(index, holdings, [layer] * slots, visit, no_probes)

    def _fetched(self, chunk: HostChunk) -> Iterator[Array]:
        slots = [zeros(self.layout.spec(self.layout.chunk_pages))]
        for layer in chunk:
            slots = fetch(self.layout, Copy([layer], slots))
            yield slots[0]

    def _write(self, layers: Iterable[Array], pages: Sequence[int], write: Program) -> None:
        indices = self._upload(pages)
        for index, layer in enumerate(layers):
            self.pool[index] = write(self.pool[index], indices, layer)

    def _upload(self, numbers: int | Sequence[int]) -> Array:
        return self.layout.devices.upload(np.array(numbers, np.int32))
