"""Models with recurrent layers. Transformers' recorded output is the judge, and then plain resident decoding."""

import contextlib

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from checkpoints_convert import convert
from pallas_kernels.runtime import Program
from specstream_jax.api.grammar.constraint import Constraint
from specstream_jax.core.proposal import Proposal
from specstream_jax.drafting import Drafter, DraftModel, ModelDrafter, SelfDrafter, SuffixDrafter
from specstream_jax.drafting.width import WidthController
from specstream_jax.engine import state_budget
from tests import tiny
from tests.specstream_jax.drafting.conftest import TakingTurns
from tests.specstream_jax.engine.conftest import KnowingDrafter
from tests.specstream_jax.engine.helpers import GREEDY, WORDS, but, outputs, sampling
from tests.tiny import engine_of, random_prompt

DENSE = "qwen3_5"
EXPERTS = "qwen3_5_moe"
CPU = tiny.few_buckets().ending_at(32)
GPU = tiny.small_gpu(buckets=(32,))
OFFLOADED = tiny.OFFLOADED | {"device_kv_bytes": "16MiB", "max_num_seqs": 4, "prefix_cache": False}
DRAFTERS = ["none", "right", "decoys", "chain", "tree", "suffix", "self on suffix", "self on chain", "turns on tree"]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return tiny.add_byte_tokenizer(tiny.variant(tmp_path_factory.mktemp("hybrid"), of=DENSE))


@pytest.fixture(scope="module")
def plain(hybrid):
    with tiny.load(hybrid, CPU, prefix_cache=False, **tiny.ALONE) as llm:
        yield llm


@pytest.fixture(scope="module")
def configure(hybrid, plain):
    """The draft model is the target itself, and the draft copy is exact. So a rejection shows a fault in drafting."""
    engines = {}

    def configure(programs, drafter, widths):
        if programs not in engines:
            options = OFFLOADED | {"draft_model": hybrid, "drafter": "self", "widths": 8, "draft_copy_bits": 16}
            with pytest.MonkeyPatch.context() as patch:  # fewer than a pass has, as for a real model
                patch.setattr(state_budget, "_FRONTIER_ROWS", 24)
                llm = stack.enter_context(tiny.load(hybrid, {"cpu": CPU, "gpu": GPU}[programs], **options))
            assert engine_of(llm).executor.shape.first_draft_row == 8
            engines[programs] = llm, engine_of(llm).drafter.executors[0]
        llm, draft = engines[programs]
        engine = engine_of(llm)
        engine.drafter = make_drafter(drafter, engine.executor, draft, plain)
        engine.widths = WidthController(widths)
        engine.reset_stats()
        return llm

    with contextlib.ExitStack() as stack:
        yield configure


def make_drafter(name, target, draft, plain):
    outer, _, inner = name.rpartition(" on ")
    if inner == "none":
        return Drafter()
    if inner in ("right", "decoys"):
        return KnowingDrafter(plain, decoys=inner == "decoys")
    proposer = SuffixDrafter() if inner == "suffix" else ModelDrafter(DraftModel(draft), 1.0, inner)
    if not outer:
        return proposer
    return (TakingTurns if outer == "turns" else SelfDrafter)(target, proposer, least_width=2, insists=True)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def check_recorded(llm, name=DENSE):
    expected = tiny.expected(name)
    [result] = llm.generate(expected["prompt_ids"], but(logprobs=0))
    assert result.token_ids == expected["greedy_ids"]
    np.testing.assert_allclose(result.logprobs, expected["greedy_logprobs"], atol=1e-3)
    return llm.stats()


def noting(monkeypatch, owner, method, note):
    """Gives a list that fills with what `note` makes of the arguments of each call."""
    notes = []
    call = getattr(owner, method)

    def noted(*arguments, **keywords):
        notes.append(note(*arguments, **keywords))
        return call(*arguments, **keywords)

    monkeypatch.setattr(owner, method, noted)
    return notes


