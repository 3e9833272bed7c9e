"""How a stream of the Responses API is written."""

from collections.abc import Iterator

from specstream_jax.protocols.dialect import NamedEvents
from specstream_jax.protocols.errors import TOO_LONG, ApiError
from specstream_jax.protocols.json_text import Json, encode_in_pieces

_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}  # Codex tries again after any code that it does not know


class ResponsesDialect(NamedEvents):
    def error_event(self, error: ApiError) -> Json:
        """OpenAI's client raises on an event with an `error`."""
        return {"type": "error", **cause(error), "param": error.param, **self.error(error)}

    def frame_in_pieces(self, event: Json) -> Iterator[bytes]:
        """All but the deltas repeat the output, with every log-probability."""
        if event["type"].endswith(".delta"):
            yield self.frame(event)
            return
        yield b"event: %b\ndata: " % event["type"].encode()
        yield from encode_in_pieces(event)
        yield b"\n\n"


def cause(error: ApiError) -> Json:
    code = error.code if error.code == TOO_LONG else _CODES.get(error.status, "server_error")
    return {"code": code, "message": error.message}
