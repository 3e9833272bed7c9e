"""The routes."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core.results import Delta
from specstream_jax.serving import fields, tokens
from specstream_jax.serving.chat import Chat
from specstream_jax.serving.completions import Completion
from specstream_jax.serving.errors import ApiError, encode, json_response
from specstream_jax.serving.handler import Handler, Json
from specstream_jax.serving.metrics import CONTENT_TYPE, Metrics
from specstream_jax.serving.options import ServerOptions
from specstream_jax.serving.worker import Mailbox, Worker

if TYPE_CHECKING:
    from specstream_jax.api.llm_engine import LLMEngine
    from specstream_jax.serving.side_job import SideJob

KEEP_ALIVE_SECONDS = 5.0  # well inside the idle limits of proxies and clients

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class Service:
    """An engine on its thread, and the ASGI `app` in front of it. Put a `Guard` before that."""

    def __init__(self, llm_engine: "LLMEngine", options: ServerOptions, side_job: "SideJob | None" = None) -> None:
        llm_engine.engine.warm_up.in_background()
        self.names = options.served_model_name or (llm_engine.options.model,)
        self._maker = llm_engine.requests
        self._created = int(time.time())
        # Few threads, to bound memory, and not the loop's own, on which finished replies are written.
        self._tokenising = ThreadPoolExecutor(2, thread_name_prefix="tokenise")
        self.metrics = Metrics(llm_engine, self.names[0])
        self.worker = Worker(
            llm_engine.engine, self.metrics, llm_engine.options.max_num_seqs + options.max_queued_requests, side_job
        )
        self.app = FastAPI(openapi_url=None)
        for kind in (ApiError, HTTPException, Exception):
            self.app.add_exception_handler(kind, _error_response)
        for method, path, endpoint in (
            ("POST", "/v1/chat/completions", self._generating(Chat)),
            ("POST", "/v1/completions", self._generating(Completion)),
            ("POST", "/tokenize", self._translating(tokens.tokenize)),
            ("POST", "/detokenize", self._translating(tokens.detokenize)),
            ("GET", "/v1/models", self._models),
            ("GET", "/v1/models/{name:path}", self._model),
            ("GET", "/health", self._health),
            ("GET", "/metrics", self._scrape),
        ):
            self.app.add_route(path, endpoint, [method])

    def _generating(self, kind: Callable[[Json, RequestMaker, str], Handler]) -> Any:
        async def endpoint(request: Request) -> Response:
            arrival = time.perf_counter()
            async with self._reading(request) as body:
                handler = kind(body, self._maker, body.get("model") or self.names[0])
                with contextlib.ExitStack() as held:
                    held.enter_context(self.worker.reserving(handler.choices))
                    await asyncio.get_running_loop().run_in_executor(self._tokenising, handler.prepare)
                    return _Answer(handler, self.worker, arrival, held.pop_all())

        return endpoint

    def _translating(self, translate: Callable[[Json, RequestMaker], Json]) -> Any:
        async def endpoint(request: Request) -> Response:
            async with self._reading(request) as body:
                return await asyncio.get_running_loop().run_in_executor(
                    self._tokenising, lambda: json_response(translate(body, self._maker))
                )

        return endpoint

    @contextlib.asynccontextmanager
    async def _reading(self, request: Request) -> AsyncIterator[Json]:
        """Gives the body. A ValueError inside is the client's fault."""
        body = fields.parse(await request.body())
        if body.get("model"):
            self._check_model(body["model"])
        try:
            yield body
        except ValueError as error:
            raise fields.refusal(error, body) from None

    def _check_model(self, name: object) -> None:
        if name not in self.names:
            message = f"The model {name!r} does not exist. This server has {', '.join(self.names)}."
            raise ApiError(404, message, "model", "model_not_found")

    def _card(self, name: str) -> Json:
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "specstream"}
        return card | {"max_model_len": self._maker.max_model_len}

    async def _models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(self._card, self.names))})

    async def _model(self, request: Request) -> Response:
        self._check_model(request.path_params["name"])
        return json_response(self._card(request.path_params["name"]))

    async def _health(self, request: Request) -> Response:
        self.worker.check_health()
        return Response()

    async def _scrape(self, request: Request) -> Response:
        return Response(self.metrics.exposition(), media_type=CONTENT_TYPE)


class _Answer(Response):
    """Runs an handler's requests while it is being sent, so that the end of the one is the end of the other."""

    def __init__(self, handler: Handler, worker: Worker, arrival: float, held: contextlib.ExitStack) -> None:
        super().__init__()
        self._handler = handler
        self._worker = worker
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
            response = await asyncio.to_thread(lambda: json_response(handler.whole(deltas)))
            await response(scope, receive, send)

    async def _stream(self, mailbox: Mailbox, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            due = time.monotonic() + KEEP_ALIVE_SECONDS
            while mailbox.unfinished:
                # Tokens may come and show nothing, as in a long tool call.
                data = _events(self._handler.chunks(await mailbox.take(due - time.monotonic())))
                if data or time.monotonic() >= due:
                    await send({"type": "http.response.body", "body": data or b": keep-alive\n\n", "more_body": True})
                    due = time.monotonic() + KEEP_ALIVE_SECONDS
            closing = self._handler.closing_chunks()
        except ApiError as error:
            closing = [error.body]
        await send({"type": "http.response.body", "body": _events(closing) + b"data: [DONE]\n\n"})


def _events(chunks: Iterable[Json]) -> bytes:
    return b"".join(b"data: %b\n\n" % encode(chunk) for chunk in chunks)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    return (error if isinstance(error, ApiError) else ApiError(500, "The server failed; its log says why.")).response()
