"""Runs the app on one machine, until a signal drains it."""

import asyncio
import contextlib
import ipaddress
import logging
import os
import signal
import socket
from collections.abc import Collection

import uvicorn

from specstream_jax.core.options import Options
from specstream_jax.protocols.json_text import spare_the_collector
from specstream_jax.serving import clients, front
from specstream_jax.serving.app import Service
from specstream_jax.serving.connection import IDLE_SECONDS, Connection
from specstream_jax.serving.guard import Guard
from specstream_jax.serving.options import ServerOptions
from specstream_jax.serving.status_log import StatusLog

_LAST_WORDS_SECONDS = 3  # for the errors to reach the clients whose time ran out

_log = logging.getLogger("specstream")


def serve(options: Options, server_options: ServerOptions, api_keys: Collection[str] = ()) -> None:
    """The port is bound first, so that a taken one fails at once, but accepts nothing until requests can run.

    `api_keys` take the place of those in the environment.
    """
    if server_options.draft_listen and (options.draft_model or options.draft_address):
        raise ValueError(
            "A server that drafts for others has no draft of its own. Leave out draft_model and draft_address."
        )
    if not all(key.strip() for key in api_keys):
        raise ValueError("api_key is empty, as from a variable that is not set. Give a key, or leave the flag out.")
    key_ids = frozenset(clients.key_id(os.fsencode(key)) for key in api_keys) or clients.accepted_key_ids()
    if server_options.draft_listen:
        from specstream_jax.draft_worker.hosting import check_listening

        check_listening(server_options.draft_listen, options.draft_key, has_api_key=bool(key_ids))
    logging.getLogger("specstream.compile").setLevel(logging.WARNING)  # no bar for what the background compiles
    with _bind(server_options.host, server_options.port) as listener:
        from specstream_jax.api.llm_engine import LLMEngine

        with contextlib.ExitStack() as held:
            address = server_options.draft_listen
            side_job = None
            llm_engine = held.enter_context(contextlib.closing(LLMEngine(options, lends_drafts=bool(address))))
            if address:
                from specstream_jax.serving.side_job import SideJob

                side_job = held.enter_context(contextlib.closing(SideJob(llm_engine, address)))
            service = Service(llm_engine, server_options, side_job)
            held.enter_context(contextlib.closing(StatusLog(service.metrics, server_options.log_interval)))
            spare_the_collector()
            try:
                _Server(service, server_options, key_ids).run_on(listener)
            finally:
                service.worker.stop()
                service.worker.join()


def _bind(host: str, port: int) -> socket.socket:
    # asyncio turns Nagle's delay off only on sockets that name their protocol.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise OSError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another host or port.") from None
    return listener


class _Server(uvicorn.Server):
    def __init__(self, service: Service, options: ServerOptions, key_ids: Collection[str]) -> None:
        self._service = service
        self._key_ids = key_ids
        self._any_origin = "*" in options.allowed_origins
        self._timeout = options.shutdown_timeout
        config = uvicorn.Config(
            front.around(Guard(service.app, key_ids, options.max_body_bytes), options),
            http=Connection,
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=int(self._timeout) + _LAST_WORDS_SECONDS,
        )
        super().__init__(config)

    def run_on(self, listener: socket.socket) -> None:
        host, port = listener.getsockname()[:2]
        if not (self._key_ids or ipaddress.ip_address(host).is_loopback):
            _log.warning("Anyone who can reach %s may use this server. Set SPECSTREAM_API_KEY to ask for a key.", host)
        if self._any_origin and not self._key_ids:
            _log.warning("Any web page may use this server. List allowed_origins, or set SPECSTREAM_API_KEY.")
        logging.getLogger("specstream.progress").setLevel(logging.WARNING)  # the status log has lines in place of bars
        # uvicorn raises the signal again once it has drained, which would turn a clean exit into a kill.
        signal.signal(signal.SIGTERM, self.handle_exit)
        listener.listen(self.config.backlog)
        _log.info("Serving %s at http://%s:%d/v1", self._service.names[0], f"[{host}]" if ":" in host else host, port)
        self.run([listener])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        _log.info("Shutting down. Open requests have %g s to finish.", self._timeout)
        asyncio.get_running_loop().call_later(self._timeout, self._service.stop)
        await super().shutdown(sockets)
