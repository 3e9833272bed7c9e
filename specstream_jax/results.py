"""What the engine gives back."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    text: str  # without the stop token or stop string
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


@dataclass(frozen=True)
class Delta:
    """What a stream adds to its result. Only the last has a finish reason."""

    text: str
    token_ids: list[int]
    finish_reason: str | None
    logprobs: list[float] | None = None
    top_logprobs: list[list[tuple[int, float]]] | None = None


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
    device_kv_used_bytes: int  # on each device: pages in use, staging, frontiers and the drafter's KV
    peak_device_kv_bytes: int
    host_kv_used_bytes: int  # by running requests
    host_kv_cached_bytes: int  # kept for later requests, until the room is needed
    draft_copy_bytes: int = 0  # of device_kv_used_bytes: the 4-bit copies from which the target drafts for itself
