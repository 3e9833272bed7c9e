"""The routes."""

import contextlib
import reprlib
import time
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from specstream_jax.core.version import __version__
from specstream_jax.protocols.adapter import Adapter
from specstream_jax.protocols.errors import ApiError
from specstream_jax.protocols.fields import blaming_the_client
from specstream_jax.protocols.json_text import Json, encode_in_pieces, parse_body
from specstream_jax.protocols.routes import ADAPTERS, QUERIES, AdapterClass, Query
from specstream_jax.serving import clients
from specstream_jax.serving.answer import Answer, Pieces, failed_stream
from specstream_jax.serving.errors import error_response, json_response
from specstream_jax.serving.lanes import Lanes
from specstream_jax.serving.metrics import CONTENT_TYPE, Metrics
from specstream_jax.serving.options import ServerOptions
from specstream_jax.serving.request_log import current_work
from specstream_jax.serving.worker import Worker

if TYPE_CHECKING:
    from specstream_jax.api.llm_engine import LLMEngine
    from specstream_jax.serving.side_job import SideJob


class Service:
    """An engine on its thread, and the ASGI `app` in front of it. Put a `Guard` before that."""

    def __init__(self, llm_engine: "LLMEngine", options: ServerOptions, side_job: "SideJob | None" = None) -> None:
        llm_engine.engine.warm_up.in_background()
        self.names = options.served_model_name or (llm_engine.options.model,)
        self._maker = llm_engine.requests.with_defaults(options.default_sampling)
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
        for path, adapter in ADAPTERS.items():
            self.app.add_route(path, self._generating(adapter), ["POST"])
        for path, query in QUERIES.items():
            self.app.add_route(path, self._translating(query), ["POST"])
        for path, endpoint in (
            ("/v1/models", self._models),
            ("/v1/models/{name:path}", self._model),
            ("/health", self._health),
            ("/metrics", self._scrape),
            ("/version", self._version),
        ):
            self.app.add_route(path, endpoint, ["GET"])

    def stop(self) -> None:
        """Open requests get an error, be they running or in preparation."""
        self.worker.stop()
        self._reading.abandon()
        self._compiling.abandon()

    def _generating(self, kind: AdapterClass) -> Any:
        def read(data: bytes, key_id: str | None) -> tuple[Adapter, list[str]]:
            body = self._parse(data)
            with blaming_the_client(body):
                body["cache_salt"] = clients.cache_salt(key_id, body, self._cache_by_user)
                return kind(body, self._maker, body.get("model") or self.names[0]), list(body)

        async def endpoint(request: Request) -> Response:
            arrival = time.perf_counter()
            data = await request.body()
            adapter, names = await self._reading.run(len(data), lambda: read(data, request.scope.get(clients.KEY_ID)))
            lanes = self._compiling if adapter.constrained else self._reading
            with contextlib.ExitStack() as held:
                held.callback(adapter.generation.cancelled.set)
                held.enter_context(self.worker.reserving(adapter.generation.choices))
                try:
                    with blaming_the_client(names):
                        await lanes.run(len(data), adapter.prepare)
                except ApiError as error:
                    if adapter.stream and adapter.refuses_in_stream(error):
                        current_work().failure = error.status
                        return failed_stream(adapter, error)
                    raise
                return Answer(adapter, self.worker, self._writing, arrival, held.pop_all())

        return endpoint

    def _translating(self, translate: Query) -> Any:
        def answer(data: bytes) -> Response:
            body = self._parse(data)
            with blaming_the_client(body):
                return Pieces(list(encode_in_pieces(translate(body, self._maker))))

        async def endpoint(request: Request) -> Response:
            data = await request.body()
            return await self._reading.run(len(data), lambda: answer(data))

        return endpoint

    def _parse(self, data: bytes) -> Json:
        with blaming_the_client(()):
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

    async def _version(self, request: Request) -> Response:
        return json_response({"version": __version__})

    async def _scrape(self, request: Request) -> Response:
        return Response(self.metrics.exposition(), media_type=CONTENT_TYPE)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    if not isinstance(error, ApiError):
        error = ApiError(500, "The server failed; its log says why.")
    return error_response(error, request.scope)
