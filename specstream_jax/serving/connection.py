"""Timeouts that uvicorn lacks, and that an ASGI app cannot see."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

IDLE_SECONDS = 75  # longer than clients and load balancers keep a connection, so that they are the ones to close it
HEADERS_SECONDS = 90.0  # from the connection's start or its last response, and so past IDLE_SECONDS
UNREAD_SECONDS = 120.0


class Connection(H11Protocol):
    """Drops a client that never finishes its headers, or that stops reading. h11 bounds the headers' size."""

    _headers_timer: asyncio.TimerHandle | None = None
    _unread_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_headers()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._expect_headers()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread_timer = self.loop.call_later(UNREAD_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._unread_timer)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        _cancel(self._headers_timer)
        _cancel(self._unread_timer)

    def _expect_headers(self) -> None:
        _cancel(self._headers_timer)
        self._headers_timer = self.loop.call_later(HEADERS_SECONDS, self._drop_unless_answering)

    def _drop_unless_answering(self) -> None:
        """This also ends the endless body of a request that has been refused, which uvicorn goes on reading."""
        if self.cycle is None or self.cycle.response_complete:
            self.transport.abort()


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
