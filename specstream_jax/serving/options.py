"""The server's own options, beside those of the engine."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from specstream_jax.core import checks
from specstream_jax.core.sampling_params import NEUTRAL_SAMPLING, SamplingParams
from specstream_jax.core.sizes import parse_bytes

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s*?#@]+")
_USUAL_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")


def _name(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise checks.invalid(name, value, "text that is not empty")
    return value


def _names(name: str, value: Any) -> tuple[str, ...]:
    return tuple(_name(name, each) for each in (value if isinstance(value, list | tuple) else [value]))


def _listed(name: str, value: Any) -> list[str]:
    """Each value may hold several, with commas between them or as a JSON list."""
    items: list[str] = []
    for text in _names(name, value):
        try:
            items += _names(name, json.loads(text) if text.startswith("[") else text.split(","))
        except (json.JSONDecodeError, RecursionError):
            raise checks.invalid(name, text, 'a list, such as a,b or ["a", "b"]') from None
    return [item.strip() for item in items]


def _origins(name: str, value: Any) -> tuple[str, ...]:
    """As a browser spells them, since they are compared as text."""
    origins = [_USUAL_PORT.sub(r"\1\2", each.lower().removesuffix("/")) for each in _listed(name, value)]
    for origin in origins:
        if not _ORIGIN.fullmatch(origin):
            raise checks.invalid(f"Each of {name}", origin, "* or a scheme and a host, such as http://localhost:3000")
    return tuple(origins)


def _routes(name: str, value: Any) -> tuple[str, ...]:
    routes = _listed(name, value)
    for route in routes:
        if not route.startswith("/"):
            raise checks.invalid(f"Each of {name}", route, "a path, such as /health")
    return tuple(routes)


def _sampling(name: str, value: Any) -> dict[str, Any]:
    given = checks.json_object(name, value)
    checks.known_names(f"field of {name}", given, NEUTRAL_SAMPLING)
    checked = SamplingParams(**given)
    return {field: getattr(checked, field) for field in given if given[field] is not None}


def _interval(name: str, value: Any) -> float:
    seconds = checks.number(name, value, 0, 86400)
    if 0 < seconds < 0.01:
        raise checks.invalid(name, value, "0, or at least 0.01 seconds")
    return seconds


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
    default_sampling: Mapping[str, Any] | None = checks.field(
        None,
        "JSON with temperature, top_k, top_p, min_p or repetition_penalty, for requests that give none. By default "
        "the model's.",
        _sampling,
    )
    allowed_origins: Sequence[str] = checks.field(
        (), "Web pages that may call the API, such as http://localhost:3000, or * for all. By default none.", _origins
    )
    log_requests: bool = checks.field(True, "Log a line for each request, which never has its text.", checks.boolean)
    unlogged_routes: Sequence[str] = checks.field(
        (), "Paths, such as /health, that get a line only if they fail.", _routes
    )
    log_interval: float = checks.field(
        10.0, "Seconds between the lines of throughput and memory; 0 turns them off.", _interval
    )
    draft_listen: str | None = checks.field(
        None,
        "Also draft for remote targets, on this PORT of loopback or HOST:PORT. Beyond loopback, or with an API key, "
        "it needs draft_key.",
        _name,
    )

    def __post_init__(self) -> None:
        checks.check_fields(self)
