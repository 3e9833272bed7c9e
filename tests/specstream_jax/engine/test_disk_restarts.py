"""Whatever happens to the model or the folder between two runs, the answer is that of a run with no disk tier."""

import contextlib
import errno
import functools
import os
import signal
import subprocess
import sys
import time

import pytest

from offload.disk import format
from tests import tiny
from tests.specstream_jax.engine.helpers import but
from tests.specstream_jax.engine.test_fingerprint import flip_last_bit
from tests.tiny import engine_of, random_prompt

QWEN = tiny.TINY / "qwen3"
PARAMS = but(max_tokens=5, logprobs=1)
PAGE, CHUNK = 64, 128
OPTIONS = {"chunk_tokens": CHUNK, "tail_tokens": 16, "max_num_seqs": 2, "device_kv_bytes": "768KiB"}
WHOLE = 3 * CHUNK + PAGE  # the tokens of a prompt that can be reused
PROMPT = random_prompt(WHOLE + 9)


def start(folder, model=QWEN, **options):
    return tiny.load(model, tiny.few_buckets(), disk_kv_dir=folder, **OPTIONS | options)


def run(folder, model=QWEN, prompt=PROMPT, params=PARAMS, **options):
    with start(folder, model, **options) as llm:
        return llm.generate(prompt, params)[0]


@functools.cache
def cold(seed=0):
    return run(None, prompt=random_prompt(len(PROMPT), seed))


def assert_same(result, expected, cached_tokens):
    """A tiny model's tokens depend little on its KV, so their probabilities are compared too."""
    assert result.cached_tokens == cached_tokens
    assert result.token_ids == expected.token_ids
    assert result.logprobs == pytest.approx(expected.logprobs, abs=1e-5)


def files(folder):
    return set(folder.rglob("*.kv"))


def size(folder):
    return sum(file.stat().st_size for file in files(folder))


def chunk_files(folder):
    """Of the one prompt that is there, in its order."""
    by_parent = {format.read_header(file).parent: file for file in files(folder) if not file.stem.endswith(b"p".hex())}
    chain = [by_parent[None]]
    while following := by_parent.get(bytes.fromhex(chain[-1].stem)):
        chain.append(following)
    return chain


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 0x40
    file.write_bytes(data)


def cut(file):
    os.truncate(file, file.stat().st_size // 2)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "kv"


@pytest.fixture
def filled(folder):
    assert_same(run(folder), cold(), cached_tokens=0)
    return folder


def test_one_changed_bit_of_the_weights_is_a_miss_though_the_size_and_time_stay(filled, tmp_path):
    model = tiny.variant(tmp_path / "model")
    assert_same(run(filled, model), cold(), cached_tokens=WHOLE)
    weights = model / "model.safetensors"
    before = weights.stat()
    flip_last_bit(model, "model.layers.0.self_attn.k_proj.weight")
    assert (weights.stat().st_size, weights.stat().st_mtime_ns) == (before.st_size, before.st_mtime_ns)
    assert_same(run(filled, model), run(None, model), cached_tokens=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"rope_scaling": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 512}},
        {"dtype": "bfloat16"},
        {"tensor_parallel": 2},
    ],
    ids=["rope", "dtype", "devices"],
)
def test_other_settings_miss_and_then_keep_their_own_kv(filled, change):
    expected = run(None, **change)
    assert_same(run(filled, **change), expected, cached_tokens=0)
    assert_same(run(filled, **change), expected, cached_tokens=WHOLE)
    assert_same(run(filled), cold(), cached_tokens=WHOLE)


@pytest.mark.parametrize("damage", [flip_a_bit, cut, os.remove])
def test_a_damaged_file_is_logged_once_computed_again_and_replaced(filled, damage, caplog):
    file = chunk_files(filled)[0]
    sound = file.read_bytes()
    with start(filled) as llm:
        damage(file)
        (result,) = llm.generate(PROMPT, PARAMS)
        stats = llm.stats()
    assert 0 < result.cached_tokens <= WHOLE - CHUNK  # what follows the gap is still of use
    assert_same(result, cold(), cached_tokens=len(PROMPT) - stats.prefill_tokens)
    assert stats.disk_failed_reads == caplog.text.count(str(file)) == 1
    assert len(file.read_bytes()) == len(sound)
    assert_same(run(filled), cold(), cached_tokens=WHOLE)


def test_a_full_disk_fails_no_request_and_keeps_what_fitted(folder, monkeypatch, caplog):
    write = format.write

    def write_until_full(file, pieces, progress):
        if files(folder):
            write(file, pieces[:3], progress)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(file, pieces, progress)

    with monkeypatch.context() as patch:
        patch.setattr(format, "write", write_until_full)
        assert_same(run(folder), cold(), cached_tokens=0)
    assert caplog.text.count(os.strerror(errno.ENOSPC)) == 1
    assert {file.name for file in folder.rglob("*") if file.is_file()} == {"ledger", chunk_files(folder)[0].name}
    assert_same(run(folder), cold(), cached_tokens=CHUNK)
    assert_same(run(folder), cold(), cached_tokens=WHOLE)


