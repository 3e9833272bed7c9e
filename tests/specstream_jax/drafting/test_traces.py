"""A trace tells what happened, and changes nothing."""

import dataclasses
import functools
import json
import math
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest
from matplotlib.figure import Figure

from specstream_jax import SamplingParams
from specstream_jax.core.proposal import Proposal
from specstream_jax.core.request import Request
from specstream_jax.core.trace import Round, Trace
from specstream_jax.drafting import FunctionDrafter
from tests import tiny
from tests.tiny import engine_of, random_prompt

GREEDY = SamplingParams(max_tokens=33, temperature=0, ignore_eos=True)
LOOPING = dataclasses.replace(GREEDY, presence_penalty=-2)  # so that there is something to copy


def check_rounds(result):
    """The rounds follow each other, and each one's accepted drafts are a path of its tree, and in the output."""
    trace = result.trace
    assert len(trace.rounds) == result.rounds
    assert "".join(trace.pieces) == result.text
    assert len(trace.sources) == len(trace.pieces) == len(result.token_ids)
    position = 1
    ended = 0.0
    for each in trace.rounds:
        assert each.position == position
        assert each.token_ids == result.token_ids[position:][: len(each.token_ids)]
        assert len(each.proposed) == len(each.parents) == len(each.drafters)
        assert [each.proposed[index] for index in each.accepted] == each.token_ids[: len(each.accepted)]
        assert [each.parents[index] for index in each.accepted] == [-1, *each.accepted][:-1]
        assert ended - 1e-9 <= each.ended - each.seconds < each.ended
        position += len(each.token_ids)
        ended = each.ended
    assert position == len(result.token_ids)
    assert json.loads(json.dumps(dataclasses.asdict(trace))) == dataclasses.asdict(trace)


@pytest.mark.parametrize(
    ("drafter", "width", "named"),
    [
        ("chain", 7, {"model"}),
        pytest.param("tree", 7, {"model"}, marks=pytest.mark.slow),
        pytest.param("suffix", 7, {"suffix"}, marks=pytest.mark.slow),
        pytest.param("function", 7, {"function"}, marks=pytest.mark.slow),
        ("self on suffix", 7, {"self"}),
        ("suffix", 1, set()),  # whose rounds are issued ahead
    ],
)
def test_a_trace_adds_up_to_the_stats_and_changes_nothing(configure, calls, drafter, width, named):
    prompt = random_prompt(100) + list(range(3, 256, 4))
    found = []
    for trace in (False, True):
        llm = configure(drafter, [width])
        engine_of(llm).warm_up.load_costs()
        llm.reset_prefix_cache()
        llm.reset_stats()
        calls.clear()
        [result] = llm.generate(prompt, GREEDY, trace=trace)
        del calls["transfer of 1 chunks"]  # with which an engine's first call also measures the link
        found.append((result.token_ids, result.rounds, llm.stats().draft_tokens, dict(calls)))
        assert (result.trace is not None) == (result._repr_html_() is not None) == trace
    assert found[0] == found[1]
    check_rounds(result)
    rounds = result.trace.rounds
    stats = llm.stats()
    assert {name for each in rounds for name in each.drafters} == named
    assert sum(len(each.proposed) for each in rounds) == stats.draft_tokens
    assert sum(source != "target" for source in result.trace.sources) == stats.accepted_tokens
    assert [each.width for each in rounds] == [min(width, GREEDY.max_tokens - each.position) for each in rounds]
    # Each pass streams every offloaded chunk once, whenever it was issued.
    chunks = [each.streamed_bytes / engine_of(llm).executor.shape.layout.offloaded_bytes for each in rounds]
    assert chunks == sorted(map(math.floor, chunks)) and chunks[0] > 0
    if width > 1:
        assert sum(each.streamed_bytes for each in rounds) == pytest.approx(stats.streamed_bytes, rel=0.05)


def test_a_round_that_is_issued_ahead_of_the_first_token_does_not_count_the_prefill(configure):
    [result] = configure("suffix", [1]).generate(random_prompt(3), GREEDY, max_tokens=3, trace=True)
    first = result.trace.rounds[0]
    assert first.ended - first.seconds >= result.first_token_seconds


def copied(tokens, count):
    """What followed each of the longest earlier occurrences of the text's end, by brute force."""
    for length in range(len(tokens) - 1, 0, -1):
        ends = [end for end in range(length, len(tokens)) if tokens[end - length : end] == tokens[-length:]]
        if ends:
            return [(tokens[end:] * count)[:count] for end in ends]
    return [[]]


def test_merged_drafters_are_each_credited_with_their_own(configure, near_draft):
    prompts = [random_prompt(40, seed) + list(range(3, 256, 5)) for seed in range(2)]
    results = configure("suffix and tree", [7]).generate(prompts, LOOPING, trace=True)
    seen = set()
    with tiny.load(near_draft, tiny.few_buckets(), **tiny.ALONE) as draft:
        for prompt, result in zip(prompts, results, strict=True):
            check_rounds(result)
            for each in result.trace.rounds:
                output = result.token_ids[: each.position]
                paths = Proposal([0, *each.proposed], [-1, *(parent + 1 for parent in each.parents)]).paths()
                for path, source in zip(paths[1:], each.drafters, strict=True):
                    seen.add(source)
                    matches = [list(path) == copy for copy in copied(prompt + output, len(path))]
                    assert any(matches) if "suffix" in source else not all(matches)
                    if source == "suffix+model" or (source == "suffix" and len(path) == 1):
                        so_far = output + list(path[:-1])
                        bias = dict.fromkeys(so_far, 2)  # the penalty, of which a new request knows nothing
                        [own] = draft.generate(prompt + so_far, GREEDY, max_tokens=1, logit_bias=bias)
                        assert (own.token_ids == [path[-1]]) == (source == "suffix+model")
    assert seen == {"suffix", "model", "suffix+model"}


