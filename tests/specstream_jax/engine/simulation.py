"""The scheduler and the tiers, on a store that holds in each place the prefix whose KV would be there."""

import dataclasses
from types import SimpleNamespace

from offload import SINK_TOKENS, CopyShape, HostCopy, KVCache, KVLayout, Tiering
from offload.draft_copy.table import NEVER
from specstream_jax.core.batch import Accepted, RoundResult
from specstream_jax.core.prompt_scores import Scores
from specstream_jax.core.request import Request, SampledToken
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.engine.admission import Limits, longest_request
from specstream_jax.engine.scheduler import Scheduler
from specstream_jax.executor.program_set import CPU

PAGE, LIMITS = 64, Limits(max_requests=6, max_tokens=16, prefill_chunk_tokens=128, max_width=8)


class PrefixStates:
    """Each slot holds the prefix whose recurrent state would be there."""

    def __init__(self, slots):
        self.shape = SimpleNamespace(slots=slots, layout=SimpleNamespace(slot_bytes=1))
        self.slots = ["stale"] * slots

    def save(self, slot):
        return self.slots[slot]

    def restore(self, slot, snapshot):
        self.slots[slot] = snapshot


class PrefixStore:
    def __init__(self, pool_pages, chunk_tokens, packs, copy, slots):
        self.state = PrefixStates(slots) if slots else None
        self.layout = KVLayout(SimpleNamespace(platform="cpu"), 1, 1, 16, "bfloat16", chunk_tokens, packs)
        self.copy_shape = CopyShape(self.layout, pool_pages, 99, **copy) if copy is not None else None
        self.pool_pages = pool_pages
        self.loaded_back = 0
        self.pool = [None] * (pool_pages * PAGE)

    def read(self, pages):
        return [kv for page in pages for kv in self.pool[page * PAGE : (page + 1) * PAGE]]

    def copy_to_host(self, pages, raw):
        """One chunk in four has too many outliers to be packed."""
        chunk = self.read(pages)
        return HostCopy(chunk, [chunk[-1] % 4 != 0] if self.layout.packs and not raw else ())

    def add_to_copy(self, pages, listing, holdings):
        self.write_sinks(self.read(pages), listing)
        self.write_cells(holdings)

    def write_sinks(self, chunk, listing):
        if listing.sinks >= 0:
            self.pool[listing.sinks : listing.sinks + SINK_TOKENS] = chunk[:SINK_TOKENS]

    def write_cells(self, holdings):
        """All that a refresh may."""
        for page in holdings.pages[holdings.pages_since != NEVER]:
            self.pool[page * PAGE : (page + 1) * PAGE] = ["cell"] * PAGE

    def copy_from_host(self, chunk, pages):
        self.loaded_back += 1
        for index, page in enumerate(pages):
            self.pool[page * PAGE : (page + 1) * PAGE] = chunk[index * PAGE : (index + 1) * PAGE]


def prefixes(tokens):
    state = 0
    return [state := hash((state, token)) for token in tokens]


class Simulation:
    def __init__(
        self,
        pool_pages,
        host_chunks,
        eager=False,
        share=True,
        chunk_tokens=128,
        tail=64,
        packs=False,
        rows=16,
        copy=None,
        slots=0,
        snapshots=0,
        decoding_rows=None,
    ):
        """With the fields of a `copy`, even none, the model drafts for itself. With `slots`, it is a hybrid."""
        self.limits = dataclasses.replace(LIMITS, max_tokens=rows, max_decoding_rows=decoding_rows)
        self.store = PrefixStore(pool_pages, chunk_tokens, packs, copy, slots)
        self.cache = KVCache(self.store, Tiering(tail, host_chunks, eager, share, snapshots))
        self.cache.placement.copy_pays = lambda _: True
        self.scheduler = Scheduler(self.cache, self.limits, CPU)
        self.longest = longest_request(self.store.layout, pool_pages, self.cache.tiering, LIMITS)
        self.prefilled = 0

    def add(self, prompt, output, call=None, prompt_logprobs=None, boundaries=(), salt=None):
        params = SamplingParams(seed=0, prompt_logprobs=prompt_logprobs, cache_salt=salt)
        request = Request(prompt, params, len(prompt) + output, boundaries=boundaries)
        self.scheduler.add(request, call)
        return request

    def open_requests(self):
        return [*self.scheduler.running, *self.scheduler.waiting]

    def step(self, accepted=8, groups=1, can_offload=True):
        scheduler, outcomes = self.scheduler, []
        scheduler.admit(can_offload)
        prefill = scheduler.prefill_is_next()
        batch = scheduler.schedule_prefill() if prefill else scheduler.schedule_decode(8, groups)
        most = LIMITS.prefill_chunk_tokens if prefill else self.limits.max_tokens
        assert sum(entry.max_tokens for entry in batch.entries) <= most
        assert sum(entry.max_tokens for entry in batch.decoding) <= (self.limits.max_decoding_rows or most)
        self.refresh([entry.history for entry in batch.entries if entry.logits != "none"])
        for request, history, known, max_drafts, logits, is_prefill, scored in batch.entries:
            drafts = min(max_drafts, accepted - 1)
            new = prefixes(request.tokens + [1] * drafts)[history.length : history.length + len(known) + drafts]
            for slot, kv in zip(self.cache.next_slots(history, len(new)), new, strict=True):
                self.store.pool[slot] = kv
            if state := self.store.state:
                before = prefixes(request.tokens[: history.length])
                assert not before or state.slots[history.slot] == before[-1]
                state.slots[history.slot] = new[-1]
            sampled = [SampledToken(1)] * (1 + drafts) * (logits != "none")
            scores = Scores([new[position - history.length] for position in scored], [[]] * len(scored))
            outcomes.append(Accepted(range(1 + drafts), sampled, scores=scores))
            self.prefilled += len(known) * is_prefill
        scheduler.advance(batch)
        scheduler.update(batch, RoundResult(outcomes, None, None))
        for entry in batch.entries:
            if entry.request.done:
                scheduler.remove(entry.request)
                prompt = entry.request.tokens[: entry.request.prompt_length]
                assert entry.request.result().prompt_logprobs in (None, [None, *prefixes(prompt[:-1])])
        scheduler.rebalance()
        return batch.entries

    def refresh(self, histories):
        if copy := self.cache.draft_copy:
            for chunk in (chunk for history in histories for chunk in history.offloaded_chunks()):
                if listing := copy.add(chunk):
                    self.store.write_sinks(chunk.host, listing)
            self.store.write_cells(copy.holdings())

    def drafts(self, request):
        return self.cache.draft_copy.covers(self.scheduler.history(request))

    def drain(self):
        for _ in range(5000):
            if not self.open_requests():
                return
            self.step()
        raise AssertionError("the requests never end")

    def offloaded(self, request):
        return len(self.scheduler.history(request).offloaded_chunks())
