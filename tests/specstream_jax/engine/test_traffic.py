"""Random traffic through the scheduler and the tiers, in a simulation that checks their invariants."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from offload import SINK_TOKENS
from offload.draft_copy.table import NEVER
from offload.history import NO_SLOT
from tests.specstream_jax.engine.simulation import PAGE, Simulation, prefixes


class Traffic(RuleBasedStateMachine):
    @initialize(
        pages=st.integers(3, 20),
        host=st.integers(0, 8),
        eager=st.booleans(),
        share=st.booleans(),
        chunk=st.sampled_from([64, 128]),
        tail=st.sampled_from([0, 64, 100]),
        packs=st.booleans(),
        rows=st.sampled_from([16, 128]),
        call=st.sampled_from([None, "one"]),
        copy=st.sampled_from([{}, {"largest_share": 0.2}, {"bits": 16}, None]),
        slots=st.sampled_from([0, 0, 2, 6]),
        snapshots=st.sampled_from([0, 1, 3, 30]),
    )
    def start(self, pages, host, eager, share, chunk, tail, packs, rows, call, copy, slots, snapshots):
        self.call = call
        self.run = Simulation(pages, host, eager, share, chunk, tail, packs, rows, copy, slots, snapshots)

    @rule(wanted=st.booleans())
    def self_draft(self, wanted):
        self.run.cache.placement.copy_pays = lambda _: wanted

    @rule(
        document=st.integers(0, 1),
        shared=st.integers(0, 700),
        own=st.integers(1, 300),
        output=st.integers(1, 400),
        prompt_logprobs=st.sampled_from([None, None, 0]),
    )
    def arrive(self, document, shared, own, output, prompt_logprobs):
        prompt = ([document] * shared + [own + 2] * own)[: self.run.longest - 1]
        self.run.add(
            prompt, min(output, self.run.longest - len(prompt)), self.call, prompt_logprobs, boundaries=[shared]
        )

    @rule(index=st.integers(0, 9))
    def cancel(self, index):
        if requests := self.run.open_requests():
            self.run.scheduler.remove(requests[index % len(requests)])

    @rule(rounds=st.integers(1, 25), accepted=st.integers(1, 8))
    def work(self, rounds, accepted):
        for _ in range(rounds):
            self.run.step(accepted)

    @invariant()
    def every_history_reads_its_own_prefixes(self):
        for request, state in self.run.scheduler.running.items():
            read = self.run.store.read
            kv = [kv for chunk in state.history.chunks for kv in chunk.host or read(chunk.pages)]
            length = state.history.length
            assert (kv + read(state.history.pages))[:length] == prefixes(request.tokens)[:length]

    @invariant()
    def counts_match_holders_and_budgets_hold(self):
        cache = self.run.cache
        chunks = Counter(chunk for history in cache.histories for chunk in history.chunks)
        pages = Counter(page for holder in (*chunks, *cache.histories) for page in holder.pages or ())
        if copy := cache.draft_copy:
            pages.update(copy.pages)
            pages.update(listing.sinks // PAGE for listing in copy.listed.values() if listing.sinks >= 0)
        assert all(chunk.references == count for chunk, count in chunks.items())
        assert cache.pages.references == [pages[page] for page in range(cache.pages.count)]
        assert cache.pages.used == len(pages)
        assert cache.slots.used == len({history.slot for history in cache.histories} - {NO_SLOT})
        assert len(cache.snapshots) <= cache.tiering.snapshots
        layout = cache.layout
        offloaded = sum(
            layout.chunk_bytes if chunk.raw else layout.offloaded_bytes for chunk in chunks if chunk.pages is None
        )
        assert (
            offloaded + cache.chunks.unused_host_bytes
            == cache.chunks.host_bytes
            <= cache.tiering.host_chunks * layout.chunk_bytes
        )

    @invariant()
    def the_draft_copy_lists_offloaded_chunks_with_their_sinks(self):
        copy = self.run.cache.draft_copy
        if copy is None:
            return
        holdings = copy.holdings()
        assert holdings.pages[holdings.pages_since != NEVER].tolist() == copy.pages
        assert (holdings.chunks_since != NEVER).nonzero()[0].tolist() == sorted(
            each.id for each in copy.listed.values()
        )
        assert copy.pages or not copy.listed
        for chunk, (_, sinks) in copy.listed.items():
            assert chunk.references and chunk.host and (sinks >= 0) == chunk.first
            assert not chunk.first or self.run.store.pool[sinks : sinks + SINK_TOKENS] == chunk.host[:SINK_TOKENS]

    def teardown(self):
        if hasattr(self, "run"):
            self.run.drain()
            assert self.run.cache.chunks.host_bytes == self.run.cache.chunks.unused_host_bytes
            assert self.run.cache.pages.used == self.run.cache.slots.used == 0


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=120, stateful_step_count=25)
