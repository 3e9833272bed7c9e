"""Errors in a stream of the Responses API."""

from specstream_jax.protocols.dialect import NamedEvents
from specstream_jax.protocols.errors import ApiError
from specstream_jax.protocols.json_text import Json

TOO_LONG = "context_length_exceeded"

_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}  # Codex tries again after any code that it does not know


class ResponsesDialect(NamedEvents):
    def error_event(self, error: ApiError) -> Json:
        """OpenAI's client raises on an event with an `error`."""
        return {"type": "error", **cause(error), "param": error.param, **self.error(error)}


def cause(error: ApiError) -> Json:
    code = error.code if error.code == TOO_LONG else _CODES.get(error.status, "server_error")
    return {"code": code, "message": error.message}
