"""A line in the log for each HTTP request. It is made of numbers and our own words, so no client can write to it."""

import contextlib
import ipaddress
import logging
import time
from collections.abc import Collection, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from http import HTTPMethod

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specstream_jax.core.request import Request
from specstream_jax.serving.metrics import Timeline
from specstream_jax.serving.paths import route_of

_WORK = "specstream.work"  # in the ASGI messages from a replica to its gateway
_HUNG_UP = 499  # nginx's status for a client that left before any was sent
_MOST_SEGMENTS = 6
# Any other part of a path could be a key or a user's text. Those of routes that we lack show what a client wanted.
_PATH_WORDS = frozenset(
    (
        *("", "v1", "chat", "completions", "responses", "messages", "count_tokens", "models"),
        *("tokenize", "detokenize", "health", "metrics", "version"),
        *("api", "audio", "batches", "compact", "docs", "embeddings", "files", "images", "ping", "props", "rerank"),
    )
)

_log = logging.getLogger("specstream")


@dataclass
class Work:
    """What the engine does for one HTTP request."""

    requests: Sequence[Request] = ()
    timelines: Sequence[Timeline] = ()
    failure: int | None = None  # the status of an error, which a stream that has begun cannot send as one

    def describe(self) -> str:
        failure = f"error {self.failure}" if self.failure else ""
        if not self.requests:
            return failure
        first_choices = [request for request in self.requests if request.index == 0]  # as in `usage`
        prompt = sum(request.prompt_length for request in first_choices)
        cached = sum(request.cached_tokens for request in first_choices)
        output = sum(request.output_length for request in self.requests)
        parts = [f"prompt {prompt}", f"cached {cached}", f"output {output}"]
        if len(self.requests) > 1:
            parts.insert(0, f"choices {len(self.requests)}")
        arrival = self.timelines[0].arrival
        if starts := [each.first_round for each in self.timelines if each.first_round]:
            parts.append(f"queued {min(starts) - arrival:.2f} s")
        if firsts := [each.first_token for each in self.timelines if each.tokens]:
            parts.append(f"first token {min(firsts) - arrival:.2f} s")
            decoding = max(each.last_token for each in self.timelines) - min(firsts)
            if decoding > 0:
                parts.append(f"{(output - len(firsts)) / decoding:.1f} tokens/s")
        reasons = {request.finish_reason or "unfinished" for request in self.requests}
        parts.append(failure or "+".join(sorted(reasons)))
        return ", ".join(parts)


_work: ContextVar[Work] = ContextVar("work")


def current_work() -> Work:
    """Of the HTTP request that this task serves. Where no log listens, it is one that nobody reads."""
    return _work.get(Work())


@contextlib.contextmanager
def _new_work() -> Iterator[Work]:
    work = Work()
    token = _work.set(work)
    try:
        yield work
    finally:
        _work.reset(token)


class RequestLog:
    """ASGI middleware, outside all others. The line is written when the request ends, however it does."""

    def __init__(self, app: ASGIApp, unlogged_routes: Collection[str] = ()) -> None:
        self._app = app
        self._unlogged_routes = unlogged_routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start = time.perf_counter()
        path = route_of(scope)
        status = None
        ending = "hung up"
        reported = ""

        async def watching(message: Message) -> None:
            nonlocal status, ending, reported
            reported = message.pop(_WORK, reported)
            if message["type"] == "http.response.start":
                status = message["status"]
            elif not message.get("more_body"):
                ending = ""
            await send(message)

        with _new_work() as work:
            try:
                await self._app(scope, receive, watching)
            except Exception:
                status = status or 500
                ending = "failed"
                raise
            finally:
                status = status or _HUNG_UP
                if status >= 400 or path not in self._unlogged_routes:
                    head = f"{_client(scope)} {_method(scope)} {_route(path)} {status}"
                    details = ", ".join(filter(None, (reported or work.describe(), ending)))
                    seconds = time.perf_counter() - start
                    _log.info("%s in %.2f s%s", head, seconds, details and f": {details}")


class Reporting:
    """ASGI middleware for a replica. Its messages tell the gateway's `RequestLog` of the work so far."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with _new_work() as work:
            await self._app(scope, receive, lambda message: send({**message, _WORK: work.describe()}))


def _client(scope: Scope) -> str:
    """Behind a proxy it comes from a header, and an IPv6 address may end in any text after a %."""
    host, _ = scope.get("client") or ("", 0)
    try:
        return str(ipaddress.ip_address(host.partition("%")[0]))
    except ValueError:
        return "-"


def _method(scope: Scope) -> str:
    return scope["method"] if scope["method"] in HTTPMethod.__members__ else "*"


def _route(path: str) -> str:
    return "/".join(word if word in _PATH_WORDS else "*" for word in path.split("/", _MOST_SEGMENTS)) or "*"