def test_the_cap_evicts_the_least_recently_used_and_none_of_the_users_files(filled):
    cap = size(filled) * 5 // 2
    own = [filled / "notes.kv", chunk_files(filled)[0].with_name("notes.kv")]
    for file in own:
        file.write_text("mine")

    def ask(seed, cap):
        result = run(filled, prompt=random_prompt(len(PROMPT), seed), disk_kv_bytes=cap)
        assert size(filled) <= cap
        assert_same(result, cold(seed), result.cached_tokens)
        return result.cached_tokens

    assert [ask(seed, cap) for seed in (1, 0, 2, 0)] == [0, WHOLE, 0, WHOLE]
    assert ask(1, cap) < WHOLE
    start(filled, disk_kv_bytes=cap // 4).close()
    assert size(filled) <= cap // 4
    assert CHUNK <= ask(1, cap // 4) < WHOLE  # a prompt loses its end first
    assert [file.read_text() for file in own] == ["mine", "mine"]


def test_a_salt_finds_only_its_own_kv(folder):
    ann, bob = (but(PARAMS, cache_salt=salt) for salt in ("ann", "bob"))
    with start(folder) as llm:
        llm.prefill(PROMPT, ann)
    with start(folder) as llm:
        for params, cached_tokens in ((bob, 0), (PARAMS, 0), (ann, WHOLE)):
            assert_same(llm.generate(PROMPT, params)[0], cold(), cached_tokens)


def test_kv_that_appears_between_two_requests_of_a_call_stalls_neither(filled, monkeypatch):
    """As when another process has just written it: the younger request is then the one that reads it."""
    with start(filled) as llm:
        engine = engine_of(llm)
        restorer = engine.executor.tier.restorer
        advance = restorer.advance

        def find_nothing_once(*_):
            monkeypatch.setattr(restorer, "advance", advance)
            return False

        monkeypatch.setattr(restorer, "advance", find_nothing_once)
        requests = [llm._llm_engine.requests.make(PROMPT, PARAMS) for _ in range(2)]
        for request in requests:
            engine.add(request, call="one")
        deadline = time.monotonic() + 60
        while engine.busy and time.monotonic() < deadline:
            engine.step()
        assert not engine.busy
        for request in requests:
            assert_same(request.result(), cold(), cached_tokens=WHOLE)


@pytest.mark.slow
def test_a_hybrid_resumes_from_its_snapshot_and_survives_its_loss(folder):
    hybrid = functools.partial(run, model=tiny.TINY / "qwen3_5", device_kv_bytes="8MiB")
    expected = hybrid(None)
    assert_same(hybrid(folder), expected, cached_tokens=0)
    assert_same(hybrid(folder), expected, cached_tokens=WHOLE)
    for file in files(folder):
        if file.stem.endswith(b"s".hex()):
            flip_a_bit(file)
    assert_same(hybrid(folder), expected, cached_tokens=0)
    assert_same(hybrid(folder), expected, cached_tokens=WHOLE)


def stop_in_the_second_write(folder):
    write = format.write

    def write_a_part(file, pieces, progress):
        if not files(folder):
            return write(file, pieces, progress)
        write(file, pieces[:3], progress)
        file.flush()
        print("writing", flush=True)
        sys.stdin.read()

    format.write = write_a_part
    run(folder)


def answer_and_leave_without_closing(folder):
    global left_open
    left_open = start(folder)
    print("ready", flush=True)
    sys.stdin.readline()
    for seed in (0, 1):
        print(left_open.generate(random_prompt(len(PROMPT), seed), PARAMS)[0].token_ids, flush=True)


@contextlib.contextmanager
def child(function, folder):
    name = function.__name__
    code = f"import pathlib, sys; from {__name__} import {name}; {name}(pathlib.Path(sys.argv[1]))"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", code, folder], cwd=tiny.TINY.parents[2], text=True, **pipes
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.slow
def test_kill_9_during_a_write_leaves_whole_files_and_a_usable_folder(folder):
    expected = cold()
    with child(stop_in_the_second_write, folder) as process:
        assert process.stdout.readline() == "writing\n"
        process.kill()
        assert process.wait() == -signal.SIGKILL
    with start(folder) as llm:
        assert_same(llm.generate(PROMPT, PARAMS)[0], expected, cached_tokens=CHUNK)
        assert llm.stats().disk_failed_reads == 0
    assert {file.name for file in folder.rglob("*") if file.is_file() and file.suffix != ".kv"} == {"ledger"}
    assert_same(run(folder), expected, cached_tokens=WHOLE)


@pytest.mark.slow
def test_two_processes_write_at_once_and_each_finds_what_the_other_wrote(folder):
    expected = [cold(seed) for seed in range(3)]
    prompts = [random_prompt(len(PROMPT), seed) for seed in range(3)]
    with child(answer_and_leave_without_closing, folder) as process, start(folder) as llm:
        assert process.stdout.readline() == "ready\n"
        assert_same(llm.generate(prompts[2], PARAMS)[0], expected[2], cached_tokens=0)
        print(file=process.stdin, flush=True)
        (raced,) = llm.generate(prompts[0], PARAMS)
        assert_same(raced, expected[0], raced.cached_tokens)
        assert process.stdout.read() == f"{expected[0].token_ids}\n{expected[1].token_ids}\n"
        assert process.wait() == 0
        llm.reset_prefix_cache()
        engine_of(llm).disk.refresh().result()
        for prompt, answer in zip(prompts, expected, strict=True):
            assert_same(llm.generate(prompt, PARAMS)[0], answer, cached_tokens=WHOLE)
        assert llm.stats().disk_failed_reads == 0
        assert llm.stats().disk_kv_used_bytes == size(folder)
