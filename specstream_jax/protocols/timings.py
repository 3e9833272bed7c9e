"""llama.cpp's `timings`, from which its clients show a speed."""

from specstream_jax.core.request import Request
from specstream_jax.protocols.json_text import Json


def timings(request: Request) -> Json:
    """So far. The prompt's time includes any wait in the queue, and the first token comes with it."""
    computed = request.prompt_length - request.cached_tokens
    decoding = request.total_seconds - request.first_token_seconds
    return {
        "cache_n": request.cached_tokens,
        **_phase("prompt", computed, computed, request.first_token_seconds),
        **_phase("predicted", request.output_length, request.output_length - 1, decoding),
    }


def _phase(name: str, tokens: int, timed_tokens: int, seconds: float) -> Json:
    measured = timed_tokens > 0 and seconds > 0
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / timed_tokens if measured else 0.0,
        f"{name}_per_second": timed_tokens / seconds if measured else 0.0,
    }
