"""The routes."""

import contextlib
import reprlib
import time
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from specstream_jax.api.prompts import RequestMaker
from specstream_jax.serving import clients, fields, tokens
from specstream_jax.serving.answer import Answer, Pieces
from specstream_jax.serving.chat import Chat
from specstream_jax.serving.completions import Completion
from specstream_jax.serving.errors import ApiError, json_response
from specstream_jax.serving.handler import Handler, Json
from specstream_jax.serving.json_text import encode_in_pieces, parse_body
from specstream_jax.serving.lanes import Lanes
from specstream_jax.serving.metrics import CONTENT_TYPE, Metrics
from specstream_jax.serving.options import ServerOptions
from specstream_jax.serving.worker import Worker

if TYPE_CHECKING:
    from specstream_jax.api.llm_engine import LLMEngine
    from specstream_jax.serving.side_job import SideJob


class Service:
    """An engine on its thread, and the ASGI `app` in front of it. Put a `Guard` before that."""

    def __init__(self, llm_engine: "LLMEngine", options: ServerOptions, side_job: "SideJob | None" = None) -> None:
        llm_engine.engine.warm_up.in_background()
        self.names = options.served_model_name or (llm_engine.options.model,)
        self._maker = llm_engine.requests
        self._maker.prepare_for_grammars()
        self._created = int(time.time())
        self._cache_by_user = options.cache_by_user
        self._reading = Lanes("read")
        self._compiling = Lanes("compile")  # a short schema can take long, so these requests wait apart
        self._writing = Lanes("write")
        self.metrics = Metrics(llm_engine, self.names[0])
        self.worker = Worker(
            llm_engine.engine, self.metrics, llm_engine.options.most_requests + options.max_queued_requests, side_job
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

    def stop(self) -> None:
        """Open requests get an error, be they running or in preparation."""
        self.worker.stop()
        self._reading.abandon()
        self._compiling.abandon()

    def _generating(self, kind: Callable[[Json, RequestMaker, str], Handler]) -> Any:
        def read(data: bytes, key_id: str | None) -> tuple[Handler, list[str]]:
            body = self._parse(data)
            with _blaming_the_client(body):
                body["cache_salt"] = clients.cache_salt(key_id, body, self._cache_by_user)
                return kind(body, self._maker, body.get("model") or self.names[0]), list(body)

        async def endpoint(request: Request) -> Response:
            arrival = time.perf_counter()
            data = await request.body()
            handler, names = await self._reading.run(len(data), lambda: read(data, request.scope.get(clients.KEY_ID)))
            lanes = self._compiling if handler.constrained else self._reading
            with contextlib.ExitStack() as held, _blaming_the_client(names):
                held.callback(handler.cancelled.set)
                held.enter_context(self.worker.reserving(handler.choices))
                await lanes.run(len(data), handler.prepare)
                return Answer(handler, self.worker, self._writing, arrival, held.pop_all())

        return endpoint

    def _translating(self, translate: Callable[[Json, RequestMaker], Json]) -> Any:
        def answer(data: bytes) -> Response:
            body = self._parse(data)
            with _blaming_the_client(body):
                return Pieces(list(encode_in_pieces(translate(body, self._maker))))

        async def endpoint(request: Request) -> Response:
            data = await request.body()
            return await self._reading.run(len(data), lambda: answer(data))

        return endpoint

    def _parse(self, data: bytes) -> Json:
        with _blaming_the_client(()):
            body = parse_body(data)
        if body.get("model"):
            self._check_model(body["model"])
        return body

    def _check_model(self, name: object) -> None:
        if name not in self.names:
            shown = repr(name) if isinstance(name, str) else reprlib.repr(name)
            message = f"The model {shown} does not exist. This server has {', '.join(self.names)}."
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


@contextlib.contextmanager
def _blaming_the_client(field_names: Collection[str]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise fields.refusal(error, field_names) from None


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    return (error if isinstance(error, ApiError) else ApiError(500, "The server failed; its log says why.")).response()
