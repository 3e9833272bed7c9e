"""The app and its engine in this process, where a test can hold either up."""

import asyncio
import functools
import json
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from starlette.testclient import TestClient

from specstream_jax import SamplingParams
from specstream_jax.protocols.json_text import MAX_DIGITS
from specstream_jax.protocols.routes import ADAPTERS, QUERIES
from specstream_jax.serving import lanes
from specstream_jax.serving.answer import WRITE_BYTES
from specstream_jax.serving.app import Service
from specstream_jax.serving.clients import key_id
from specstream_jax.serving.guard import Guard, replay
from specstream_jax.serving.options import ServerOptions
from tests import tiny
from tests.specstream_jax.serving.servers import (
    FORMAT,
    HI,
    KEY,
    OTHER_KEY,
    SMALL,
    eventually,
    gather,
)

IDS = {"return_token_ids": True}


@pytest.fixture(scope="module")
def llm(talking_model):
    with tiny.load(talking_model, tiny.few_buckets(), **SMALL, max_context=320, host_kv_bytes=0) as llm:
        yield llm


@pytest.fixture
def service(llm, monkeypatch):
    monkeypatch.setattr(tiny.engine_of(llm).warm_up, "in_background", lambda: None)
    service = Service(llm._llm_engine, ServerOptions())
    yield service
    service.worker.stop()
    service.worker.join()


async def post(service, body, send=None, path="/v1/completions"):
    """The ASGI messages of the response, unless they go to `send`."""
    messages = []

    async def keep(message):
        messages.append(message)

    scope = {"type": "http", "method": "POST", "path": path, "headers": []}
    await service.app(scope, replay(json.dumps(body).encode()), send or keep)
    return messages


def saying(path, text):
    """A small body for any route of the table."""
    messages = [{"role": "user", "content": text}]
    return {
        "/v1/chat/completions": {"messages": messages},
        "/v1/completions": {"prompt": text},
        "/v1/responses": {"input": text},
        "/v1/messages": {"messages": messages, "max_tokens": 16},
        "/v1/messages/count_tokens": {"messages": messages},
        "/tokenize": {"prompt": text},
        "/detokenize": {"tokens": list(text.encode())},
    }[path]


async def guarded_post(service, path, body, key=KEY, hangs_up=None):
    """The status, once the call has ended."""
    incoming = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
    sent = asyncio.Queue()
    scope = {"type": "http", "method": "POST", "path": path, "headers": [(b"authorization", f"Bearer {key}".encode())]}
    guard = Guard(service.app, {key_id(each.encode()) for each in (KEY, OTHER_KEY)}, max_body_bytes=4096)
    call = asyncio.create_task(guard(scope, incoming.get, sent.put))
    if hangs_up:
        await hangs_up.wait()
        incoming.put_nowait({"type": "http.disconnect"})
    await asyncio.wait_for(call, 60)
    return None if sent.empty() else sent.get_nowait()["status"]


@pytest.mark.parametrize("path", [*ADAPTERS, *QUERIES])
def test_the_key_the_limits_and_cancellation_hold_on_every_route(service, llm, monkeypatch, path):
    engine = tiny.engine_of(llm)
    body = saying(path, "Hi")
    status = functools.partial(guarded_post, service, path)
    monkeypatch.setattr(engine, "step", lambda: time.sleep(0.001) or [])  # requests stay open

    async def main():
        assert await status(body, key="wrong") == 401
        assert await status(saying(path, "x" * 5000)) == 413
        assert await status(body | {"metadata": {"number": 10**MAX_DIGITS}}) == 400
        assert await status(body | {"model": "other"}) == 404
        if path in QUERIES:
            assert await status(body) == 200
            return
        assert await status(saying(path, "x" * 400)) == 400  # past the context
        with service.worker.reserving(llm._llm_engine.options.most_requests + ServerOptions().max_queued_requests):
            assert await status(body) == 429

        hangs_up = asyncio.Event()
        whole = asyncio.create_task(status(body, KEY, hangs_up))
        streamed = asyncio.create_task(status(body | {"stream": True}, OTHER_KEY, hangs_up))
        await asyncio.to_thread(eventually, lambda: len(engine.scheduler.waiting) == 2)
        assert len({request.params.cache_salt for request in engine.scheduler.waiting}) == 2
        hangs_up.set()
        assert await asyncio.gather(whole, streamed) == [None, 200]
        await asyncio.to_thread(eventually, lambda: not engine.busy)

    asyncio.run(main())


def test_the_vocabulary_is_indexed_before_any_request(llm, request, monkeypatch):
    vars(llm._llm_engine.requests).pop("_grammars", None)
    maker = request.getfixturevalue("service")._maker
    monkeypatch.delattr("llguidance.LLTokenizer")
    assert maker.make([5], SamplingParams(response_format=FORMAT)).logits_processors


