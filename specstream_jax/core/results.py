"""What the engine gives back."""

from dataclasses import dataclass
from typing import Any

from specstream_jax.core.sizes import format_bytes
from specstream_jax.core.trace import Trace

_SHOWN = 4  # items of a long list in a repr


@dataclass(frozen=True)
class Result:
    text: str  # without the stop token or stop string, unless include_stop_str_in_output is set
    token_ids: list[int]  # with the stop token, where one ended the request
    finish_reason: str  # "stop" or "length"
    prompt_tokens: int
    cached_tokens: int  # of the prompt, whose KV was reused
    seed: int  # gives the same tokens again
    rounds: int  # of decoding; the first token comes from the prefill
    first_token_seconds: float  # from the request's arrival, as is total_seconds
    total_seconds: float
    logprobs: list[float] | None = None  # from the model's raw logits
    top_logprobs: list[list[tuple[int, float]]] | None = None
    prompt_logprobs: list[float | None] | None = None  # of each prompt token given those before it; None for the first
    prompt_top_logprobs: list[list[tuple[int, float]] | None] | None = None
    stop_reason: str | int | None = None  # the stop string, or the one of stop_token_ids, that ended it
    index: int = 0  # among the `n` results of its prompt
    trace: Trace | None = None  # each round, if the call had trace=True

    def __repr__(self) -> str:
        values = vars(self) | {"index": self.index or None}
        shown = (f"{name}={_short(value)}" for name, value in values.items() if value is not None)
        return f"Result({', '.join(shown)})"

    def __str__(self) -> str:
        return f"{self.text or _short(self.token_ids)}\n[{summary(self)}; seed {self.seed}]"

    def _repr_html_(self) -> str | None:
        """For notebooks, which show the repr where this gives None."""
        return self.trace._repr_html_() if self.trace else None


def summary(result: Result) -> str:
    decoding = result.total_seconds - result.first_token_seconds
    tokens = len(result.token_ids)
    cached = f" ({result.cached_tokens} cached)" if result.cached_tokens else ""
    cut = ", cut off" if result.finish_reason == "length" else ""
    speed = f", then {(tokens - 1) / decoding:.1f} tokens/s" if decoding else ""
    counts = f"{result.prompt_tokens} tokens in{cached}, {tokens} out{cut}"
    return f"{counts}; first after {result.first_token_seconds:.1f} s{speed}"


def _short(value: Any) -> str:
    if isinstance(value, list):
        more = [f"... {len(value)} in all"] * (len(value) > 2 * _SHOWN)
        return f"[{', '.join([*map(_short, value[:_SHOWN] if more else value), *more])}]"
    return repr(round(value, 3) if isinstance(value, float) else value)


@dataclass(frozen=True)
class Delta:
    """What a stream adds to its result. Only the first has the prompt's scores, and only the last a finish reason."""

    text: str
    token_ids: list[int]
    finish_reason: str | None
    logprobs: list[float] | None = None
    top_logprobs: list[list[tuple[int, float]]] | None = None
    prompt_logprobs: list[float | None] | None = None
    prompt_top_logprobs: list[list[tuple[int, float]] | None] | None = None
    stop_reason: str | int | None = None
    prompt_tokens: int | None = None  # only the last has the counts
    cached_tokens: int | None = None  # of the prompt, whose KV was reused
    output_tokens: int | None = None  # of all the deltas


@dataclass(frozen=True)
class Stats:
    """Totals since the start or `reset_stats()`, and the memory in use now."""

    output_tokens: int
    rounds: int  # of decoding
    accept_length: float  # tokens committed for each request and round
    draft_tokens: int
    accepted_tokens: int
    streamed_bytes: int  # from host to devices, in decoding rounds
    prefill_streamed_bytes: int
    prefill_tokens: int  # computed, not reused
    preemptions: int
    draft_outages: int  # times that a draft in another process failed, and decoding went on without it
    draft_messages_dropped: int  # stale, repeated or malformed
    device_kv_used_bytes: int  # on each device: pages in use, staging, frontiers, all state slots and the drafter's KV
    peak_device_kv_bytes: int
    host_kv_used_bytes: int  # by running requests
    host_kv_cached_bytes: int  # kept for later requests, until the room is needed
    drafts: int = 0  # proposals verified: one for each request and round in which it had draft tokens
    draft_copy_bytes: int = 0  # of device_kv_used_bytes: the copy from which the target drafts for itself
    state_bytes: int = 0  # of device_kv_used_bytes: the recurrent state of a hybrid model's running requests
    snapshot_bytes: int = 0  # of host_kv_cached_bytes: states from which later requests can resume
    disk_kv_used_bytes: int = 0  # in disk_kv_dir, by all models and processes
    disk_kv_capacity_bytes: int = 0
    disk_restored_tokens: int = 0  # of the target's prompts
    disk_read_bytes: int = 0
    disk_written_bytes: int = 0
    disk_failed_reads: int = 0  # files that were damaged, missing or slow, and whose tokens were computed again
    disk_dropped_writes: int = 0  # files that were not stored, as on a full disk

    def __str__(self) -> str:
        lines = []
        uses_disk = any(value for name, value in vars(self).items() if name.startswith("disk_"))
        for name, value in vars(self).items():
            if name.startswith("disk_") and not uses_disk:
                continue
            shown = format_bytes(value) if name.endswith("_bytes") else f"{round(value, 2):,}"
            lines.append(f"{name:<24}{shown:>12}")
        return "\n".join(lines)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """For IPython."""
        printer.text(str(self))
