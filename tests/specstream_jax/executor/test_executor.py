"""The executor by itself: one batch of both kinds, and how often the host waits."""

import jax
import pytest

from specstream_jax import SamplingParams
from specstream_jax.core.batch import Batch, Entry
from specstream_jax.core.proposal import Proposal
from tests import tiny
from tests.tiny import engine_of, random_prompt

QWEN3 = tiny.TINY / "qwen3"
GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)


def test_a_batch_may_hold_a_prefill_chunk_beside_a_tree():
    expected = tiny.expected("qwen3")
    prompt, tokens = expected["prompt_ids"], expected["greedy_ids"]
    with tiny.load(QWEN3, tiny.few_buckets(), prefix_cache=False, host_kv_bytes=0, max_num_seqs=2) as llm:
        executor = engine_of(llm).executor
        cache = executor.cache
        early, late = (llm._llm_engine.requests.make(prompt, GREEDY) for _ in range(2))
        histories = {request: cache.open(cache.keys_for(request.tokens)) for request in (early, late)}

        def run(*work):
            entries = [Entry(request, histories[request], *rest) for request, *rest, _ in work]
            assert all(cache.reserve(entry.history, entry.max_tokens) for entry in entries)
            result = executor.submit(Batch(entries), [proposal for *_, proposal in work]).result()
            for entry, accepted in zip(entries, result.accepted, strict=True):
                entry.request.extend(accepted.tokens)
                cache.grow(entry.history, len(entry.known) + len(accepted.path) - 1)

        def chunk(request, known, logits):
            return request, known, 0, logits, True, Proposal.chain(known[-1:])

        run(chunk(early, prompt, "last"), chunk(late, prompt[:5], "none"))
        tree = Proposal([tokens[0], tokens[1] + 1, tokens[1], tokens[2]], [-1, 0, 0, 2])
        run(chunk(late, prompt[5:], "last"), (early, tokens[:1], 3, "last", False, tree))
        run(*((each, each.tokens[-1:], Proposal.chain(each.tokens[-1:])) for each in (early, late)))
    assert (early.tokens[len(prompt) :], late.tokens[len(prompt) :]) == (tokens[:5], tokens[:2])


@pytest.mark.parametrize(
    "options",
    [{}, {"drafter": "suffix", "widths": 4}, {"draft_model": QWEN3, "proposal_shape": "chain", "widths": 8}],
    ids=["plain", "suffix", "a chain of 8"],
)
def test_the_host_waits_once_in_a_round(monkeypatch, options):
    """Offloading waits only for what an earlier round issued: the flags of packing, and room for the next chunk."""
    waits = []

    def counting(wait):
        def counted(arrays):
            leaves = jax.tree.leaves(arrays)
            waits[-1] += not all(each.dtype == bool or each.sharding.memory_kind == "pinned_host" for each in leaves)
            return wait(arrays)

        return counted

    with tiny.load(QWEN3, tiny.small_gpu(), pack_history=True, **tiny.OFFLOADED | options) as llm:
        llm.generate(random_prompt(90, 1), GREEDY)  # measures the cost table
        engine = engine_of(llm)
        engine.add(llm._llm_engine.requests.make(random_prompt(90, 2), GREEDY))
        for name in ("device_get", "block_until_ready"):
            monkeypatch.setattr(jax, name, counting(getattr(jax, name)))
        while engine.busy:
            waits.append(0)
            engine.step()
        assert llm.stats().streamed_bytes > 0
    assert set(waits) == {1} and len(waits) >= 5
