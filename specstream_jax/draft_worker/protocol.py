"""The messages between a target and a draft worker, as msgpack pairs of [version, body].

Any message may be lost, repeated or overtaken. So each `Sync` and each `Drafts` supersedes all earlier ones, and a
gap in a request's tokens is reported and filled.
"""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

VERSION = 1
MAX_MESSAGE_BYTES = 32 << 20
MAX_REQUESTS = 1024  # of one target
MAX_TOKENS = 1 << 22  # of one request

Count = Annotated[int, Meta(ge=0, le=2**62)]
Tokens = Annotated[list[Annotated[int, Meta(ge=0, lt=2**31)]], Meta(max_length=MAX_TOKENS)]
Seconds = Annotated[float, Meta(ge=0, le=1e6)]


class Hello(Struct, tag=True):
    """Opens a connection, and probes one that has failed."""

    known_vocabulary: bytes  # the fingerprint that this target has already checked


class Welcome(Struct, tag=True):
    instance: Count  # changes whenever the worker has lost what it knew of this target
    fingerprint: bytes
    vocabulary: dict[int, str] | None  # left out when the target knows it


class Stranger(Struct, tag=True):
    """The worker wants a `Hello` first, or speaks another version."""


class Opening(Struct):
    prompt_length: Count
    prompt_ratio: Annotated[float, Meta(gt=0, le=1)]
    seed: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: dict[int, float] | None
    cache_salt: str | None = None


class Update(Struct, array_like=True):
    request: Count
    start: Annotated[int, Meta(ge=0, le=MAX_TOKENS)]  # where the tokens go; only new ones are sent
    tokens: Tokens
    computed: Count  # how far the target has prefilled
    until: Count  # draft until committed and guessed tokens together are this many
    opening: Opening | None = None


class Sync(Struct, tag=True):
    """Lists every open request: those left out are closed."""

    sequence: Count
    round: Count
    updates: Annotated[list[Update], Meta(max_length=MAX_REQUESTS)]


class Grant(Struct, tag=True):
    """Allows one token for each request, if the step can start in time. Both sides share a monotonic clock."""

    sequence: Count
    round: Count
    requests: Annotated[list[Count], Meta(max_length=MAX_REQUESTS)]
    latest_start: float


class Guess(Struct, array_like=True):
    request: Count
    base: Count  # the committed tokens that the worker has, which the guess continues
    tokens: Tokens
    settled: bool  # waiting will bring no more
    gap: bool  # tokens from `base` on never arrived


class Ack(Struct, array_like=True):
    grant: Count
    seconds: Seconds | None  # None if the step was not run


class Drafts(Struct, tag=True):
    """Sent after every step, and as a heartbeat."""

    instance: Count
    sequence: Count
    answers: Count  # the sequence number of the last `Sync` taken in
    round: Count
    guesses: Annotated[list[Guess], Meta(max_length=MAX_REQUESTS)]
    step_seconds: Seconds
    device_kv_bytes: Count
    ack: Ack | None
    dropped: Count = 0  # of this target's messages, in all


Message = Hello | Welcome | Stranger | Sync | Grant | Drafts

_envelope = msgspec.msgpack.Decoder(tuple[int, msgspec.Raw])
_body = msgspec.msgpack.Decoder(Message)


class Malformed(ValueError):
    pass


class OtherVersion(Malformed):
    pass


def encode(message: Message) -> bytes:
    return msgspec.msgpack.encode((VERSION, message))


def decode(data: bytes) -> Any:
    try:
        version, body = _envelope.decode(data)
        if version == VERSION:
            return _body.decode(body)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise Malformed(str(error)) from None
    raise OtherVersion(f"it speaks version {version} of the draft protocol, and this release speaks {VERSION}")
