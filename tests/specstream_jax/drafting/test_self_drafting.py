"""The draft copy in a running engine: what it holds, what it costs, and who drafts from it."""

import logging

import numpy as np
import pytest

from pallas_kernels.runtime import Program
from specstream_jax import SamplingParams
from specstream_jax.executor import KVView
from tests import tiny
from tests.tiny import engine_of, random_prompt

GREEDY = SamplingParams(max_tokens=49, temperature=0, ignore_eos=True)
ON_A_CPU = pytest.param("crowded", 900, marks=pytest.mark.slow)  # the other placement has a GPU's programs
CARRYING = "drafting layer carrying 2 chunks for 32 tokens"


def tokens(llm, prompts, params=GREEDY):
    return [result.token_ids for result in llm.generate(prompts, params)]


def cells(executor, history):
    """For each layer, the cell of every offloaded page and head, or -1."""
    copy = executor.cache.draft_copy
    ids = np.array([copy.listed[chunk].id for chunk in history.offloaded_chunks()])
    return np.array([copy.shape.find(table, copy.holdings(), ids) for table in executor._store.tables])


def before_each_draft(llm, monkeypatch, look):
    """Gives a list that fills with what `look` makes of the histories of each pass over the copy."""
    executor, seen = engine_of(llm).executor, []
    draft = executor.draft_with_hidden

    def looking(steps, view):
        assert view is KVView.QUANTISED
        seen.append(look(executor, [step.entry.history for step in steps]))
        return draft(steps, view)

    monkeypatch.setattr(executor, "draft_with_hidden", looking)
    return seen


def slow_link(llm, monkeypatch):
    """Only by the engine's reckoning. Nothing waits."""
    monkeypatch.setattr(engine_of(llm).executor.streaming.link, "bytes_per_second", 1)


def test_with_room_for_all_pages_none_is_missing_even_as_chunks_leave(configure, monkeypatch):
    llm = configure("self on suffix", [16])
    seen = before_each_draft(llm, monkeypatch, lambda executor, histories: cells(executor, *histories))
    llm.generate(random_prompt(100), GREEDY)
    assert len({found.shape for found in seen}) >= 3
    assert all(found.min() >= 0 and len(np.unique(found[0])) == found[0].size for found in seen)


@pytest.mark.slow
def test_a_whole_copy_in_16_bits_drafts_the_very_tokens(configure):
    llm = configure("self on suffix", [16], draft_copy_bits=16)
    llm.generate([random_prompt(100, seed) for seed in range(2)], GREEDY)
    assert llm.stats().accept_length == 16


@pytest.mark.parametrize(("placement", "length"), [("offloaded", 100), ON_A_CPU])
def test_a_small_copy_changes_from_pass_to_pass_and_streams_nothing(configure, monkeypatch, placement, length):
    llm = configure("self on suffix", [7], placement, share=0.2)
    executor, passes = engine_of(llm).executor, []
    seen = before_each_draft(llm, monkeypatch, lambda executor, histories: cells(executor, *histories) >= 0)
    submit = executor.submit

    def counting(batch, proposals):
        passes.append(sum(len(entry.history.offloaded_chunks()) for entry in batch.entries))
        return submit(batch, proposals)

    monkeypatch.setattr(executor, "submit", counting)
    monkeypatch.setattr(executor, "prefetch", lambda _: None)
    llm.generate(random_prompt(length), GREEDY)
    stats = llm.stats()
    assert stats.streamed_bytes + stats.prefill_streamed_bytes == sum(passes) * executor.shape.layout.offloaded_bytes
    assert all(0 < found.mean() < 1 for found in seen)
    assert len({found.tobytes() for found in seen}) > len({found.shape for found in seen})


def test_requests_on_one_document_share_its_cells(configure, plain, monkeypatch):
    llm, questions = configure("self on suffix", [7]), [random_prompt(128) + [token] * 9 for token in (5, 6)]

    def look(executor, histories):
        return [cells(executor, history)[:, :7] for history in histories], len(executor.cache.draft_copy.listed)

    seen = before_each_draft(llm, monkeypatch, look)
    assert tokens(llm, questions) == tokens(plain, questions)
    (first, second), listed = seen[0]
    assert listed == 7 and first.min() >= 0
    np.testing.assert_array_equal(first, second)


