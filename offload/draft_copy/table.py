"""What each cell of the draft copy holds, as the device records it for one layer."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from offload.layout import KVLayout
from pallas_kernels import quantised_kv

SINK_TOKENS = 4  # a text's first tokens draw much attention and lie far from all others, so they stay exact
NEVER = 2**31 - 1  # the time since which something is held that is not


class Table(NamedTuple):
    contents: Any  # [cells]: (chunk id * chunk_pages + page) * kv_heads + head
    scores: Any  # [cells]: the attention that it has drawn lately
    written: Any  # [cells]: when, by the directory's clock
    spill: Any  # [kv_heads]: the attention to the end of the last chunk that was ranked


class Holdings(NamedTuple):
    """The host's side. A cell counts only if it was written since its page and its chunk's id were last handed out.

    So the host can take either back without a word to the device.
    """

    now: Any  # []
    pages: Any  # [most_pages]: of the pool
    pages_since: Any  # [most_pages]
    chunks_since: Any  # [most_chunks]


@dataclass(frozen=True)
class CopyShape:
    layout: KVLayout
    most_pages: int  # that it can borrow
    most_chunks: int  # that it can draw on
    bits: int = quantised_kv.BITS
    largest_share: float = 1.0  # of the bytes of the history that it is chosen from

    @functools.cached_property
    def cell_rows(self) -> int:
        return quantised_kv.cell_rows(self.layout.page_tokens, self.layout.dtype, self.bits)

    @functools.cached_property
    def cells_in_page(self) -> int:
        return self._page_rows // self.cell_rows

    @property
    def whole_share(self) -> float:
        """The size of a copy of every page against its original."""
        return self.layout.kv_heads / self.cells_in_page

    def pages_for_all(self, chunks: int) -> int:
        """That hold a copy of every page of so many chunks."""
        return -(-chunks * self.layout.chunk_pages * self.layout.kv_heads // self.cells_in_page)

    def pages_for(self, chunks: int) -> int:
        """The most that a copy of so many chunks may borrow."""
        if self.largest_share >= self.whole_share:
            return self.pages_for_all(chunks)
        return int(chunks * self.layout.chunk_pages * self.largest_share)

    @property
    def table_bytes(self) -> int:
        """Of all layers, on each device."""
        return 4 * self.layout.layers * (3 * self.most_pages * self.cells_in_page + self.layout.kv_heads)

    def table_spec(self) -> Table:
        spec = functools.partial(self.layout.devices.spec, split=0)
        cells = (self.most_pages * self.cells_in_page,)
        spill = spec((self.layout.kv_heads,), jnp.float32)
        return Table(spec(cells, jnp.int32), spec(cells, jnp.float32), spec(cells, jnp.int32), spill)

    def holdings_spec(self) -> Holdings:
        sizes = ((), (self.most_pages,), (self.most_pages,), (self.most_chunks,))
        return Holdings(*(self.layout.devices.spec(size, jnp.int32) for size in sizes))

    def no_holdings(self) -> Holdings:
        pages_since = np.full(self.most_pages, NEVER, np.int32)
        chunks_since = np.full(self.most_chunks, NEVER, np.int32)
        return Holdings(np.int32(0), np.zeros_like(pages_since), pages_since, chunks_since)

    def first_rows(self, holdings: Holdings) -> Int[Array, "cells"]:
        """In the pool, seen as rows of `head_dim` values."""
        return (holdings.pages[:, None] * self._page_rows + jnp.arange(self.cells_in_page) * self.cell_rows).ravel()

    def existing(self, holdings: Holdings) -> Bool[Array, "cells"]:
        return jnp.repeat(holdings.pages_since != NEVER, self.cells_in_page)

    def filled(self, table: Table, holdings: Holdings) -> Bool[Array, "cells"]:
        chunks = table.contents // (self.layout.chunk_pages * self.layout.kv_heads)
        since = jnp.maximum(jnp.repeat(holdings.pages_since, self.cells_in_page), holdings.chunks_since[chunks])
        return table.written >= since

    def find(
        self, table: Table, holdings: Holdings, chunks: Int[Array, "chunks"]
    ) -> Int[Array, "chunks chunk_pages kv_heads"]:
        """The cell of each page of the chunks with these ids, or -1. A negative id has none."""
        shape = (self.most_chunks, self.layout.chunk_pages, self.layout.kv_heads)
        size = shape[0] * shape[1] * shape[2]
        places = jnp.where(self.filled(table, holdings), table.contents, size)
        cells = jnp.full(size, -1, jnp.int32).at[places].set(jnp.arange(len(places)), mode="drop")
        return jnp.where(chunks[:, None, None] < 0, -1, cells.reshape(shape)[chunks])

    def page_table(
        self, table: Table, holdings: Holdings, chunks: Int[Array, "chunks"]
    ) -> Int[Array, "kv_heads chunks*chunk_pages"]:
        """As a fold reads it."""
        cells = self.find(table, holdings, chunks).reshape(-1, self.layout.kv_heads).T
        return jnp.where(cells < 0, -1, self.first_rows(holdings)[cells])

    @property
    def _page_rows(self) -> int:
        return 2 * self.layout.kv_heads * self.layout.page_tokens
