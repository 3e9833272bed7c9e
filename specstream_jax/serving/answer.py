"""Sends a call's output, whole or as a stream, in writes that are small enough for others to get their turn."""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Iterator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from specstream_jax.core.results import Delta
from specstream_jax.serving.errors import ApiError
from specstream_jax.serving.handler import Handler, Json
from specstream_jax.serving.json_text import encode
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
    """Runs a handler's requests while it is being sent, so that the end of the one is the end of the other."""

    def __init__(
        self, handler: Handler, worker: Worker, writing: Lanes, arrival: float, held: contextlib.ExitStack
    ) -> None:
        super().__init__()
        self._handler = handler
        self._worker = worker
        self._writing = writing
        self._arrival = arrival
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = self._handler
        with self._held, self._worker.running(handler.requests, handler.stream, self._arrival) as mailbox:
            if handler.stream:
                return await self._stream(mailbox, send)
            deltas: dict[int, Delta] = {}
            while mailbox.unfinished:
                deltas |= dict(await mailbox.take())
            pieces = await self._writing.run(handler.whole_size(), lambda: handler.whole(deltas))
            await Pieces(pieces)(scope, receive, send)

    async def _stream(self, mailbox: Mailbox, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            due = time.monotonic() + KEEP_ALIVE_SECONDS
            while mailbox.unfinished:
                deltas = await mailbox.take(due - time.monotonic())
                data = await _send_full_writes(_events(self._handler.chunks(deltas)), send)
                # Tokens may come and show nothing, as in a call's long array.
                if data or time.monotonic() >= due:
                    await send({"type": "http.response.body", "body": data or b": keep-alive\n\n", "more_body": True})
                    due = time.monotonic() + KEEP_ALIVE_SECONDS
            closing = self._handler.closing_chunks()
        except ApiError as error:
            closing = [error.body]
        await send({"type": "http.response.body", "body": b"".join(_events(closing)) + b"data: [DONE]\n\n"})


def _events(chunks: Iterable[Json]) -> Iterator[bytes]:
    return (b"data: %b\n\n" % encode(chunk) for chunk in chunks)


async def _send_full_writes(pieces: Iterable[bytes], send: Send) -> bytes:
    """Returns what is left for a last write. It draws pieces only as fast as the client reads."""
    pending = bytearray()
    for piece in pieces:
        pending += piece
        while len(pending) > WRITE_BYTES:
            await send({"type": "http.response.body", "body": bytes(pending[:WRITE_BYTES]), "more_body": True})
            del pending[:WRITE_BYTES]
            await asyncio.sleep(0)  # sending to a fast reader never waits
    return bytes(pending)