def test_resident(plain):
    assert check_recorded(plain).streamed_bytes == 0


def test_a_prompt_is_scored_as_it_was_generated(plain):
    expected = tiny.expected(DENSE)
    [result] = plain.generate(expected["prompt_ids"] + expected["greedy_ids"], but(max_tokens=1, prompt_logprobs=0))
    np.testing.assert_allclose(result.prompt_logprobs[-24:], expected["greedy_logprobs"], atol=1e-3)


@pytest.mark.parametrize(
    ("programs", "drafter", "least_accepted"),
    [
        ("cpu", "decoys", 2.5),
        ("cpu", "chain", 5.5),
        ("cpu", "self on suffix", 5.5),
        slow("gpu", "none", 1),
        slow("gpu", "suffix", 1),
        slow("gpu", "chain", 5.5),
        slow("gpu", "tree", 1.5),
    ],
)
def test_offloaded(configure, plain, monkeypatch, programs, drafter, least_accepted):
    llm = configure(programs, drafter, [6])
    called = noting(monkeypatch, Program, "__call__", lambda program, *_: program)
    stats = check_recorded(llm)
    listed = [program for each in (llm, plain) for program in engine_of(each).warm_up.programs.all]
    assert not {program.name for program in set(called).difference(listed)}
    assert stats.streamed_bytes > 0 and stats.accept_length >= least_accepted


@pytest.mark.slow
def test_one_request_drafts_for_itself_inside_the_verification_of_another(configure, plain, monkeypatch):
    llm = configure("gpu", "turns on chain", [6])
    names = noting(monkeypatch, Program, "__call__", lambda program, *_: program.name)
    prompts = [random_prompt(96, seed) for seed in range(2)]
    params = but(max_tokens=31)
    assert outputs(llm.generate(prompts, params)) == outputs(plain.generate(prompts, params))
    assert llm.stats().accept_length == 6
    assert any("carrying" in name for name in names)


@pytest.mark.parametrize("length", [1, 2, 4])
def test_a_prompt_as_short_as_a_proposal_is_not_taken_for_one(configure, plain, length):
    llm = configure("cpu", "chain", [4])
    prompt = random_prompt(length)
    params = but(max_tokens=9)
    assert outputs(llm.generate(prompt, params)) == outputs(plain.generate(prompt, params))
    assert llm.stats().accept_length == 4


@pytest.mark.slow
@settings(max_examples=8)
@given(
    requests=st.lists(
        st.tuples(st.builds(random_prompt, st.integers(1, 5) | st.integers(1, 70), st.integers(0, 2)), sampling),
        min_size=1,
        max_size=5,
    ),
    programs=st.sampled_from(["gpu", "cpu"]),
    drafter=st.sampled_from(DRAFTERS),
    widths=st.sets(st.integers(1, 8), min_size=1, max_size=3),
)
@example([([7], GREEDY), (random_prompt(33), GREEDY)], "gpu", "decoys", {1, 8})
def test_same_seed_same_tokens(configure, plain, requests, programs, drafter, widths):
    prompts, params = map(list, zip(*requests, strict=True))
    llm = configure(programs, drafter, widths)
    assert outputs(llm.generate(prompts, params)) == outputs(plain.generate(prompts, params))


@pytest.mark.parametrize(("programs", "drafter", "width"), [("cpu", "self on chain", 4), slow("gpu", "none", 1)])
def test_a_prefill_chunk_rides_with_decoding(configure, plain, monkeypatch, programs, drafter, width):
    llm = configure(programs, drafter, [width])
    executor = engine_of(llm).executor
    kinds = noting(monkeypatch, executor, "submit", lambda batch, _: {entry.prefill for entry in batch.entries})
    prompts = [random_prompt(33), random_prompt(40)]
    params = but(max_tokens=12)
    stream = llm.stream(prompts[0], params)
    early = next(stream).token_ids
    [late] = llm.generate(prompts[1], params)
    early = early + [token for delta in stream for token in delta.token_ids]
    assert [early, late.token_ids] == [result.token_ids for result in plain.generate(prompts, params)]
    assert {True, False} in kinds


