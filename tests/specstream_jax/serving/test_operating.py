"""What an operator sees: the log, the counters and the version; and CORS. The app runs in this process."""

import asyncio
import itertools
import json
import logging
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

import specstream_jax
from specstream_jax.engine.warm_up import WarmUp
from specstream_jax.serving import clients, front, status_log
from specstream_jax.serving.app import Service
from specstream_jax.serving.guard import Guard, replay
from specstream_jax.serving.options import ServerOptions
from specstream_jax.serving.request_log import Reporting
from tests import tiny
from tests.specstream_jax.serving.servers import KEY, SMALL, eventually

PAGE = "http://localhost:3000"
AUTHORISED = {"authorization": f"Bearer {KEY}"}
DRAFTED_FOR = 7  # only a prompt that starts with this token gets drafts


@pytest.fixture(scope="module")
def llm(talking_model):
    def drafter(tokens):
        return [1, 2, 3] if tokens[0] == DRAFTED_FOR else []

    with tiny.load(talking_model, tiny.few_buckets(), **SMALL, max_context=160, drafter=drafter, widths=4) as llm:
        yield llm


@pytest.fixture
def service(llm, monkeypatch, caplog):
    monkeypatch.setattr(WarmUp, "in_background", lambda warm_up: None)
    caplog.set_level(logging.WARNING, "specstream.compile")
    caplog.set_level(logging.WARNING, "specstream.progress")
    caplog.set_level(logging.INFO, "specstream")
    llm.reset_stats()
    service = Service(llm._llm_engine, ServerOptions(default_sampling={"temperature": 0}))
    yield service
    eventually(lambda: not llm._llm_engine.engine.busy)
    service.stop()
    service.worker.join()


def fronted(app, **options):
    return front.around(Guard(app, {clients.key_id(KEY.encode())}, 1 << 20), ServerOptions(**options))


def call(app, path, body=None, headers=AUTHORISED, hangs_up_after=None, **scope):
    """The status, the headers and the body. The client leaves once it has got `hangs_up_after` messages."""
    sent = []

    async def exchange():
        unread = [{"type": "http.request", "body": b"" if body is None else json.dumps(body).encode()}]

        async def receive():
            while not unread and (hangs_up_after is None or len(sent) < hangs_up_after):
                await asyncio.sleep(0.001)
            return unread.pop() if unread else {"type": "http.disconnect"}

        async def send(message):
            sent.append(message)
            if len(sent) == hangs_up_after:
                await asyncio.Event().wait()

        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        usual = {"type": "http", "method": "GET" if body is None else "POST", "client": ("127.0.0.1", 1)}
        await app(usual | {"path": path, "query_string": b"", "headers": pairs} | scope, receive, send)

    asyncio.run(exchange())
    start, *parts = sent or [{"status": None, "headers": []}]
    assert all(set(message) <= {"type", "status", "headers", "body", "more_body"} for message in sent)
    found = {name.decode(): value.decode() for name, value in start["headers"]}
    return start["status"], found, b"".join(part["body"] for part in parts)


def completion(prompt, tokens=5, **fields):
    return {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, **fields}


def lines(caplog):
    """Without their times."""
    return [re.sub(r"\d+\.\d+ (s|tokens/s)", r"_ \1", line) for line in caplog.messages if " in " in line]


def counters(service):
    families = text_string_to_metric_families(service.metrics.exposition().decode())
    samples = (sample for family in families for sample in family.samples)
    return {(s.name, *sorted(s.labels.values())): s.value for s in samples if re.match(r"\w+:.*_total", s.name)}


