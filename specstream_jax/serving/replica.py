"""One engine in a Ray actor. It runs the app for the gateway, and yields the app's ASGI messages."""

import asyncio
from collections.abc import AsyncIterator

from ray import serve
from starlette.types import Message, Scope

from specstream_jax.core.options import Options
from specstream_jax.protocols.json_text import spare_the_collector
from specstream_jax.serving import front, request_log
from specstream_jax.serving.app import Service
from specstream_jax.serving.guard import replay
from specstream_jax.serving.options import ServerOptions
from specstream_jax.serving.status_log import StatusLog


class Replica:
    def __init__(self, options: Options, server_options: ServerOptions) -> None:
        from specstream_jax.api.llm_engine import LLMEngine  # after Ray has chosen this process's GPUs

        front.log_to_stderr()
        self._llm_engine = LLMEngine(options)
        self._service = Service(self._llm_engine, server_options)
        self._app = request_log.Reporting(self._service.app)
        self._status = StatusLog(self._service.metrics, server_options.log_interval)
        spare_the_collector()
        self._name = serve.get_replica_context().replica_id.unique_id

    def __del__(self) -> None:
        """Ray calls this once the replica has drained, and then kills its process, with any unfinished writes."""
        if hasattr(self, "_status"):  # it is also called for one that failed to start
            self._status.close()
            self._service.stop()
            self._service.worker.join()
            self._llm_engine.close()

    async def respond(self, scope: Scope, body: bytes) -> AsyncIterator[Message]:
        messages: asyncio.Queue[Message] = asyncio.Queue(1)
        running = asyncio.ensure_future(self._app(scope, replay(body), messages.put))
        try:
            while True:
                coming = asyncio.ensure_future(messages.get())
                await asyncio.wait((coming, running), return_when=asyncio.FIRST_COMPLETED)
                if not coming.done() and messages.empty():
                    running.result()
                    return
                message = await coming
                if message["type"] == "http.response.start":
                    message["headers"] = [*message["headers"], (b"x-specstream-replica", self._name.encode())]
                yield message
        finally:
            coming.cancel()
            running.cancel()

    async def scrape(self) -> tuple[str, str]:
        return self._name, self._service.metrics.exposition().decode()

    async def check_health(self) -> None:
        """Ray replaces a replica whose check fails."""
        self._service.worker.check_health()
