"""Why a call failed. Each API's dialect gives it a shape."""

from specstream_jax.core.logits_processors import ConstraintError

TOO_LONG = "context_length_exceeded"  # the code of a prompt that does not fit
_LONGEST_TEXT = 4096  # a message may quote what a client sent


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        self.status = status
        self.message = _shortened(message)
        self.param = param and _shortened(param)
        self.code = code
        super().__init__(self.message)


def _shortened(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}...{text[-half:]}"


def request_failed(error: Exception) -> ApiError:
    """From a Request's `error`."""
    return ApiError(400 if isinstance(error, ConstraintError) else 500, str(error))


def unsupported(name: str, remedy: str) -> ApiError:
    return ApiError(400, f"{name} is not supported here. {remedy}", name, "unsupported_parameter")


def queue_is_full() -> ApiError:
    return ApiError(429, "The server's queue is full. Try again shortly.", code="rate_limit_exceeded")
