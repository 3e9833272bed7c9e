"""What stands before the guard, on one machine and on Ray alike: the request log, and CORS."""

import logging

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from specstream_jax.core.progress import TIMED_LINES
from specstream_jax.serving.options import ServerOptions
from specstream_jax.serving.request_log import RequestLog


def around(guarded: ASGIApp, options: ServerOptions) -> ASGIApp:
    """CORS is outside the guard, since a preflight carries no key, and a page must be able to read a refusal."""
    app = guarded
    if options.allowed_origins:
        app = CORSMiddleware(
            app,
            allow_origins=options.allowed_origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            expose_headers=("Retry-After",),
        )
    return RequestLog(app, options.unlogged_routes) if options.log_requests else app


def log_to_stderr() -> None:
    """For a process of Ray's, which has no command around it to show the log."""
    handler = logging.StreamHandler()
    handler.setFormatter(TIMED_LINES)
    logger = logging.getLogger("specstream")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    for name in ("specstream.compile", "specstream.progress"):  # these feed bars
        logging.getLogger(name).setLevel(logging.WARNING)
