"""An interruption, a failed request or another thread leaves the engine and its other requests whole."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from pallas_kernels.runtime import Program
from specstream_jax.core.logits_processors import logits_processors_for
from tests import tiny
from tests.specstream_jax.engine.helpers import GREEDY, but, held, outputs
from tests.tiny import engine_of, random_prompt


def test_an_interrupted_round_leaves_the_engine_and_other_requests_whole(configure, plain, monkeypatch):
    llm, prompt = configure(), random_prompt(90, 12)
    baseline, other = held(llm), llm.stream(prompt, GREEDY)
    tokens, call, calls = next(other).token_ids, Program.__call__, iter(range(40))

    def interrupt(program, *arguments):
        result = call(program, *arguments)
        if "chunks ahead" in program.name and next(calls) == 1:
            raise KeyboardInterrupt  # with the frontier and a staging buffer donated
        return result

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Program, "__call__", interrupt)
        llm.generate("interrupted", GREEDY)
    assert (
        tokens + [token for delta in other for token in delta.token_ids] == plain.generate(prompt, GREEDY)[0].token_ids
    )
    assert held(llm) == baseline


def test_ctrl_c_waits_for_the_round_and_keeps_what_is_cached(configure, monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    llm, prompt = configure(), random_prompt(200, 13)
    step, rounds = engine_of(llm).step, iter(range(99))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            engine_of(llm), "step", lambda: (next(rounds) == 2 and signal.raise_signal(signal.SIGINT), step())
        )
        llm.generate(prompt, GREEDY)
    assert llm.generate(prompt, GREEDY)[0].cached_tokens == 3 * 32


@pytest.mark.parametrize(
    ("owner", "method"), [("_forward", "start"), ("_store", "copy_to_host")], ids=["device", "pinned"]
)
def test_running_out_of_memory_fails_the_longest_request_alone(configure, plain, monkeypatch, owner, method):
    llm, prompts = configure(), [random_prompt(length, len(method)) for length in (90, 5)]
    executor, baseline = engine_of(llm).executor, held(llm)
    owner, pool, calls = getattr(executor, owner), list(executor._store.pool), iter(range(999))
    working = getattr(owner, method)

    def exhausted(*arguments):
        if method == "copy_to_host" or next(calls) == 1:  # pinned memory stays full
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")
        return working(*arguments)

    monkeypatch.setattr(owner, method, exhausted)
    with pytest.raises(MemoryError, match=r"Prompt 0: Out of memory.*host_kv_bytes or gpu_memory_util") as caught:
        llm.generate(prompts, GREEDY)
    assert outputs(caught.value.results[1:]) == outputs(plain.generate(prompts[1], GREEDY))
    assert all(array.is_deleted() for array in pool) and held(llm) == baseline


def test_nan_in_one_request_of_a_batch_spares_the_others_and_those_after_it(configure, plain, monkeypatch):
    llm, prompts = configure(), [random_prompt(length, 21) for length in (50, 20, 7)]
    shared, poison = engine_of(llm).executor.weights.shared, 270
    table = np.array(shared["embedding"])
    table[poison] = np.nan
    monkeypatch.setitem(shared, "embedding", jax.device_put(table, shared["embedding"].sharding))
    with pytest.raises(ValueError, match=r"Prompt 1: The logits .* not finite") as caught:
        llm.generate([prompts[0], [poison, *prompts[1] * 3], prompts[2]], but(logit_bias={poison: -100}))
    expected = outputs(plain.generate(prompts, but(logit_bias={poison: -100})))
    assert outputs(caught.value.results[::2]) == expected[::2] and caught.value.results[1] is None
    assert outputs(llm.generate(prompts, but(logit_bias={poison: -100}))) == expected


@pytest.mark.parametrize("backend", ["xla", pytest.param("pallas", marks=pytest.mark.slow)])
def test_a_draft_that_overflows_float16_fails_a_request_only_where_plain_decoding_does(tmp_path, backend):
    overflowing = 200

    def change(name, tensor):
        if "embed_tokens" in name:
            tensor[:, 0] = 0
            tensor[overflowing] = np.eye(tensor.shape[1])[0]
        if "layers.0.self_attn.v_proj" in name:
            tensor[0, 0] = 60_000
        return tensor

    drafts = []
    options = {"dtype": "float16", "drafter": lambda _: drafts, "widths": 2, "attention_backend": backend}
    with tiny.load(tiny.variant(tmp_path, change=change), tiny.few_buckets(), **options, **tiny.ALONE) as llm:
        alone = outputs(llm.generate([[5, 6, 7]], but(max_tokens=6)))
        drafts.append(overflowing)
        assert outputs(llm.generate([[5, 6, 7]], but(max_tokens=6))) == alone
        with pytest.raises(ValueError, match="output token 2 are not finite"):  # the draft is accepted
            llm.generate([[5, 6, 7]], but(logit_bias={overflowing: 100}))
        with pytest.raises(ValueError, match="output token 1 are not finite"):
            llm.generate([[5, overflowing, 6, 7]], GREEDY)


def test_calls_from_several_threads(configure, plain):
    llm, prompts, start = configure(), [random_prompt(40, seed) for seed in range(3)], threading.Barrier(3)
    with ThreadPoolExecutor(3) as threads:
        results = threads.map(lambda prompt: (start.wait(), llm.generate(prompt, GREEDY))[1][0], prompts)
        assert outputs(results) == outputs(plain.generate(prompts, GREEDY))


def test_a_grammar_that_needs_a_suppressed_token_says_so(plain):
    params = but(ignore_eos=False, response_format={"type": "json_object"}, repetition_penalty=1)
    maker = plain._llm_engine.requests
    request = maker.make([5, 6], params)
    request.logits_processors += logits_processors_for(params, [5, 6], suppressed=maker.encode("{"))
    [ended] = plain._llm_engine.run([request])
    assert "generation_config.json suppresses" in str(ended.error)


@pytest.mark.parametrize(
    "error",
    [
        ValueError("RESOURCE_EXHAUSTED: Out of memory allocating 31653888 bytes."),
        jax.errors.JaxRuntimeError("INTERNAL: Error dispatching computation: Out of memory allocating 8388608 bytes."),
    ],
    ids=["in a call", "in an earlier program"],
)
def test_the_engine_outlasts_a_lack_of_memory_even_for_its_own_recovery(configure, plain, monkeypatch, error):
    """These are the errors that JAX gives under a real limit."""
    llm = configure()

    def exhausted(*_):
        raise error

    with monkeypatch.context() as patch, pytest.raises(MemoryError, match="Out of memory allocating"):
        patch.setattr(Program, "__call__", exhausted)
        llm.generate("full", GREEDY)
    assert outputs(llm.generate("full", GREEDY)) == outputs(plain.generate("full", GREEDY))
