"""The front of a cluster: it picks a replica for each request, and speaks for all in /health and /metrics."""

import asyncio
import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from specstream_jax.protocols.anthropic.prompt import as_chat
from specstream_jax.protocols.errors import ApiError, queue_is_full
from specstream_jax.protocols.json_text import parse_body, spare_the_collector
from specstream_jax.protocols.routes import dialect_at
from specstream_jax.serving import clients, front
from specstream_jax.serving.affinity import Documents, Fingerprints, fingerprints
from specstream_jax.serving.errors import error_response
from specstream_jax.serving.guard import Guard
from specstream_jax.serving.lanes import Lanes
from specstream_jax.serving.metrics import CONTENT_TYPE
from specstream_jax.serving.options import ServerOptions
from specstream_jax.serving.paths import route_of

_ATTEMPTS = 3
_POLL_SECONDS = 5


class Gateway:
    def __init__(
        self, replicas: DeploymentHandle, options: ServerOptions, block_bytes: int, key_ids: Collection[str]
    ) -> None:
        """`key_ids` are from the environment that built the app, which a running cluster does not share."""
        front.log_to_stderr()
        self._key_ids = key_ids or clients.accepted_key_ids()
        self._replicas = replicas
        self._options = options
        self._block_bytes = block_bytes
        self._documents = Documents()
        self._lanes = Lanes("read")
        spare_the_collector()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        router = Router([Route("/health", self._health), Route("/metrics", self._scrape)], default=self._forward)
        return front.around(Guard(router, self._key_ids, self._options.max_body_bytes), self._options)

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await Request(scope, receive).body()
        key_id = scope[clients.KEY_ID]
        path = route_of(scope)
        key = self._documents.key(await self._lanes.run(len(body), lambda: self._fingerprints(path, body, key_id)))
        replicas = self._replicas.options(stream=True, session_id=key or "")
        inner = {"type": "http", "method": scope["method"], "path": path, "query_string": b"", "headers": []}
        inner[clients.KEY_ID] = key_id  # none of the client's headers go on
        error = ApiError(503, "The replica that ran this request has died. Send it again.")
        started = False
        for _ in range(_ATTEMPTS):
            messages: Any = replicas.respond.remote(inner, body)
            try:
                async for message in messages:
                    started = True
                    await send(message)
                return
            except BackPressureError:
                error = queue_is_full()
                break
            except RayActorError:
                if started:  # only a stream is left open for long
                    dialect = dialect_at(path)
                    return await send({"type": "http.response.body", "body": dialect.frame(dialect.error_event(error))})
            except asyncio.CancelledError:
                messages.cancel()
                raise
        await error_response(error, scope)(scope, receive, send)

    def _fingerprints(self, path: str, data: bytes, key_id: str | None) -> Fingerprints:
        with contextlib.suppress(ValueError, RecursionError):  # the replica says what is wrong
            body = parse_body(data)
            salt = clients.cache_salt(key_id, body, self._options.cache_by_user)
            if path == "/v1/messages":
                body = as_chat(body)
            return fingerprints(body, salt, self._block_bytes)
        return Fingerprints()

    async def _health(self, request: Request) -> Response:
        if await self._ask_all("check_health"):
            return Response()
        return error_response(ApiError(503, "No replica is ready."), request.scope)

    async def _scrape(self, request: Request) -> Response:
        merged: Any = _Merged(await self._ask_all("scrape"))
        return Response(await asyncio.to_thread(generate_latest, merged), media_type=CONTENT_TYPE)

    async def _ask_all(self, method: str) -> list[Any]:
        """The answers of the replicas that give one. This takes no place in their queues."""
        try:
            async with asyncio.timeout(_POLL_SECONDS):
                answers = await self._replicas.broadcast(method).results_async(return_exceptions=True)
        except (TimeoutError, RayServeException):
            return []
        return [answer for answer in answers if not isinstance(answer, BaseException)]


class _Merged:
    """Several replicas' metrics, told apart by a label."""

    def __init__(self, scrapes: list[tuple[str, str]]) -> None:
        self._scrapes = scrapes

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for replica, text in self._scrapes:
            for family in text_string_to_metric_families(text):
                joint = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                joint.samples += [each._replace(labels=each.labels | {"replica": replica}) for each in family.samples]
        return iter(merged.values())
