"""Sends a call's output, whole or as a stream, in writes that are small enough for others to get their turn."""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Iterator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from specstream_jax.core.results import Delta
from specstream_jax.protocols.adapter import Adapter
from specstream_jax.protocols.errors import ApiError
from specstream_jax.protocols.json_text import Json
from specstream_jax.serving.lanes import Lanes
from specstream_jax.serving.worker import Mailbox, Worker

KEEP_ALIVE_SECONDS = 5.0  # well inside the idle limits of proxies and clients
WRITE_BYTES = 64 << 10

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class Pieces(Response):
    """JSON that has been encoded in pieces."""

    def __init__(self, pieces: list[bytes]) -> None:
        super().__init__(headers={"content-length": str(sum(map(len, pieces)))}, media_type="application/json")
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        rest = await _send_full_writes(self._pieces, send)
        await send({"type": "http.response.body", "body": rest})


class Answer(Response):
    """Runs an adapter's requests while it is being sent, so that the end of the one is the end of the other."""

    def __init__(
        self, adapter: Adapter, worker: Worker, writing: Lanes, arrival: float, held: contextlib.ExitStack
    ) -> None:
        super().__init__()
        self._adapter = adapter
        self._worker = worker
        self._writing = writing
        self._arrival = arrival
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        adapter = self._adapter
        with self._held, self._worker.running(adapter.generation.requests, adapter.stream, self._arrival) as mailbox:
            if adapter.stream:
                return await self._stream(mailbox, send)
            deltas: dict[int, Delta] = {}
            while mailbox.unfinished:
                deltas |= dict(await mailbox.take())
            pieces = await self._writing.run(adapter.answer_size(), lambda: adapter.answer(deltas))
            await Pieces(pieces)(scope, receive, send)

    async def _stream(self, mailbox: Mailbox, send: Send) -> None:
        adapter = self._adapter
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        if data := await _send_full_writes(self._framed(adapter.opening_events()), send):
            await _write(data, send)
        try:
            due = time.monotonic() + KEEP_ALIVE_SECONDS
            while mailbox.unfinished:
                deltas = await mailbox.take(due - time.monotonic())
                data = await _send_full_writes(self._framed(self._events(deltas)), send)
                # Tokens may come and show nothing, as in a call's long array.
                if data or time.monotonic() >= due:
                    await _write(data or adapter.keep_alive(), send)
                    due = time.monotonic() + KEEP_ALIVE_SECONDS
            closing = adapter.closing_events()
        except ApiError as error:
            closing = adapter.failure_events(error)
        data = await _send_full_writes(self._framed(closing), send)
        await send({"type": "http.response.body", "body": data + adapter.DIALECT.end})

    def _framed(self, events: Iterable[Json]) -> Iterator[bytes]:
        for event in events:
            yield from self._adapter.DIALECT.frame_in_pieces(event)

    def _events(self, deltas: Iterable[tuple[int, Delta]]) -> Iterator[Json]:
        for choice, delta in deltas:
            yield from self._adapter.events(self._adapter.generation.read(choice, delta))


def failed_stream(adapter: Adapter, error: ApiError) -> Response:
    events = [*adapter.opening_events(), *adapter.failure_events(error)]
    data = b"".join(map(adapter.DIALECT.frame, events)) + adapter.DIALECT.end
    return Response(data, media_type="text/event-stream")


async def _write(data: bytes, send: Send) -> None:
    await send({"type": "http.response.body", "body": data, "more_body": True})


async def _send_full_writes(pieces: Iterable[bytes], send: Send) -> bytes:
    """Returns what is left for a last write. It draws pieces only as fast as the client reads."""
    pending = bytearray()
    for piece in pieces:
        pending += piece
        while len(pending) > WRITE_BYTES:
            await _write(bytes(pending[:WRITE_BYTES]), send)
            del pending[:WRITE_BYTES]
            await asyncio.sleep(0)  # sending to a fast reader never waits
    return bytes(pending)
