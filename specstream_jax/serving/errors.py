"""Errors as HTTP responses."""

from collections.abc import Mapping
from typing import Any

from starlette.responses import Response
from starlette.types import Scope

from specstream_jax.protocols.errors import ApiError
from specstream_jax.protocols.json_text import encode
from specstream_jax.protocols.routes import dialect_at
from specstream_jax.serving.paths import route_of

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(body), status, headers, "application/json")


def error_response(error: ApiError, scope: Scope) -> Response:
    """In the shape of the API that was called."""
    dialect = dialect_at(route_of(scope))
    return json_response(dialect.error(error), error.status, _HEADERS.get(error.status))
