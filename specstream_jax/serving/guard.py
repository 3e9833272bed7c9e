"""What happens to every HTTP request, whatever its route: the API key, the body's limits and disconnection."""

import asyncio
from collections.abc import Awaitable, Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specstream_jax.core.sizes import format_bytes
from specstream_jax.protocols.errors import ApiError
from specstream_jax.serving import clients
from specstream_jax.serving.errors import error_response
from specstream_jax.serving.paths import route_of

BODY_SECONDS = 60.0  # how far a body may fall behind the slowest rate, and so its longest pause
SLOWEST_BYTES_PER_SECOND = 8 << 10
MAX_HELD_BYTES = 1 << 30  # the bodies of all open requests

_SMALL_BYTES = 64 << 10  # such a body is let in however much the large ones hold
_PUBLIC = ("/health", "/metrics")  # probes and scrapers carry no key


class Guard:
    """ASGI middleware. The app gets the body as one message, and is cancelled when the client goes away."""

    def __init__(self, app: ASGIApp, key_ids: Collection[str], max_body_bytes: int) -> None:
        self._app = app
        self._key_ids = key_ids
        self._max_body_bytes = max_body_bytes
        self._free_bytes = max(MAX_HELD_BYTES, 2 * max_body_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        public = route_of(scope) in _PUBLIC
        # Or those with no key could take up the room for bodies.
        limit = min(self._max_body_bytes, _SMALL_BYTES) if public else self._max_body_bytes
        try:
            scope[clients.KEY_ID] = None if public else self._key_id(headers)
            _check_size(int(headers.get("content-length", 0)), limit)
            body = await self._read(receive, limit)
        except ApiError as error:
            return await error_response(error, scope)(scope, receive, send)
        if body is None:
            return
        self._free_bytes -= len(body)
        try:
            await _while_connected(self._app(scope, replay(body), send), receive)
        finally:
            self._free_bytes += len(body)

    def _key_id(self, headers: Headers) -> str | None:
        """None if the server asks for no key."""
        if not self._key_ids:
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        # Anthropic's clients send both if both are set, and one may be meant for another service.
        for key in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            key_id = clients.key_id(key.encode("latin-1"))  # comparing hashes tells nothing of a key by its timing
            if key_id in self._key_ids:
                return key_id
        message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        raise ApiError(401, message, code="invalid_api_key")

    async def _read(self, receive: Receive, limit: int) -> bytes | None:
        """None if the client goes away."""
        clock = asyncio.get_running_loop().time
        deadline = clock() + BODY_SECONDS
        body = bytearray()
        try:
            while (message := await _before(deadline, receive))["type"] == "http.request":
                part = message.get("body", b"")
                body += part
                self._free_bytes -= len(part)
                _check_size(len(body), limit)  # a chunked body states no size
                if self._free_bytes < 0 and len(body) > _SMALL_BYTES:
                    text = "The server holds too many large requests. Try again shortly."
                    raise ApiError(429, text, code="rate_limit_exceeded")
                if not message.get("more_body"):
                    return bytes(body)
                deadline = min(deadline + len(part) / SLOWEST_BYTES_PER_SECOND, clock() + BODY_SECONDS)
            return None
        finally:
            self._free_bytes += len(body)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        message = f"The body is larger than {format_bytes(limit)}. Shorten it, or raise the server's max_body_bytes."
        raise ApiError(413, message)


async def _before(deadline: float, receive: Receive) -> Message:
    try:
        async with asyncio.timeout_at(deadline):
            return await receive()
    except TimeoutError:
        rate = format_bytes(SLOWEST_BYTES_PER_SECOND)
        message = f"The body fell {BODY_SECONDS:g} s behind {rate} a second. Check Content-Length, and send it again."
        raise ApiError(408, message) from None


def replay(body: bytes) -> Receive:
    """Gives a body that has been read, and after it nothing."""
    messages: asyncio.Queue[Message] = asyncio.Queue()
    messages.put_nowait({"type": "http.request", "body": body})
    return messages.get


async def _while_connected(work: Awaitable[None], receive: Receive) -> None:
    # After the body, the only message left is the disconnection.
    working = asyncio.ensure_future(work)
    gone = asyncio.ensure_future(receive())
    try:
        await asyncio.wait((working, gone), return_when=asyncio.FIRST_COMPLETED)
    finally:
        gone.cancel()
        working.cancel()
        await asyncio.wait([working])
    if not working.cancelled():
        working.result()
