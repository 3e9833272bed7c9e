"""The checkpoint's own head. A miswired one still gives the right text, so these look at its logits and its drafts."""

import contextlib
import functools
from unittest import mock

import jax
import numpy as np
import pytest

from checkpoints_convert import Checkpoint
from offload import read_tokens
from pallas_kernels.runtime import Program
from specstream_jax import SamplingParams
from specstream_jax.core.options import Options
from specstream_jax.drafting import Drafter, ModelDrafter, SelfDrafter, SuffixDrafter
from specstream_jax.drafting.width import WidthController
from specstream_jax.executor.sampler import Role, SamplingScript
from tests import tiny
from tests.tiny import TINY, engine_of, random_prompt

MOE = TINY / "qwen3_5_moe"
OPTIONS = tiny.OFFLOADED | {"drafter": "self", "widths": 16, "max_num_seqs": 2, "draft_copy_bits": 16}
OPTIONS |= {"device_kv_bytes": "4MB"}
FUSED = tiny.small_gpu(buckets=(32,))
LAYERWISE = tiny.few_buckets().ending_at(32)
FIRST_RECORDED = 134
GREEDY = SamplingParams(max_tokens=33, temperature=0, ignore_eos=True)


def following(token):
    """A token is two digits, of 17 and of 16 values, and both count up."""
    return (token // 16 + 1) % 17 * 16 + (token + 1) % 16


def counting(name, tensor):
    """No layer adds anything. The head is right only with one digit from the token and one from the state before."""
    tokens = np.arange(272)
    digits = np.eye(48)[tokens // 16] + np.eye(48)[17 + tokens % 16]
    if "embed_tokens" in name:
        return digits
    if name == "lm_head.weight":
        return digits[np.argsort(following(tokens))]
    if name == "mtp.fc.weight":
        fc = np.zeros((48, 96))
        fc[np.arange(17), np.arange(17)] = 1
        fc[17 + (np.arange(16) + 1) % 16, 48 + 17 + np.arange(16)] = 1
        return fc
    return np.zeros_like(tensor)


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    return tiny.variant(tmp_path_factory.mktemp("counter"), of=MOE.name, change=counting)


@pytest.fixture(scope="module")
def configure():
    """An engine with nothing cached, and its head. Those of one config share their programs."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def load(model, program_set, **options):
            llm = stack.enter_context(tiny.load(model, program_set, **OPTIONS | options))
            return llm, engine_of(llm).drafter._inner._model

        def configure(model, drafter, width, program_set=LAYERWISE, **options):
            llm, head = load(model, program_set, **options)
            engine = engine_of(llm)
            engine.executor.recover()
            head.recover()
            shape = "tree" if "tree" in drafter else "chain"
            engine.drafter = ModelDrafter(head, 1.0, shape, SuffixDrafter() if "suffix" in drafter else None)
            if "self" in drafter:
                engine.drafter = SelfDrafter(engine.executor, engine.drafter, least_width=2, insists=True)
            engine.widths = WidthController([width])
            engine.reset_stats()
            return llm, head

        yield configure


class Dictation(SamplingScript):
    """The target follows a text. So does the head, but at every third position."""

    def __init__(self, text):
        self._text = text

    def token(self, role, node):
        position = len(node.request.tokens) + len(node.path)
        return self._text[position] + (role is Role.DRAFT and position % 3 == 0)

    def ranked(self, node, children):
        return {self.token(Role.DRAFT, node): 1.0}


def check_recorded_logits(llm, head, name):
    """Decodes along the end of the recorded prompt, and returns the positions from which the head drafted."""
    expected = tiny.expected(name)
    text = expected["prompt_ids"] + expected["greedy_ids"]
    sampler = head.executor._sampler
    rank = sampler.rank
    logits = {}

    def recording_rank(tiles, nodes):
        tiles = list(tiles)
        [(request, path), *_] = nodes
        if list(path) == head._windows[request].ahead:  # the root, whose state is the target's
            logits[len(request.tokens) + len(path) - 2] = jax.nn.log_softmax(np.asarray(tiles[0])[0])
        return rank(tiles, nodes)

    with (
        mock.patch.object(sampler, "rank", recording_rank),
        mock.patch.object(sampler, "_script", Dictation(text)),
        mock.patch.object(engine_of(llm).executor._sampler, "_script", Dictation(text)),
    ):
        [result] = llm.generate(text[: FIRST_RECORDED + 1], SamplingParams(max_tokens=18, temperature=0))
    recorded = list(zip(expected["mtp_greedy_ids"], expected["mtp_logprobs"], strict=True))
    for position, found in logits.items():
        token, logprob = recorded[position - FIRST_RECORDED]
        assert (int(found.argmax()), float(found.max())) == (token, pytest.approx(logprob, abs=1e-3)), position
    return sorted(logits), result


@pytest.mark.parametrize(
    ("name", "program_set", "options"),
    [
        ("qwen3_5_moe", LAYERWISE, {}),
        pytest.param("qwen3_5", FUSED, {"tensor_parallel": 2}, marks=pytest.mark.slow),
    ],
    ids=["moe", "dense, with a GPU's programs on two devices"],
)
def test_the_head_gives_its_recorded_logits_cold_and_from_a_cached_prefix(configure, name, program_set, options):
    llm, head = configure(TINY / name, "tree", 4, program_set, **options)
    for cached_tokens in (0, 128):
        positions, result = check_recorded_logits(llm, head, name)
        assert positions == [134, 137, 140, 143, 146, 149]
        assert result.cached_tokens == cached_tokens
    expected = tiny.expected(name)
    [result] = llm.generate(expected["prompt_ids"], SamplingParams(max_tokens=24, temperature=0))
    assert result.token_ids == expected["greedy_ids"]
    assert llm.stats().streamed_bytes > 0


def test_self_drafting_gives_the_head_the_states_of_its_inner_passes(configure):
    """The copy holds every page exactly, so they are the exact ones."""
    llm, head = configure(MOE, "self on tree", 16)
    positions, result = check_recorded_logits(llm, head, MOE.name)
    assert result.rounds == 2
    assert len(positions) >= 5


@pytest.mark.parametrize("drafter", ["chain", "tree", "suffix and tree"])
def test_a_head_that_is_right_is_accepted_in_full(configure, counter, drafter):
    llm, _ = configure(counter, drafter, 4)
    prompts = [random_prompt(70), [5], random_prompt(70)[:50]]
    for prompt, result in zip(prompts, llm.generate(prompts, GREEDY, trace=True), strict=True):
        assert result.token_ids == [following(token) for token in prompt[-1:] + result.token_ids[:-1]]
        assert result.rounds == 8
        assert [source.removeprefix("suffix+") for source in result.trace.sources].count("mtp") == 24


@pytest.mark.slow
def test_with_a_gpus_programs_it_follows_rounds_ahead_and_its_chain_adds_no_wait(counter):
    options = {"drafter": "mtp", "proposal_shape": "chain", "widths": 4, "dtype": "bfloat16", "host_embedding": True}
    with tiny.load(counter, FUSED, **tiny.ALONE, **options) as llm:
        engine = engine_of(llm)
        engine.widths = WidthController([1])
        stream = llm.stream(random_prompt(70), GREEDY)
        for _ in range(6):
            next(stream)
        engine.widths = WidthController([4])
        llm.reset_stats()
        with mock.patch.object(jax, "device_get", wraps=jax.device_get) as waits:
            list(stream)
        stats = llm.stats()
    assert stats.accepted_tokens == stats.draft_tokens > 15
    assert waits.call_count == stats.rounds


def test_a_head_that_is_right_saves_self_drafting_its_inner_passes(configure, counter):
    llm, _ = configure(counter, "self on tree", 16)
    engine = engine_of(llm)
    engine.drafter._inner_widths = WidthController([5])
    with mock.patch.object(engine.executor, "draft_with_hidden", wraps=engine.executor.draft_with_hidden) as passes:
        [result] = llm.generate(random_prompt(70), GREEDY)
    assert (result.rounds, passes.call_count) == (2, 2 * 15 // 5)


def test_the_head_is_not_asked_about_a_long_copy(configure, counter):
    llm, head = configure(counter, "suffix and tree", 4)
    text = [5]
    while len(text) < 60:
        text.append(following(text[-1]))
    with mock.patch.object(head, "score", side_effect=AssertionError):
        assert llm.generate(text + text[:20], GREEDY)[0].rounds == 8


@pytest.mark.parametrize(("drafter", "head_pages"), [("chain", 1), ("suffix and tree", 5), ("self on tree", 3)])
def test_same_seed_same_tokens_however_little_the_head_keeps(configure, drafter, head_pages):
    prompts = [random_prompt(90), random_prompt(90)[:70] + [4, 5] * 9, [7]]
    params = [SamplingParams(max_tokens=12, temperature=seed, top_k=3, seed=seed, ignore_eos=True) for seed in range(3)]
    llm, head = configure(MOE, drafter, 1)
    engine_of(llm).drafter = Drafter()
    expected = [result.token_ids for result in llm.generate(prompts, params)]

    llm, head = configure(MOE, drafter, 7)
    pages = head.executor.cache.pages
    taken = pages.take(max(0, pages.count - head_pages))
    assert [result.token_ids for result in llm.generate(prompts, params)] == expected
    assert llm.stats().draft_tokens > 0
    assert pages.used == len(taken)


def test_a_window_keeps_its_first_page_and_its_true_positions(configure, caplog):
    """The root's KV is computed twice: as it is written to the pool, and by the pass that drafts from it."""
    llm, head = configure(MOE, "tree", 2)
    pages = head.executor.cache.pages
    pages.take(pages.count - 4)
    head._windows._warned = False
    engine = engine_of(llm)
    with contextlib.closing(llm.stream(random_prompt(100), GREEDY)) as stream:
        next(stream)
        [request] = engine.scheduler.running
        engine.drafter.propose([request], [2])
        window = head._windows[request]
    assert list(window.pages) == [0, 4, 5, 6]
    store = head.executor.store
    written = read_tokens(store.pool[0], np.array(head._windows.slots(window, range(99, 100))))
    np.testing.assert_allclose(read_tokens(store.frontier[0], np.array([0])), written, atol=1e-5)
    assert "The MTP head sees only a window" in caplog.text


def test_a_cached_page_of_the_head_depends_on_one_more_token_and_on_the_salt(configure):
    llm, head = configure(MOE, "tree", 2)
    document = random_prompt(64)

    def pages_after(question, salt=None):
        stream = llm.stream(document + question, SamplingParams(max_tokens=9, cache_salt=salt))
        next(stream)
        [request] = engine_of(llm).scheduler.running
        found = dict(head._windows[request].pages)
        stream.close()
        return found

    first = pages_after([3, 4])
    same, other, salted = pages_after([3, 5]), pages_after([4, 4]), pages_after([3, 4], "salt")
    assert [same[number] for number in range(4)] == [first[number] for number in range(4)]
    assert list(other) == [0, 1, 2, 4]
    assert {salted[number] for number in range(4)}.isdisjoint(first[number] for number in range(4))


def test_a_preempted_request_drafts_as_well_as_before(configure, counter):
    llm, _ = configure(counter, "chain", 4)
    engine = engine_of(llm)
    streams = [llm.stream(random_prompt(40, seed), GREEDY) for seed in range(2)]
    for stream in streams:
        next(stream)
    engine.scheduler._preempt_youngest()
    for stream in streams:
        list(stream)
    stats = llm.stats()
    assert stats.preemptions == 1
    assert stats.accepted_tokens == stats.draft_tokens > 40


def test_every_program_of_the_head_is_listed(configure, counter):
    llm, head = configure(counter, "tree", 4)
    called = set()
    call = Program.__call__
    with mock.patch.object(Program, "__call__", lambda own, *given: called.add(own) or call(own, *given)):
        head.executor.load_costs()
        llm.generate(random_prompt(20), GREEDY)
    assert called <= set(engine_of(llm).warm_up.programs.all)


@pytest.mark.parametrize(
    ("options", "has_head"),
    [
        ({"drafter": "auto"}, True),
        ({"drafter": "mtp"}, True),
        ({"drafter": "suffix"}, False),
        ({"drafter": "none"}, False),
        ({"drafter": "auto", "draft_model": TINY / "qwen3"}, False),
    ],
    ids=str,
)
def test_the_head_is_read_only_where_it_drafts(options, has_head):
    with (
        mock.patch.object(Checkpoint, "read_mtp", autospec=True, side_effect=Checkpoint.read_mtp) as read,
        tiny.load(MOE, LAYERWISE, **OPTIONS | options) as llm,
    ):
        assert read.called == has_head
        if has_head:
            [head] = engine_of(llm).drafter.executors
            for name in ("embedding", "head"):
                assert head.weights.shared[name] is engine_of(llm).executor.weights.shared[name]


def test_asking_for_a_head_that_is_not_there_is_refused():
    with pytest.raises(ValueError, match=r"has no mtp\.\* tensors"):
        tiny.load(TINY / "qwen3", drafter="mtp")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drafter": "mtp", "draft_model": "other"}, "in place of a draft"),
        ({"drafter": "self", "draft_copy_share": 0}, "allows none"),
    ],
)
def test_options_that_contradict_the_drafter_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Options(model="any", **options)


@pytest.mark.slow
def test_the_default_drafter_chooses_its_widths_and_starts_over_after_an_interrupt():
    expected = tiny.expected(MOE.name)
    params = SamplingParams(max_tokens=24, temperature=0, logprobs=0)
    with tiny.load(MOE, LAYERWISE, **tiny.OFFLOADED | {"drafter": "auto", "device_kv_bytes": "4MB"}) as llm:
        engine = engine_of(llm)
        assert len(engine.widths.widths) > 1
        stream = llm.stream(expected["prompt_ids"], params)
        deltas = [next(stream)]
        # By then the device has committed the round's state, and the request has not taken its tokens.
        with (
            mock.patch.object(engine.scheduler, "update", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            engine.step()
        results = llm.generate([expected["prompt_ids"]] * 2, params)
        deltas += stream
        assert [token for delta in deltas for token in delta.token_ids] == expected["greedy_ids"]
        for result in results:
            assert result.token_ids == expected["greedy_ids"]
            np.testing.assert_allclose(result.logprobs, expected["greedy_logprobs"], atol=1e-3)
        assert llm.stats().draft_tokens > 0
        [head] = engine.drafter.executors
        assert (engine.executor.cache.slots.used, head.cache.pages.used) == (0, 0)
