"""A hybrid as the draft model. It is its own target here, so it is wrong only if its own KV or state is."""

import pytest

from specstream_jax import SamplingParams
from specstream_jax.core.request import Request
from specstream_jax.draft_worker.chains import Chains
from specstream_jax.drafting import Drafter, DraftModel, ModelDrafter
from tests import tiny
from tests.tiny import TINY, engine_of, random_prompt

pytestmark = pytest.mark.slow

MODEL = TINY / "qwen3_5_moe"
OPTIONS = {"draft_model": MODEL, "widths": 4, "chunk_tokens": 16, "max_num_seqs": 2, "device_kv_bytes": "4MB"}
PROGRAMS = tiny.few_buckets().ending_at(32)
PARAMS = SamplingParams(max_tokens=25, temperature=0, top_k=0, top_p=1, min_p=0, seed=0, ignore_eos=True)
EXPECTED = tiny.expected(MODEL.name)


@pytest.fixture(scope="module")
def loaded():
    with tiny.load(MODEL, PROGRAMS, **OPTIONS) as llm:
        yield llm, engine_of(llm).drafter.executors[0]


@pytest.fixture
def llm(loaded):
    llm, draft = loaded
    draft.recover()
    llm.reset_stats()
    return llm


@pytest.mark.parametrize("shape", ["chain", "tree"])
def test_it_keeps_its_state_right_and_resumes_from_a_snapshot(llm, loaded, shape):
    draft = loaded[1]
    engine_of(llm).drafter = ModelDrafter(DraftModel(draft), 1.0, shape)
    found = []
    for _ in range(2):
        first, short = llm.generate([EXPECTED["prompt_ids"], [5]], PARAMS)
        assert first.token_ids[:24] == EXPECTED["greedy_ids"]
        assert max(first.rounds, short.rounds) <= {"chain": 6, "tree": 12}[shape]
        found.append(first.rounds)
    assert found[0] == found[1]
    assert len(draft.cache.snapshots) > 0 == draft.cache.slots.used


def draft_in_worker(chains, requests, length):
    chains.reconcile(requests)
    while chains.model.prefill(dict.fromkeys(requests, 1)):
        pass
    while chains.step(dict.fromkeys(requests, length)):
        pass
    return [list(chains.drafts(request)) for request in requests]


def test_its_state_starts_over_when_its_window_slides(llm, loaded):
    draft = loaded[1]
    engine_of(llm).drafter = Drafter()
    draft.cache.pages.take(draft.cache.pages.count - 5)
    chains = Chains(DraftModel(draft))
    chains.open(request := Request(random_prompt(70), PARAMS, 999))
    for _ in range(6):
        [drafts] = draft_in_worker(chains, [request], 3)
        context = chains.model._contexts[request]
        assert drafts == llm.generate(context.tokens, PARAMS)[0].token_ids[:3]
        request.tokens += [*drafts[:2], 9]
    assert context.skipped > 0


def test_a_worker_with_more_requests_than_slots_lets_the_last_wait(llm, loaded):
    chains = Chains(DraftModel(loaded[1]))
    requests = [Request(EXPECTED["prompt_ids"], PARAMS, 999) for _ in range(3)]
    for request in requests:
        chains.open(request)
    right = EXPECTED["greedy_ids"][:3]
    assert draft_in_worker(chains, requests, 3) == [right, right, []]
    chains.close(requests[0])
    assert draft_in_worker(chains, requests[1:], 3) == [right, right]


def test_it_drafts_in_its_own_process():
    """A short context gives the worker a small budget, and so few buckets to compile."""
    options = OPTIONS | {"max_num_seqs": 1, "max_context": 176, "draft_placement": "process", "draft_timeout": 120}
    with tiny.load(MODEL, PROGRAMS, **options) as llm:
        [result] = llm.generate(EXPECTED["prompt_ids"], PARAMS)
        assert result.token_ids[:24] == EXPECTED["greedy_ids"]
        assert llm.stats().accept_length > 3
