"""Errors and keep-alives in Anthropic's shape."""

from specstream_jax.protocols.dialect import NamedEvents
from specstream_jax.protocols.errors import TOO_LONG, ApiError
from specstream_jax.protocols.json_text import Json

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class AnthropicDialect(NamedEvents):
    keep_alive = b'event: ping\ndata: {"type":"ping"}\n\n'

    def error(self, error: ApiError) -> Json:
        message = error.message
        if error.code == TOO_LONG:
            message = f"prompt is too long: {message}"  # the words on which agents compact their history
        kind = _TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}
