"""Real workers in real processes, healthy and not. Nothing that they do may change a token."""

import contextlib
import json
import random
import re
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import zmq

from launch.main import run
from specstream_jax import SamplingParams
from specstream_jax.draft_worker.admission import Admission
from specstream_jax.draft_worker.drafters import SerialDrafter
from specstream_jax.draft_worker.profile import read_profile
from specstream_jax.draft_worker.spectre import ModeSwitch
from tests import tiny
from tests.tiny import engine_of, random_prompt

PROMPTS = [random_prompt(length) for length in (3, 70, 150)]
PARAMS = [
    SamplingParams(max_tokens=30, ignore_eos=True, **fields)
    for fields in ({"temperature": 0}, {"temperature": 0.8, "seed": 7}, {"top_k": 9, "seed": -1, "presence_penalty": 1})
]
PATIENT = {"widths": 4, "draft_timeout": 60, **tiny.OFFLOADED}


@contextlib.contextmanager
def target(model, **options):
    with tiny.load(model, tiny.few_buckets(), **PATIENT | options) as llm:
        yield llm


@pytest.fixture(scope="module")
def check(talking_model):
    """Runs the requests, with `meanwhile` called in the middle of one, and returns the accept length."""
    with target(talking_model, draft_timeout=5) as plain:
        expected = [result.token_ids for result in plain.generate(PROMPTS, PARAMS)]

    def check(llm, meanwhile=lambda: None):
        llm.reset_stats()
        stream = llm.stream(PROMPTS[0], PARAMS[0])
        deltas = [next(stream), next(stream)]
        meanwhile()
        others = [result.token_ids for result in llm.generate(PROMPTS[1:], PARAMS[1:])]
        assert [[token for delta in (*deltas, *stream) for token in delta.token_ids], *others] == expected
        return llm.stats().accept_length

    return check


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline


@contextlib.contextmanager
def impatient(llm):
    engine_of(llm).drafter.link._timeout = 0.3
    try:
        yield
    finally:
        engine_of(llm).drafter.link._timeout = 60


@pytest.fixture(scope="module")
def co_resident(talking_model, near_draft):
    with target(talking_model, draft_model=near_draft, draft_placement="process") as llm:
        yield llm


def worker_of(llm):
    folder = engine_of(llm).drafter.link._endpoint.address.removeprefix("ipc://").removesuffix("/draft")
    [keeper] = (child for child in psutil.Process().children() if folder in child.cmdline())
    [worker] = keeper.children()
    return worker


def test_a_co_resident_draft_with_grants_and_without(co_resident, check, monkeypatch):
    engine = engine_of(co_resident)
    accept_length = check(co_resident)
    assert accept_length > 1.3
    monkeypatch.setattr(engine.drafter, "admission", Admission(budget=float("inf")))
    until(lambda: check(co_resident) == accept_length and engine.drafter.counts()["overlapped_steps"])
    monkeypatch.setattr(engine, "drafter", SerialDrafter(engine.drafter.link))
    assert check(co_resident) == accept_length


def test_a_frozen_worker(co_resident, check):
    worker = worker_of(co_resident)
    try:
        with impatient(co_resident):
            check(co_resident, worker.suspend)
        assert co_resident.stats().draft_outages == 1
    finally:
        worker.resume()
    until(lambda: check(co_resident) > 1.3)


def test_a_killed_worker_is_started_again(co_resident, check, caplog):
    worker = worker_of(co_resident)
    check(co_resident, worker.kill)
    assert co_resident.stats().draft_outages == 1
    until(lambda: check(co_resident) > 1.3)
    assert worker_of(co_resident).pid != worker.pid
    assert "goes on without it" in caplog.text and "speculation resumes" in caplog.text


def test_closing_ends_the_worker_and_removes_its_socket(co_resident):
    worker, address = worker_of(co_resident), engine_of(co_resident).drafter.link._endpoint.address
    co_resident.close()
    assert not worker.is_running()
    assert not Path(address.removeprefix("ipc://")).parent.exists()


def test_a_worker_that_cannot_start_is_an_error(talking_model, near_draft, monkeypatch, capfd):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    with pytest.raises(ValueError, match="ended as it started"):
        tiny.load(talking_model, draft_model=near_draft, draft_placement="process", tensor_parallel=2)
    assert "tensor_parallel=2 needs" in capfd.readouterr().err