def test_a_request_gets_one_line_with_its_counts(service, caplog):
    body = completion("a private matter, " * 4)
    call(fronted(service.app), "/v1/completions", body)
    usage = json.loads(call(fronted(service.app), "/v1/completions", body)[2])["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    assert cached > 0
    assert lines(caplog) == [
        f"127.0.0.1 POST /v1/completions 200 in _ s: prompt 72, cached {reused}, output 5, queued _ s, "
        "first token _ s, _ tokens/s, length"
        for reused in (0, cached)
    ]


def test_refusals_hang_ups_and_faults_get_a_line(service, caplog):
    async def broken(scope, receive, send):
        raise RuntimeError("private")

    app = fronted(service.app)
    call(app, "/v1/completions", completion("private"), headers={"authorization": "Bearer wrong"})
    call(app, "/v1/completions", completion("private", private=1))
    call(app, "/v1/completions", completion("private", 100), hangs_up_after=0)
    call(app, "/v1/completions", completion("private", 150, stream=True), hangs_up_after=2)
    with pytest.raises(RuntimeError):
        call(fronted(broken), "/v1/completions", {})
    assert [line.split()[3] for line in lines(caplog)] == ["401", "400", "499", "200", "500"]
    assert [line.endswith("hung up") for line in lines(caplog)] == [False, False, True, True, False]
    assert "prompt 7," in lines(caplog)[3]
    assert not re.search(f"private|wrong|{KEY}", caplog.text)


def test_a_stream_that_fails_says_so(service, caplog):
    async def stopping(scope, receive, send):
        async def send_and_stop(message):
            service.stop()
            await send(message)

        await service.app(scope, receive, send_and_stop)

    service.worker._round = lambda: None  # or it might finish first
    call(fronted(stopping), "/v1/completions", completion("a", stream=True))
    for request in list(service.worker._engine.scheduler.waiting):
        service.worker._engine.remove(request)
    assert re.fullmatch(r".* 200 in _ s: .* error 503", lines(caplog)[0])


def test_every_route_is_named_and_nothing_else_of_a_clients(service, caplog):
    app = fronted(service.app)
    paths = [route.path for route in service.app.routes if "{" not in route.path]
    for path in paths:
        call(app, path)
    assert [line.split()[2] for line in lines(caplog)] == paths
    caplog.clear()
    call(app, f"/v1/models/{KEY}", query_string=b"key=private", client=("::1%\nforged", 0))
    call(app, "/x\n127.0.0.1 GET /health 200", method="FORGED", client=("forged", 0))
    call(app, "/v1" * 1000)
    assert lines(caplog) == [
        "::1 GET /v1/models/* 404 in _ s",
        "- * /*/* 404 in _ s",
        "127.0.0.1 GET /v1/v1/v1/v1/v1/* 404 in _ s",
    ]


def test_lines_can_be_turned_off(service, caplog):
    call(fronted(service.app, log_requests=False), "/v1/models")
    app = fronted(service.app, unlogged_routes="/health")
    call(app, "/health")
    service.stop()
    call(app, "/health")
    assert lines(caplog) == ["127.0.0.1 GET /health 503 in _ s"]


def test_a_replica_tells_the_gateways_log_of_its_work(service, caplog):
    async def gateway(scope, receive, send):
        await Reporting(service.app)(scope, replay((await receive())["body"]), send)

    call(fronted(gateway), "/v1/completions", completion("abc", n=2))
    [line] = lines(caplog)
    assert "200 in _ s: choices 2, prompt 3, cached 0, output 10," in line


def test_the_status_lines_show_a_long_prefill_and_are_silent_while_idle(service, monkeypatch):
    seen = [service.metrics.status()]
    record = service.metrics.record
    monkeypatch.setattr(
        service.metrics, "record", lambda *given: (record(*given), seen.append(service.metrics.status()))
    )
    call(fronted(service.app), "/v1/completions", completion("long " * 30, 2))
    written = [line for pair in itertools.pairwise(seen) for line in status_log.lines(*pair)]
    progress = [int(found[1]) for line in written if (found := re.match(r"Reading a prompt: (\d+) of 150 ", line))]
    assert len(set(progress)) > 1 and progress == sorted(progress)
    assert re.match(r"Running 1, waiting 0; prefill .* tokens/s; KV on device \d+%, host ", written[0])
    assert any(line.endswith("s to go") for line in written)
    assert status_log.lines(seen[-1], service.metrics.status()) == []


def test_the_status_thread_writes_and_stops(service, caplog):
    log = status_log.StatusLog(service.metrics, 0.01)
    service.metrics.held_back = 3
    eventually(lambda: "Running 0, waiting 3; prefill 0.0" in caplog.text)
    log.close()


def test_counters_start_at_zero_and_only_those_who_drafted_count_as_drafts(service):
    before = counters(service)
    assert set(before.values()) == {0}
    assert {"stop", "length", "abort", "error", "queue_full"} <= {label for key in before for label in key}
    call(fronted(service.app), "/v1/completions", completion([[DRAFTED_FOR, 9], [8, 9], [9, 9]], 6))
    after = counters(service)
    assert after.keys() == before.keys()
    totals = {key[0].removeprefix("vllm:spec_decode_num_"): value for key, value in after.items()}
    # The first of 6 tokens comes from the prefill, and the last round has no room for a draft.
    assert (totals["drafts_total"], totals["draft_tokens_total"], totals["accepted_tokens_total"]) == (4, 9, 0)


def test_the_servers_default_sampling_holds_unless_a_request_has_its_own(service):
    def texts(**fields):
        body = json.loads(call(fronted(service.app), "/v1/completions", completion("a", 12, n=3, seed=1, **fields))[2])
        return {choice["text"] for choice in body["choices"]}

    assert (len(texts()), len(texts(temperature=2))) == (1, 3)


def test_version(service):
    assert json.loads(call(fronted(service.app), "/version")[2]) == {"version": specstream_jax.__version__}


def test_only_allowed_pages_may_call_and_their_preflight_needs_no_key(service):
    def preflight(app, origin):
        asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization, x-api-key"}
        status, headers, _ = call(app, "/v1/completions", headers={"origin": origin, **asked}, method="OPTIONS")
        return status, headers.get("access-control-allow-origin")

    app = fronted(service.app, allowed_origins=f"{PAGE}/")
    assert preflight(fronted(service.app), PAGE) == (401, None)
    assert preflight(app, PAGE) == (200, PAGE)
    assert preflight(app, "http://localhost:3001") == (400, None)
    for headers, expected in ((AUTHORISED, 200), ({}, 401)):
        status, got, _ = call(app, "/v1/models", headers={"origin": PAGE, **headers})
        assert (status, got["access-control-allow-origin"]) == (expected, PAGE)
