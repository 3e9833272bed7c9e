"""What is compiled when, and who waits for it."""

import io
import logging
import sys
import threading

import pytest

from pallas_kernels.runtime import Program
from specstream_jax import LLM
from specstream_jax.core import progress
from specstream_jax.engine import runtime
from specstream_jax.executor import program_set
from tests import tiny
from tests.specstream_jax.engine.helpers import GREEDY, but
from tests.tiny import engine_of, random_prompt


@pytest.fixture
def slow_compiler(monkeypatch):
    """The background compiles nothing until the event is set. Also gives what any other thread compiles."""
    go, compile_program, elsewhere = threading.Event(), Program.compile, []

    def compile_when_allowed(program):
        if threading.current_thread().name == "compile":
            go.wait(120)
        elif not program.ready:
            elsewhere.append(program.name)
        return compile_program(program)

    monkeypatch.setattr(Program, "compile", compile_when_allowed)
    yield go, elsewhere
    go.set()


@pytest.mark.parametrize("residency", ["offload", "gpu_first"])
def test_a_request_that_lacks_a_program_waits_alone(talking_model, plain, slow_compiler, residency):
    go, compiled_elsewhere = slow_compiler
    options = {"residency": residency, "tail_tokens": 48, "chunk_tokens": 16, "device_kv_bytes": 230_000}
    prompts, params = [random_prompt(400), random_prompt(5), random_prompt(6)], [GREEDY, GREEDY, but(max_tokens=200)]
    with tiny.load(talking_model, tiny.few_buckets(), **options) as llm:
        engine = engine_of(llm)
        engine.warm_up.in_background()
        compiled_elsewhere.clear()
        long, short, growing = requests = list(map(llm._llm_engine.requests.make, prompts, params))
        for request in requests:
            engine.add(request)
        while engine.step():
            pass
        assert short.done and not long.output_length
        assert 24 < growing.output_length < 200  # as far as it could go without offloading
        go.set()
        while engine.busy:
            engine.step()
        assert llm.stats().streamed_bytes > 0 and not compiled_elsewhere
    assert [each.result().token_ids for each in requests] == [
        each.token_ids for each in plain.generate(prompts, params)
    ]


@pytest.mark.slow
def test_a_second_question_on_a_document_compiles_nothing(talking_model, monkeypatch):
    monkeypatch.setattr(program_set, "CPU", tiny.small_gpu())
    document = random_prompt(200, 41)
    with LLM(talking_model, dtype="float32", **tiny.OFFLOADED | {"device_kv_bytes": 999_000}) as llm:
        llm.generate([*document, 5], but(max_tokens=1))
        compiled = Program.compiled
        llm.generate([*document, *[6] * 25], but(max_tokens=40, temperature=1, logprobs=2, presence_penalty=1))
        assert llm.stats().streamed_bytes > 0 and Program.compiled == compiled


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize(
    ("stderr", "level", "shown"),
    [(Terminal, 0, True), (Notebook, 0, True), (io.StringIO, 0, False), (Terminal, logging.WARNING, False)],
    ids=["terminal", "notebook", "pipe", "turned off"],
)
def test_a_person_sees_the_progress_of_a_call(plain, monkeypatch, stderr, level, shown):
    logger = logging.getLogger("specstream.progress")
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", stderr())
    logger.setLevel(level)
    try:
        plain.generate(random_prompt(100), but(max_tokens=1))
    finally:
        logger.setLevel(logging.NOTSET)
    assert ("Reading the prompt" in sys.stderr.getvalue()) == shown


def test_an_interruption_while_the_model_is_timed_leaves_the_llm_usable(talking_model, plain, tmp_path, monkeypatch):
    call = Program.__call__

    def interrupt(program, *arguments):
        results = call(program, *arguments)
        if program.name.startswith("layer"):
            raise KeyboardInterrupt  # with the frontier donated
        return results

    monkeypatch.setattr(runtime, "costs_folder", lambda: tmp_path)
    with tiny.load(talking_model, tiny.few_buckets(), drafter="suffix", **tiny.ALONE) as llm:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Program, "__call__", interrupt)
            llm.warm_up()
        assert llm.generate("a", GREEDY)[0].token_ids == plain.generate("a", GREEDY)[0].token_ids