def test_rounds_that_the_target_does_not_draft_for_name_the_inner_drafter(configure):
    short, long = configure("self on chain", [7]).generate(
        [random_prompt(3), random_prompt(100)], GREEDY, max_tokens=8, trace=True
    )
    assert set(short.trace.rounds[0].drafters) == {"model"}
    assert set(long.trace.rounds[0].drafters) == {"self"}
    assert 2 in [each.batch_size for each in short.trace.rounds]


@pytest.mark.slow
def test_streams_are_followed_through_the_tree_that_they_proposed_before_pruning():
    options = tiny.OFFLOADED | {"drafter": "streams", "widths": 4, "prune_ratio": 3}
    stored = tiny.TINY.parent / "streams_v1"
    with tiny.load(tiny.TINY / "qwen3", tiny.few_buckets(), speculative_streams=stored, **options) as llm:
        [result] = llm.generate(random_prompt(70, 5), GREEDY, trace=True)
        assert result.trace.sources.count("streams") == llm.stats().accepted_tokens > 0
    check_rounds(result)
    assert any(len(each.proposed) > each.width for each in result.trace.rounds)


def test_text_held_back_for_a_stop_string_stays_with_its_token(configure):
    llm = configure("chain", [7])
    prompt = random_prompt(9)
    [free] = llm.generate(prompt, GREEDY, trace=True)
    [held] = llm.generate(prompt, GREEDY, stop=free.text[:-1] + "never", trace=True)
    assert held.trace.pieces == free.trace.pieces
    [cut] = llm.generate(prompt, GREEDY, stop=free.text[9:14], trace=True)
    check_rounds(cut)
    assert cut.finish_reason == "stop" and cut.trace.pieces[-1] == ""


def test_a_draft_that_ends_the_output_is_credited(configure):
    prompt = random_prompt(9)
    varied = dataclasses.replace(GREEDY, presence_penalty=2)
    llm = configure("function", [7])
    text = prompt + llm.generate(prompt, varied, max_tokens=8)[0].token_ids
    engine_of(llm).drafter = FunctionDrafter(lambda so_far, width: text[len(so_far) :][: width - 1], 256)
    [result] = llm.generate(prompt, varied, stop_token_ids=[text[12]], trace=True)
    check_rounds(result)
    assert result.trace.sources == ["target", "function", "function", "function"]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda tokens, width: [width], 5),
        (lambda tokens, count: [count], 5),
        (lambda tokens, other=1, *, width=2: [width], 5),
        (lambda tokens, ngram=3: [ngram], 3),
        (lambda *arguments: [len(arguments)], 1),
        (functools.partial(lambda tokens, width: [width], width=2), 2),
        (reversed, 9),
        (iter, 9),  # which has no signature
    ],
)
def test_a_function_gets_the_width_only_if_it_asks(function, expected):
    [proposal] = FunctionDrafter(function, 256).propose([Request([9], GREEDY, 99)], [5])
    assert proposal.tokens == [9, expected]


def test_only_the_last_delta_has_the_counts(configure):
    llm = configure("chain", [7])
    prompt = random_prompt(100)
    llm.generate(prompt, GREEDY)
    [result] = llm.generate(prompt, GREEDY)
    *earlier, last = [
        (each.prompt_tokens, each.cached_tokens, each.output_tokens) for each in llm.stream(prompt, GREEDY)
    ]
    assert set(earlier) == {(None, None, None)}
    assert last == (100, result.cached_tokens, 33) and result.cached_tokens > 0


def shown(trace):
    """The tags of its HTML, and the text between them."""
    page = SimpleNamespace(tags=set(), text=[])
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _: page.tags.add(tag)
    parser.handle_data = page.text.append
    parser.feed(trace._repr_html_())
    return page


ROUNDS = [
    Round(4, [2, 3, 9], [-1, 0, 1], ["suffix", "model", "model"], [0, 1], [2, 3, 4], 1, 1, 1024, 0.5, 2.0),
    Round(2, [9], [-1], ["model"], [], [5], 4, 1, 1024, 0.25, 2.25),
]


def test_the_text_stays_text():
    pieces = ["</pre><script>", "alert(1)</script>", " &amp; ", '"$x$"', "\n"]
    page = shown(Trace(ROUNDS, [1, 2, 3, 4, 5], pieces))
    assert page.tags == {"pre", "span", "div"}
    assert page.text[:5] == pieces
    assert {"target, with no draft: 3", "draft model: 1", "copied from the context: 1"} <= set(page.text)


def test_with_no_text_and_no_rounds_it_shows_the_ids():
    trace = Trace([], [7], [""])
    assert shown(trace).text[0] == "7 "
    assert not trace.plot(Figure().subplots()).patches


def test_the_plot_stacks_each_rounds_tokens_over_its_time():
    axes = Trace(ROUNDS, [1, 2, 3, 4, 5], [""] * 5).plot(Figure().subplots())
    bars = {each.get_label(): [tuple(bar.get_bbox().extents) for bar in each] for each in axes.containers}
    assert bars["target, with no draft"] == [(1.5, 0, 2, 1), (2, 0, 2.25, 1)]
    assert bars["copied from the context"][0] == (1.5, 2, 2, 3)
