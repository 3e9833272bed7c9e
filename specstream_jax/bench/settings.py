"""What a benchmark sends, to whom and how fast. The flags and their help come from here."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from specstream_jax.bench.modes import MODES
from specstream_jax.core import checks

_IN_PROCESS_ONLY = ("modes", "random_weights", "acceptance_rate", "link_gbps", "link_slowdown", "decode_only", "trace")
_count = partial(checks.integer, low=1)


def _path(name: str, value: Any) -> str:
    if not str(value):
        raise checks.invalid(name, value, "a path")
    return os.path.expanduser(str(value))


def _levels(name: str, value: Any) -> tuple[int, ...]:
    levels = value if isinstance(value, list | tuple) else [value]
    return tuple(sorted({_count(f"Each of {name}", level) for level in levels}))


def _modes(name: str, value: Any) -> str:
    names = dict.fromkeys(part.strip().lower().replace("+", "_") for part in str(value).split(","))
    checks.known_names("mode", names, MODES)
    return ",".join(names)


def _url(name: str, value: Any) -> str:
    try:
        url = urlsplit(str(value))
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0 and not (url.query or url.fragment)
    except ValueError:
        valid = False
    if not valid:
        raise checks.invalid(name, value, "an address such as http://localhost:8000/v1")
    if url.username is not None:
        raise ValueError(f"{name} holds a user name, which the report would show. Put a key in OPENAI_API_KEY instead.")
    return f"{url.scheme}://{url.netloc}{url.path.rstrip('/') or '/v1'}"


class Turn(NamedTuple):
    """Which run of a benchmark."""

    mode: str
    max_concurrency: int | None
    repeat: int


@dataclass(frozen=True, kw_only=True)
class Settings:
    input: str | None = checks.field(None, "JSON Lines of requests, as for generate, or a ShareGPT file.", _path)
    random_prompt_tokens: int | None = checks.field(None, "In place of --input: prompts of so many random ids.", _count)
    num_requests: int | None = checks.field(
        None, "By default all of --input, or as many random prompts as the highest --max_concurrency.", _count
    )
    max_tokens: int = checks.field(256, "For requests that set none.", _count)
    temperature: float = checks.field(0.0, "For requests that set none.", partial(checks.number, low=0))
    ignore_eos: bool = checks.field(
        False, "Go on past stop tokens. Random and ShareGPT requests always do.", checks.boolean
    )
    seed: int = checks.field(
        0, "Of the prompts, the arrivals and the sampling.", partial(checks.integer, low=0, high=2**32)
    )
    max_concurrency: Sequence[int] = checks.field(
        (), "Most requests in flight; by default all. A list, such as 1,4,8, makes a run of each.", _levels
    )
    request_rate: float | None = checks.field(
        None, "Poisson arrivals each second. By default all come at once.", partial(checks.number, low=0, above=True)
    )
    base_url: str | None = checks.field(
        None, "Measure this OpenAI-compatible server. Its key, if any, comes from OPENAI_API_KEY.", _url
    )
    modes: str = checks.field("specstream", f"What to compare, separated by commas: {', '.join(MODES)}.", _modes)
    repeats: int = checks.field(
        1,
        "Runs of each mode. The modes take turns, and the median is shown with the lowest and the highest.",
        partial(checks.integer, low=1, high=1000),
    )
    random_weights: bool = checks.field(
        False, "Read only the models' configs, and make up the weights.", checks.boolean
    )
    acceptance_rate: float | None = checks.field(
        None,
        "Script the tokens so that each draft is accepted with this chance. Both models still run in full.",
        partial(checks.number, low=0, high=1),
    )
    link_gbps: float | None = checks.field(
        None,
        "Emulate a link from host to device of so many gigabytes a second.",
        partial(checks.number, low=1e-6, high=1e4),
    )
    link_slowdown: float | None = checks.field(
        None,
        "In place of --link_gbps: a link so many times slower than the device's memory. PCIe is about 60.",
        partial(checks.number, low=1),
    )
    decode_only: bool = checks.field(
        False,
        "Compute the prompts once, untimed, and start every run from their KV. --disk_kv_dir keeps it for later.",
        checks.boolean,
    )
    trace: str | None = checks.field(None, "A folder for a Perfetto trace of each run. Tracing slows the runs.", _path)

    def __post_init__(self) -> None:
        checks.check_fields(self)
        for field in dataclasses.fields(self):
            if self.base_url and field.name in _IN_PROCESS_ONLY and getattr(self, field.name) != field.default:
                raise ValueError(f"{field.name} needs the engine in this process. Leave out either it or base_url.")
        if (self.input is None) == (self.random_prompt_tokens is None):
            raise ValueError("A benchmark needs one workload. Give either --input or --random_prompt_tokens.")
        if self.link_gbps and self.link_slowdown:
            raise ValueError("link_gbps and link_slowdown both set the emulated link's speed. Leave out one of them.")

    @property
    def mode_names(self) -> list[str]:
        return self.modes.split(",")

    @property
    def levels(self) -> Sequence[int | None]:
        """The concurrency limit of each run."""
        return self.max_concurrency or [None]

    @property
    def turns(self) -> list[Turn]:
        """Every mode runs once before any runs again, so that a machine's drift hits all alike."""
        modes = ["server"] if self.base_url else self.mode_names
        repeats = range(1, self.repeats + 1)
        return [Turn(mode, limit, repeat) for repeat in repeats for limit in self.levels for mode in modes]