@pytest.mark.slow
def test_rounds_run_ahead_and_one_past_a_stop_leaves_nothing_in_the_slot(configure, plain, monkeypatch):
    llm = configure("gpu", "none", [1])
    ahead = noting(monkeypatch, engine_of(llm), "_start", lambda ahead=False: ahead)
    tokens = plain.generate([7], but(max_tokens=6))[0].token_ids
    params = but(stop_token_ids=tokens[-1:])
    assert [llm.generate([7], params)[0].token_ids for _ in range(2)] == [tokens] * 2
    assert ahead.count(True) >= 10


def test_timing_the_model_leaves_every_state_alone(configure, plain):
    llm = configure("cpu", "none", [1])
    executor = engine_of(llm).executor
    params = but(max_tokens=6)
    stream = llm.stream([7], params)
    tokens = next(stream).token_ids
    executor._timing._folder = executor._timing._passes = None  # so that it measures again
    executor.load_costs()
    assert executor.pass_seconds(list(executor.cache.histories), 1) > 0
    assert tokens + [token for delta in stream for token in delta.token_ids] == plain.generate([7], params)[0].token_ids


@pytest.mark.slow
def test_a_draft_whose_mask_is_late_enters_the_state_once(configure, plain, monkeypatch):
    params = but(WORDS, logprobs=0)
    [expected] = plain.generate([7], params)
    llm = configure("cpu", "none", [4])
    future = [7, *expected.token_ids]

    class Knowing(Drafter):
        def propose(self, requests, widths):
            return [Proposal.chain(future[len(requests[0].tokens) - 1 :][: widths[0]])]

    engine_of(llm).drafter = Knowing()
    finished = Constraint._finished
    monkeypatch.setattr(Constraint, "_finished", lambda own, path, wait: len(path) < 2 and finished(own, path, wait))
    [result] = llm.generate([7], params)
    assert result.token_ids == expected.token_ids
    np.testing.assert_allclose(result.logprobs, expected.logprobs, atol=1e-3)
    assert 1.5 < llm.stats().accept_length <= 2


@pytest.mark.slow
def test_with_experts_converted_and_on_two_devices(tmp_path):
    expected = tiny.expected(EXPERTS)
    text = expected["prompt_ids"] + expected["greedy_ids"]

    def two_right_and_one_wrong(tokens):
        return [*text[len(tokens) :][:2], 0]

    options = OFFLOADED | {"drafter": two_right_and_one_wrong, "widths": 4, "tensor_parallel": 2}
    with tiny.load(convert(tiny.TINY / EXPERTS, tmp_path / "converted"), CPU, **options) as llm:
        stats = check_recorded(llm, EXPERTS)
    assert stats.streamed_bytes > 0 and 2.5 < stats.accept_length <= 3


@pytest.mark.slow
def test_with_experts_under_each_drafter():
    folder = tiny.TINY / EXPERTS
    options = OFFLOADED | {"draft_model": folder, "drafter": "self", "widths": 4, "draft_copy_bits": 16}
    least_accepted = {"none": 1, "suffix": 1, "chain": 3.5, "tree": 1.5, "self on suffix": 3.5, "self on chain": 3.5}
    with tiny.load(folder, CPU, **options) as llm:
        engine = engine_of(llm)
        [draft] = engine.drafter.executors
        for name, least in least_accepted.items():
            engine.drafter = make_drafter(name, engine.executor, draft, plain=None)
            llm.reset_stats()
            stats = check_recorded(llm, EXPERTS)
            assert stats.streamed_bytes > 0 and stats.accept_length >= least, name
