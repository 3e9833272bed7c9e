"""The refresh of the draft copy, against a ranking in float64 that keeps its pages in a dict."""

import itertools

import jax
import ml_dtypes
import numpy as np
import pytest

from offload import PROBE_ROWS, SINK_TOKENS, Chunk, CopyShape, Directory, KVLayout, KVStore, Probes, Refresh, Visit
from offload.draft_copy import refresh
from offload.pages import PageAllocator
from pallas_kernels.reference import decode_page
from pallas_kernels.runtime import Devices

POOL_PAGES, PAGE, CHUNK_PAGES, HEADS, GROUP, HEAD_DIM, SLOTS = 20, 64, 4, 2, 2, 16, 2
CHUNK_SHAPE = (CHUNK_PAGES, 2, HEADS, PAGE, HEAD_DIM)
ROWS = 3  # of a request
UNTOUCHED = 0xABCD
KINDS = [(4, True), (4, False), (16, True)]  # bits, and whether the program may loop


def bfloat16(values):
    return np.asarray(values, ml_dtypes.bfloat16)


class Copy:
    """The real one, and beside it what it should hold."""

    def __init__(self, pages, bits=4, loops=True):
        self.rng = np.random.default_rng(pages)
        layout = KVLayout(Devices.first(1), 1, HEADS, HEAD_DIM, "bfloat16", CHUNK_PAGES * PAGE)
        self.shape = CopyShape(layout, most_pages=16, most_chunks=4, bits=bits)
        self.store = KVStore(layout, POOL_PAGES, 1, refresh=Refresh(self.shape, GROUP, SLOTS, loops))
        self.store.pool[0] = layout.devices.upload(np.full(self.store.pool[0].shape, UNTOUCHED, np.uint16))
        self.allocator = PageAllocator(POOL_PAGES)
        self.allocator.take(1)  # page 0 stands for those that the copy lacks, and must never be written
        self.directory = Directory(self.shape, self.allocator)
        self.directory.resize(pages)
        self.kv = {}
        self.scores = {}  # by chunk, page and head

    def document(self, chunks):
        made = [Chunk(b"", first=not index) for index in range(chunks)]
        for chunk in made:
            self.kv[chunk] = bfloat16(
                self.rng.normal(size=CHUNK_SHAPE) * self.rng.uniform(1, 2, (CHUNK_PAGES, 1, 1, 1, 1))
            )
        return made

    def stream(self, *documents, other_keys=(0, 0)):
        """One pass. A document of None takes a slot that is left alone. Each head's `other_keys` are in base 2."""
        queries = bfloat16(self.rng.normal(size=(HEADS, len(documents) * ROWS, GROUP, HEAD_DIM)))
        log_totals = self.rng.uniform(8, 10, queries.shape[:3]) + np.reshape(other_keys, (HEADS, 1, 1))
        slots = [(owner, chunk) for owner, chunks in enumerate(documents) for chunk in chunks or [None]]
        slots += [(0, None)] * (-len(slots) % SLOTS)
        self._spills = {}
        for first in range(0, len(slots), SLOTS):
            self._refresh(slots[first : first + SLOTS], queries, log_totals)
            self._rank([slot for slot in slots[first : first + SLOTS] if slot[1]], queries, log_totals)

    def held(self):
        """The cells, by chunk, page and head."""
        ids = np.array([listing.id for listing in self.directory.listed.values()])
        table = np.asarray(self.shape.page_table(self.store.tables[0], self.directory.holdings(), ids))
        rows = np.asarray(self.store.pool[0]).reshape(-1, HEAD_DIM)
        places = itertools.product(self.directory.listed, range(CHUNK_PAGES), range(HEADS))
        firsts = zip(places, table.T.ravel(), strict=True)
        return {place: rows[first : first + self.shape.cell_rows] for place, first in firsts if first >= 0}

    def check(self):
        held = self.held()
        assert held.keys() == self.scores.keys()
        for (chunk, page, head), cell in held.items():
            start = SINK_TOKENS * (chunk.first and not page)
            for half, exact in zip(np.split(cell, 2), self.kv[chunk][page, :, head].astype(np.float64), strict=True):
                values = half.view(ml_dtypes.bfloat16)
                decoded = values if self.shape.bits == 16 else decode_page(half[:-2], values[-2:])
                allowed = 0 if self.shape.bits == 16 else 0.55 * np.ptp(exact[start:], axis=0) / 15
                assert (abs(decoded - exact)[start:] <= allowed).all()
        pool = np.asarray(self.store.pool[0])
        for chunk, (_, sinks) in self.directory.listed.items():
            if chunk.first:
                page, slot = divmod(sinks, PAGE)
                exact = self.kv[chunk][0, :, :, :SINK_TOKENS].view(np.uint16)
                np.testing.assert_array_equal(pool[page, :, :, slot : slot + SINK_TOKENS], exact)
        assert (pool[0] == UNTOUCHED).all()

    def _refresh(self, slots, queries, log_totals):
        visit = Visit.empty(SLOTS)
        buffer = []
        for slot, (owner, chunk) in enumerate(slots):
            buffer.append((self.kv[chunk] if chunk else bfloat16(np.full(CHUNK_SHAPE, np.nan))).view(np.uint16))
            if chunk:
                visit.chunks[slot], visit.sinks[slot] = self.directory.add(chunk)
                visit.follows[slot] = not chunk.first
                visit.rows[slot, :ROWS] = range(owner * ROWS, (owner + 1) * ROWS)
                visit.weights[slot, :ROWS] = 1 / ROWS
        probes = Probes(queries[:, visit.rows], log_totals[:, visit.rows].astype(np.float32))
        assert probes.queries.shape[2] == PROBE_ROWS
        self.store.refresh_copy(0, self.directory.holdings(), buffer, visit, probes)

    def _rank(self, slots, queries, log_totals):
        for owner, head in itertools.product(dict(slots), range(HEADS)):
            chunks = [chunk for each, chunk in slots if each == owner]
            rows = slice(owner * ROWS, (owner + 1) * ROWS)
            keys = np.concatenate([self.kv[chunk][:, 0, head] for chunk in chunks]).reshape(-1, HEAD_DIM)
            weights = np.exp(queries[head, rows].astype(np.float64) @ keys.astype(np.float64).T / HEAD_DIM**0.5)
            totals = 2 ** log_totals[head, rows] + weights.sum(-1)
            shares = (weights / totals[..., None]).sum(1).mean(0)
            shares[: SINK_TOKENS * chunks[0].first] = 0
            for (chunk, page), own in zip(
                itertools.product(chunks, range(CHUNK_PAGES)), shares.reshape(-1, PAGE), strict=True
            ):
                score = own.sum() + refresh.LOOK_AHEAD * self._spills.get((owner, head), 0)
                self.scores[chunk, page, head] = score + refresh.MEMORY * self.scores.get((chunk, page, head), 0)
                self._spills[owner, head] = own[PAGE // 2 :].sum()
        cells = len(self.directory.pages) * self.shape.cells_in_page
        self.scores = dict(sorted(self.scores.items(), key=lambda item: -item[1])[:cells])


@pytest.mark.parametrize(("bits", "loops"), KINDS)
@pytest.mark.parametrize("pages", [1, 3])
def test_the_pages_that_draw_the_most_attention_are_held_from_pass_to_pass(pages, bits, loops):
    copy, seen = Copy(pages, bits, loops), set()
    documents = copy.document(3), copy.document(1)
    for _ in range(4):
        copy.stream(*documents)
        copy.check()
        assert len(copy.scores) == pages * copy.shape.cells_in_page
        seen |= copy.scores.keys()
    assert len(seen) > len(copy.scores)


@pytest.mark.parametrize(("bits", "loops"), KINDS)
def test_with_room_for_all_pages_one_pass_holds_them_all_however_large_the_sinks(bits, loops):
    copy = Copy(0, bits, loops)
    copy.directory.resize(copy.shape.pages_for(3))
    document = copy.document(3)
    copy.kv[document[0]][0, 1, :, :SINK_TOKENS] *= 100
    copy.stream(document)
    copy.check()
    assert len(copy.held()) == 3 * CHUNK_PAGES * HEADS


def test_a_head_that_looks_elsewhere_leaves_its_cells_to_the_other():
    copy = Copy(1)
    copy.stream(copy.document(3), other_keys=(20, 0))
    copy.check()
    assert [head for _, _, head in copy.held()] == [1] * copy.shape.cells_in_page


def test_a_slot_that_is_left_alone_changes_nothing_whatever_it_holds():
    copy = Copy(2)
    first, second = copy.document(1), copy.document(2)
    for documents in [(None, first, second), (first, None, None, None), (None, None, second)]:
        copy.stream(*documents)
        copy.check()


@pytest.mark.parametrize("loops", [True, False])
def test_pages_that_have_gone_back_are_not_written_and_come_back_empty(loops):
    copy = Copy(3, loops=loops)
    document = copy.document(3)
    copy.stream(document)
    gone = copy.directory.pages[1:]
    copy.directory.resize(1)
    before, kept = np.array(copy.store.pool[0])[gone], copy.held()
    assert 0 < len(kept) <= copy.shape.cells_in_page
    copy.scores = {place: copy.scores[place] for place in kept}
    copy.stream(document)
    copy.check()
    np.testing.assert_array_equal(np.asarray(copy.store.pool[0])[gone], before)
    copy.directory.resize(3)
    copy.check()


def test_a_chunk_inherits_no_cell_with_its_id():
    copy = Copy(3)
    old, other, new = copy.document(1), copy.document(1), copy.document(1)
    copy.stream(old, other)
    old_id = copy.directory.listed[old[0]].id
    copy.directory.drop(old[0])
    assert copy.directory.add(new[0]).id == old_id
    assert {chunk for chunk, _, _ in copy.held()} == set(other)
    copy.scores = {place: score for place, score in copy.scores.items() if place[0] in other}
    copy.stream(new, other)
    copy.check()


@pytest.mark.parametrize("loops", [True, False])
def test_a_chunk_that_leaves_joins_the_copy_even_in_its_own_pages(loops):
    copy = Copy(0, loops=loops)
    copy.directory.resize(copy.shape.pages_for(1))
    first, leaving = copy.document(2)
    copy.stream([first])
    pages = copy.allocator.take(CHUNK_PAGES)
    pinned = jax.device_put(copy.kv[leaving].view(np.uint16), copy.store.layout.host_spec().sharding)
    copy.store.restore((pinned,), pages, whole_chunk=True)
    copy.allocator.release(pages)
    copy.store.add_to_copy(pages, copy.directory.extend(leaving), copy.directory.holdings())
    assert set(pages) & set(copy.directory.pages)
    copy.scores |= dict.fromkeys(itertools.product([leaving], range(CHUNK_PAGES), range(HEADS)))
    copy.check()


def test_a_copy_of_every_page_takes_under_30_percent_of_the_history():
    layout = KVLayout(None, layers=2, kv_heads=8, head_dim=128, dtype="bfloat16", chunk_tokens=256)
    assert 0.25 < CopyShape(layout, 99, 99).pages_for(16) / (16 * layout.chunk_pages) < 0.3