@pytest.mark.slow
def test_calibrate_writes_a_profile_and_a_plot(talking_model, near_draft, tmp_path, monkeypatch):
    monkeypatch.setattr("specstream_jax.executor.program_set.CPU", tiny.few_buckets())
    (tmp_path / "in").write_text(json.dumps({"prompt_ids": random_prompt(900), "max_tokens": 40, "ignore_eos": True}))
    options = {"draft_model": near_draft, "dtype": "float32", "host_kv_bytes": "64MiB", "input": tmp_path / "in"}
    flags = [f"--{name}={value}" for name, value in (PATIENT | options).items()]
    assert run(["calibrate", str(talking_model), *flags, f"--output={tmp_path / 'profile.json'}"]) == 0
    [allocation] = read_profile(tmp_path / "profile.json").allocations
    assert allocation.decode_tokens_per_s > 0
    assert (tmp_path / "profile.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture(scope="module")
def server(near_draft, tmp_path_factory):
    """A small model that serves its own users and drafts. Gives both addresses."""
    model = tiny.add_byte_tokenizer(tiny.variant(tmp_path_factory.mktemp("server"), of=near_draft))
    log = model / "log"
    flags = [
        "--port=0",
        "--draft_listen=127.0.0.1:*",
        "--dtype=float32",
        "--device_kv_bytes=1000000",
        "--chunk_tokens=16",
    ]
    command = [sys.executable, "-m", "launch", "serve", model, *flags, "--host_kv_bytes=0"]
    with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr) as process:
        try:
            until(lambda: time.sleep(0.1) or "Serving" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield [re.search(rf"{scheme}://\S+", log.read_text())[0] for scheme in ("tcp", "http")]
        finally:
            process.terminate()


@pytest.mark.parametrize("mode", ["serial", "ordinary", "parallel", "hybrid"])
def test_a_remote_draft_in_every_mode(talking_model, server, check, mode, monkeypatch):
    # A tiny target is no slower than its draft, and would always wait for it.
    monkeypatch.setattr(ModeSwitch, "draft_is_the_bottleneck", lambda self, *_: not self._accept_length)
    with target(talking_model, draft_address=server[0], draft_mode=mode) as llm:
        until(lambda: check(llm) > (1.3 if mode in ("serial", "ordinary") else 1))
        if mode != "hybrid":
            assert bool(engine_of(llm).drafter.counts()["parallel_rounds"]) == (mode == "parallel")


def test_the_server_answers_its_own_users_while_it_drafts(talking_model, server, check):
    def ask():
        body = json.dumps({"prompt": "Hi", "max_tokens": 100, "temperature": 0, "ignore_eos": True}).encode()
        with urllib.request.urlopen(f"{server[1]}/completions", body) as response:
            return json.load(response)["choices"][0]["text"]

    with target(talking_model, draft_address=server[0]) as llm, ThreadPoolExecutor(1) as user:
        answers = []
        assert check(llm, lambda: answers.append(user.submit(ask))) > 1
        assert answers[0].result() == ask()


def test_the_handshake_refuses_another_tokenizer_and_an_absent_server(server, talking_model, tmp_path):
    with pytest.raises(ValueError, match="tokenizer differs"):
        tiny.load(tiny.add_byte_tokenizer(tiny.variant(tmp_path), reverse=True), draft_address=server[0])
    with pytest.raises(ValueError, match="No draft worker answers"):
        tiny.load(talking_model, draft_address=f"ipc://{tmp_path}/none", draft_timeout=0.1)


class Network(threading.Thread):
    """Stands between target and worker. `fault(message, held)` returns what to deliver."""

    def __init__(self, worker_address):
        super().__init__(daemon=True)
        self.context, self.fault, self.open = zmq.Context(), None, True
        self.sides = [self.context.socket(zmq.DEALER) for _ in range(2)]
        self.address = f"127.0.0.1:{self.sides[0].bind_to_random_port('tcp://127.0.0.1')}"
        self.sides[1].connect(worker_address)
        self.start()

    def run(self):
        held = {side: [] for side in self.sides}
        while self.open:
            for side in zmq.select(self.sides, [], [], 0.05)[0]:
                message, fault = side.recv(), self.fault
                for delivered in fault(message, held[side]) if fault else [message]:
                    with contextlib.suppress(zmq.Again):
                        self.sides[side is self.sides[0]].send(delivered, zmq.NOBLOCK)
        self.context.destroy(linger=0)


@pytest.fixture(scope="module")
def networked(talking_model, server):
    network = Network(server[0])
    with target(talking_model, draft_address=network.address, draft_mode="ordinary") as llm:
        yield llm, network
    network.open = False
    network.join()


def test_messages_that_are_lost_repeated_reordered_or_garbage(networked, check):
    (llm, network), rng = networked, random.Random(0)

    def unreliable(message, held):
        held.append(message)
        garbage = rng.choice([rng.randbytes(20), message[:-3], b""])
        return rng.choice([[], [message, message], [garbage, message], [message, rng.choice(held[-9:])], [message]])

    network.fault = unreliable
    assert check(llm) > 1.3
    assert llm.stats().draft_messages_dropped > 10


@pytest.mark.parametrize(
    "fault",
    [lambda *_: [], lambda message, _: [message[::-1]], lambda message, _: time.sleep(0.1) or [message]],
    ids=["silent", "only garbage", "slow"],
)
def test_speculation_stops_and_resumes(networked, check, fault):
    llm, network = networked
    network.fault = None
    until(lambda: check(llm) > 1.3)
    with impatient(llm):
        check(llm, lambda: setattr(network, "fault", fault))
    assert llm.stats().draft_outages >= 1
    network.fault = None
    until(lambda: check(llm) > 1.3)