@pytest.mark.slow
def test_a_crowd_with_little_room_all_draft_from_a_part_of_their_pages(configure, plain, monkeypatch):
    llm, documents = configure("self on suffix", [7], "crowded"), [random_prompt(800, seed) for seed in range(3)]
    seen = before_each_draft(
        llm, monkeypatch, lambda executor, histories: [(cells(executor, each) >= 0).mean() for each in histories]
    )
    assert tokens(llm, documents) == tokens(plain, documents)
    together = [shares for shares in seen if len(shares) == 3]
    assert len(together) > len(seen) / 3
    assert all(min(shares) > 0 and np.mean(shares) < 1 for shares in together)


def test_a_drafting_group_carries_the_copies_of_the_streaming_one(configure, plain, calls):
    llm, documents = configure("turns on tree", [16]), [random_prompt(120, seed) for seed in range(2)]
    assert tokens(llm, documents) == tokens(plain, documents)
    assert calls[CARRYING]


@pytest.mark.parametrize(("placement", "length"), [("offloaded", 84), ("offloaded", 150), ON_A_CPU])
def test_a_lone_request_drafts_on_during_a_slow_pass_and_keeps_what_holds(
    configure, plain, calls, monkeypatch, placement, length
):
    llm, prompt = configure("self on suffix", [4], placement), random_prompt(length)
    engine, kept = engine_of(llm), []
    slow_link(llm, monkeypatch)
    during_a_pass = before_each_draft(llm, monkeypatch, lambda executor, _: executor._submitted is not None)
    propose = engine.drafter.propose

    def proposing(requests, widths):
        kept.append(len(engine.drafter._drafts.get(*requests, ())))
        return propose(requests, widths)

    monkeypatch.setattr(engine.drafter, "propose", proposing)
    assert tokens(llm, prompt) == tokens(plain, prompt)
    assert any(during_a_pass) and max(kept) == 3
    assert bool(calls[CARRYING]) == (placement == "offloaded")


def test_an_interrupted_refresh_costs_no_token_and_the_copy_comes_back(configure, plain, calls, monkeypatch):
    llm, prompt = configure("self on suffix", [7], share=0.2), random_prompt(120)
    stream, call = llm.stream(prompt, GREEDY), Program.__call__
    first = next(stream).token_ids

    def interrupt(program, *arguments):
        result = call(program, *arguments)
        if "chunks ahead" in program.name:
            raise KeyboardInterrupt  # with the pool and its table donated
        return result

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Program, "__call__", interrupt)
        llm.generate("interrupted", GREEDY)
    calls.clear()
    assert [first + [token for delta in stream for token in delta.token_ids]] == tokens(plain, prompt)
    assert calls["drafting layer for 32 tokens"]


@pytest.mark.parametrize(("bytes_per_second", "choice"), [(1, "on"), (1e18, "off")])
def test_auto_drafts_for_itself_where_the_link_is_the_limit_and_says_so_once(
    talking_model, plain, calls, caplog, bytes_per_second, choice
):
    prompts = [random_prompt(150, seed) for seed in range(2)]
    with (
        caplog.at_level(logging.INFO, "specstream"),
        tiny.load(talking_model, tiny.few_buckets(), drafter="auto", **tiny.OFFLOADED) as llm,
    ):
        engine_of(llm).executor.streaming.link.bytes_per_second = bytes_per_second
        for prompt in prompts:
            assert tokens(llm, prompt) == tokens(plain, prompt)
    [said] = [message for message in caplog.messages if message.startswith("Self-drafting")]
    assert said.startswith(f"Self-drafting is {choice}") and "needs the link for" in said
    assert any("to the draft copy" in name for name in calls) == (choice == "on")


@pytest.mark.slow
def test_a_share_of_nothing_leaves_no_copy_and_no_program_for_one(talking_model, plain):
    prompt = random_prompt(100)
    with tiny.load(talking_model, tiny.few_buckets(), drafter="auto", draft_copy_share=0, **tiny.OFFLOADED) as llm:
        assert tokens(llm, prompt) == tokens(plain, prompt)
        assert not [program for program in engine_of(llm).warm_up.programs.all if "draft copy" in program.name]
