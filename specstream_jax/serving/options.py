"""The server's own options, beside those of the engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from specstream_jax.core import checks
from specstream_jax.core.sizes import parse_bytes


def _name(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise checks.invalid(name, value, "text that is not empty")
    return value


def _names(name: str, value: Any) -> tuple[str, ...]:
    return tuple(_name(name, each) for each in (value if isinstance(value, list | tuple) else [value]))


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = checks.field("127.0.0.1", "The address to listen on; 0.0.0.0 lets other machines in.", _name)
    port: int = checks.field(
        8000, "The port to listen on; 0 takes a free one.", partial(checks.integer, low=0, high=65535)
    )
    served_model_name: Sequence[str] = checks.field((), "The model's name in the API. By default, as --model.", _names)
    max_queued_requests: int = checks.field(
        256, "Requests that may be open beyond max_num_seqs; more get a 429.", partial(checks.integer, low=0)
    )
    max_body_bytes: int = checks.field(32 << 20, "The largest request body, such as 32MiB.", parse_bytes)
    cache_by_user: bool = checks.field(
        True, "Share cached prompts only among requests with the same user and safety_identifier.", checks.boolean
    )
    shutdown_timeout: float = checks.field(
        25.0, "Seconds that open requests get to finish after SIGTERM.", partial(checks.number, low=0)
    )
    draft_listen: str | None = checks.field(
        None,
        "Also draft for remote targets, on this PORT of loopback or HOST:PORT. Beyond loopback, or with an API key, "
        "it needs draft_key.",
        _name,
    )

    def __post_init__(self) -> None:
        checks.check_fields(self)