@pytest.mark.parametrize(
    "slow", [{"response_format": FORMAT}, {"user": "u" * 100_000}], ids=["schemas", "large bodies"]
)
def test_slow_preparations_hold_up_no_quick_one_and_stop_when_nobody_waits(service, monkeypatch, slow):
    maker = service._maker
    begun = queue.SimpleQueue()

    def make_choices(prompt, params, tools, count, cancelled, grammars, real=maker.make_choices):
        if params.seed == 13:
            begun.put(cancelled)
            cancelled.wait(60)
        return real(prompt, SamplingParams(max_tokens=1))

    async def main():
        count = 2 * max(lanes.THREADS.values())
        hangs_up, *others = [
            asyncio.create_task(post(service, {"prompt": "a", "seed": 13} | slow)) for _ in range(count)
        ]
        events = [await asyncio.to_thread(begun.get, timeout=60) for _ in range(4)]
        assert (await post(service, {"prompt": "a"}))[0]["status"] == 200
        assert not any(event.is_set() for event in events)
        hangs_up.cancel()
        await asyncio.wait([hangs_up])
        service.stop()
        assert {messages[0]["status"] for messages in await asyncio.gather(*others)} == {503}
        assert all(event.is_set() for event in events)

    monkeypatch.setattr(maker, "make_choices", make_choices)
    asyncio.run(main())


@pytest.mark.parametrize("stream", [False, True])
def test_128_choices_with_all_logprobs_go_out_in_small_writes(service, stream):
    body = {"messages": HI, "n": 128, "max_tokens": 2, "logprobs": True, "top_logprobs": 20, "stream": stream}
    start, *messages = asyncio.run(post(service, body | IDS | {"ignore_eos": True}, path="/v1/chat/completions"))
    assert max(len(message["body"]) for message in messages) <= WRITE_BYTES
    data = b"".join(message["body"] for message in messages)
    if stream:
        events = [event.removeprefix(b"data: ") for event in data.split(b"\n\n") if event.startswith(b"data: {")]
        choices = gather(map(ChatCompletionChunk.model_validate_json, events))
        assert [len(choice["token_ids"]) for choice in choices] == [2] * 128
    else:
        whole = ChatCompletion.model_validate_json(data)
        assert [choice.index for choice in whole.choices] == list(range(128))
        assert (whole.usage.completion_tokens, len(whole.prompt_token_ids)) == (256, whole.usage.prompt_tokens)
        assert int(dict(start["headers"])[b"content-length"]) == len(data) > WRITE_BYTES


def test_a_call_of_many_choices_lets_a_later_one_pass(service, llm, monkeypatch):
    engine = tiny.engine_of(llm)
    at_once = engine.scheduler.limits.max_requests
    added = []
    both_came = threading.Event()

    def add(request, call, real=engine.add):
        added.append(request.prompt_length)
        if request.prompt_length == 2:
            both_came.set()
        real(request, call)

    async def main():
        many = asyncio.create_task(post(service, {"prompt": [5], "max_tokens": 1, "n": at_once + 2}))
        await asyncio.to_thread(eventually, lambda: added)
        return await asyncio.gather(many, post(service, {"prompt": [5, 6], "max_tokens": 1}))

    monkeypatch.setattr(engine, "add", add)
    monkeypatch.setattr(engine, "step", lambda real=engine.step: real() if both_came.wait(0.01) else [])
    assert [messages[0]["status"] for messages in asyncio.run(main())] == [200, 200]
    assert added == [1] * at_once + [2, 1, 1]


def test_a_client_that_does_not_read_holds_up_nobody(service, llm):
    """In this process, since a kernel's socket buffers would take all that a test has time to generate."""
    heard = []
    llm.reset_stats()

    def complete(tokens, send):
        return post(service, {"prompt": "a", "max_tokens": tokens, "ignore_eos": True, "stream": True}, send)

    async def both():
        reading = asyncio.Event()

        async def late(message):
            await reading.wait()
            heard.append(message.get("body", b""))

        slow = asyncio.create_task(complete(20, late))
        await asyncio.wait_for(complete(30, asyncio.Queue().put), 60)
        assert llm.stats().output_tokens == 50 and not heard
        reading.set()
        await slow

    asyncio.run(both())
    assert b"".join(heard).count(b"data: ") == 20 + 1


def test_when_the_engine_dies_open_requests_and_health_fail(llm, monkeypatch):
    engine, warmed = tiny.engine_of(llm), []

    def step():
        if len(engine.scheduler.waiting) == 2:
            raise RuntimeError("the device is lost")
        return []

    monkeypatch.setattr(engine.warm_up, "in_background", lambda: warmed.append(True))
    monkeypatch.setattr(engine, "step", step)
    service = Service(llm._llm_engine, ServerOptions())
    with TestClient(service.app) as client, ThreadPoolExecutor() as pool:
        assert warmed and client.get("/health").status_code == 200
        whole, stream = pool.map(
            lambda stream: client.post("/v1/completions", json={"prompt": "a", "stream": stream}), [False, True]
        )
        assert (whole.status_code, whole.json()["error"]["type"]) == (500, "server_error")
        assert stream.text.startswith('data: {"error"')
        assert client.get("/health").status_code == 503
        assert client.post("/v1/completions", json={"prompt": "a"}).status_code == 503
    for request in list(engine.scheduler.waiting):
        engine.remove(request)
