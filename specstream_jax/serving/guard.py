"""What happens to every HTTP request, whatever its route: the API key, the size limit and disconnection."""

import asyncio
import secrets
from collections.abc import Awaitable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specstream_jax.core.sizes import format_bytes
from specstream_jax.serving.errors import ApiError

_PUBLIC = ("/health", "/metrics")  # probes and scrapers carry no key


class Guard:
    """ASGI middleware. The app gets the body as one message, and is cancelled when the client goes away."""

    def __init__(self, app: ASGIApp, key: str | None, max_body_bytes: int) -> None:
        self._app = app
        self._key = key
        self._max_body_bytes = max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        try:
            if scope["path"].removeprefix(scope.get("root_path", "")) not in _PUBLIC:
                self._check_key(headers.get("authorization", ""))
            self._check_size(int(headers.get("content-length", 0)))
            body = await self._read(receive)
        except ApiError as error:
            return await error.response()(scope, receive, send)
        if body is not None:
            await _while_connected(self._app(scope, replay(body), send), receive)

    def _check_key(self, authorization: str) -> None:
        scheme, _, key = authorization.partition(" ")
        if self._key and not (
            scheme.lower() == "bearer" and secrets.compare_digest(key.encode("latin-1"), self._key.encode())
        ):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            raise ApiError(401, message, code="invalid_api_key")

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            limit = format_bytes(self._max_body_bytes)
            raise ApiError(413, f"The body is larger than {limit}. Shorten it, or raise the server's max_body_bytes.")

    async def _read(self, receive: Receive) -> bytes | None:
        body = bytearray()
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            self._check_size(len(body))  # a chunked body states no size
            if not message.get("more_body"):
                return bytes(body)
        return None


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
