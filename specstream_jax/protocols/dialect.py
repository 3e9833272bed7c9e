"""How an API writes its errors, and frames the events of a stream."""

from collections.abc import Iterator

from specstream_jax.protocols.errors import ApiError
from specstream_jax.protocols.json_text import Json, encode

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class Dialect:
    """That of OpenAI's completions. It has no state, so it also speaks for calls that never reach an adapter."""

    keep_alive = b": keep-alive\n\n"
    end = b"data: [DONE]\n\n"

    def error(self, error: ApiError) -> Json:
        kind = _TYPES.get(error.status, "invalid_request_error")
        return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}

    def error_event(self, error: ApiError) -> Json:
        """For a stream that has begun."""
        return self.error(error)

    def frame(self, event: Json) -> bytes:
        return b"data: %b\n\n" % encode(event)

    def frame_in_pieces(self, event: Json) -> Iterator[bytes]:
        """The same bytes. An API whose events may be large writes them in short steps."""
        yield self.frame(event)


class NamedEvents(Dialect):
    """Each event is named after its type, and the last one ends the stream."""

    end = b""

    def frame(self, event: Json) -> bytes:
        return b"event: %b\n%b" % (event["type"].encode(), super().frame(event))
