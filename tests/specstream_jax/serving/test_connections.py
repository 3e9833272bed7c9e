"""Clients that stall, against the real HTTP server and guard in front of an app with no model."""

import asyncio
import contextlib
import json
import socket

import pytest
import uvicorn
from starlette.responses import Response

from specstream_jax.serving import connection, guard

POST = b"POST /echo HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n"
GET = b"GET /%b HTTP/1.1\r\nHost: test\r\n\r\n"


class Site:
    def __init__(self):
        self.let_go = asyncio.Event()
        self.holding = asyncio.Event()
        self.ended = asyncio.Event()

    async def app(self, scope, receive, send):
        try:
            if scope["path"] == "/endless":
                await send({"type": "http.response.start", "status": 200})
                while True:
                    await send({"type": "http.response.body", "body": bytes(1 << 16), "more_body": True})
                    await asyncio.sleep(0)
            if scope["path"] == "/hold":
                self.holding.set()
                await self.let_go.wait()
            await Response()(scope, receive, send)
        finally:
            self.ended.set()

    async def send(self, data):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        self.writers.append(writer)
        writer.write(data)
        return reader, writer

    async def status(self, data):
        reader, _ = await self.send(data)
        return await status(reader)


async def status(reader):
    return int((await reader.readuntil(b"\r\n\r\n")).split()[1])


def on_a_site(check):
    async def main():
        site = Site()
        app = guard.Guard(site.app, (), 1 << 20)
        server = uvicorn.Server(uvicorn.Config(app, http=connection.Connection, lifespan="off", log_config=None))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            site.port = listener.getsockname()[1]
            site.writers = []
            serving = asyncio.create_task(server.serve([listener]))
            try:
                await asyncio.wait_for(check(site), 60)
            finally:
                for writer in site.writers:
                    writer.transport.abort()
                server.should_exit = True
                await serving

    asyncio.run(main())


async def trickle(reader, writer):
    """Sends a byte now and then. Returns what the server says before it hangs up."""
    said = asyncio.create_task(reader.read())
    while not said.done():
        writer.write(b"a")
        await asyncio.wait([said], timeout=0.01)
    with contextlib.suppress(ConnectionError):
        return said.result()
    return b""


@pytest.mark.parametrize(
    "start",
    [b"GET / HTTP/1.1\r\nA: ", GET % b"" + b"GET / HTTP/1.1\r\nA: ", POST % (2 << 20)],
    ids=["headers", "a later request's headers", "a refused body"],
)
def test_what_never_ends_is_dropped(monkeypatch, start):
    monkeypatch.setattr(connection, "HEADERS_SECONDS", 0.1)

    async def check(site):
        assert b" 400 " not in await trickle(*await site.send(start))  # h11's limit on their size

    on_a_site(check)


def test_a_long_answer_outlasts_the_time_for_headers(monkeypatch):
    monkeypatch.setattr(connection, "HEADERS_SECONDS", 0.3)

    async def check(site):
        reader, _ = await site.send(GET % b"hold")
        await site.holding.wait()
        await asyncio.sleep(0.4)
        site.let_go.set()
        assert await status(reader) == 200

    on_a_site(check)


def test_a_body_that_stops_gets_408_however_much_had_come(monkeypatch):
    monkeypatch.setattr(guard, "BODY_SECONDS", 0.1)

    async def check(site):
        reader, _ = await site.send(POST % (1 << 20) + bytes(1_000_000))
        assert await status(reader) == 408
        assert "Content-Length" in json.loads(await reader.read())["error"]["message"]

    on_a_site(check)


def test_a_body_that_trickles_is_dropped(monkeypatch):
    monkeypatch.setattr(guard, "BODY_SECONDS", 0.1)

    async def check(site):
        await trickle(*await site.send(POST % 100_000))
        assert not site.ended.is_set()

    on_a_site(check)


def test_a_client_that_never_reads_is_dropped_and_its_work_cancelled(monkeypatch):
    monkeypatch.setattr(connection, "UNREAD_SECONDS", 0.1)

    async def check(site):
        await site.send(GET % b"endless")
        assert await site.ended.wait()

    on_a_site(check)


def test_large_bodies_share_a_budget_that_small_ones_pass(monkeypatch):
    monkeypatch.setattr(guard, "MAX_HELD_BYTES", 2 << 20)
    large = POST % (1 << 20) + bytes(1 << 20)

    async def check(site):
        held = []
        for _ in range(2):
            site.holding.clear()
            held.append(await site.send(large.replace(b"/echo", b"/hold")))
            await site.holding.wait()
        assert await site.status(large) == 429
        assert await site.status(POST % 2 + b"{}") == 200
        site.let_go.set()
        assert [await status(reader) for reader, _ in held] == [200, 200]
        assert [await site.status(large) for _ in range(3)] == [200] * 3

    on_a_site(check)
