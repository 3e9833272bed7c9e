"""Errors in OpenAI's shape."""

from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from specstream_jax.serving.json_text import encode

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}
_LONGEST_TEXT = 4096  # a message may quote what a client sent


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(body), status, headers, "application/json")


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        message = _shortened(message)
        param = param and _shortened(param)
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return json_response(self.body, self.status, _HEADERS.get(self.status))


def _shortened(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}...{text[-half:]}"


def queue_is_full() -> ApiError:
    return ApiError(429, "The server's queue is full. Try again shortly.", code="rate_limit_exceeded")
