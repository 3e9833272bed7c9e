"""A prompt as a completion echoes it: each token's place and score."""

from collections.abc import Iterator, Sequence

from specstream_jax.core.results import Delta
from specstream_jax.protocols.logprobs import Entry
from specstream_jax.text import Tokenizer
from specstream_jax.text.stream import Utf8Decoder

UNSCORED = float("nan")  # nothing predicts the first token


def prompt_entries(tokenizer: Tokenizer | None, ids: Sequence[int], text: str, scores: Delta) -> Iterator[Entry]:
    """One for each token. Their texts add up to `text`."""
    assert scores.prompt_logprobs and scores.prompt_top_logprobs
    sizes = _sizes(tokenizer, ids, text) if tokenizer else [0] * len(ids)
    offset = 0
    for token, size, logprob, top in zip(ids, sizes, scores.prompt_logprobs, scores.prompt_top_logprobs, strict=True):
        yield Entry(
            token, UNSCORED if logprob is None else logprob, top or [], b"", text[offset : offset + size], offset
        )
        offset += size


def _sizes(tokenizer: Tokenizer, ids: Sequence[int], text: str) -> Iterator[int]:
    """How many of the text's characters each token completes. The tokenizer may have added a BOS or a space."""
    utf8 = Utf8Decoder(errors="replace")
    place = 0
    for token in ids[:-1]:
        piece = utf8.decode(tokenizer.token_bytes(token))
        if not text.startswith(piece, place):
            if token in tokenizer.special_ids:
                piece = ""
            elif tokenizer.dummy_prefix:
                piece = piece.removeprefix(" ")
        size = min(len(piece), len(text) - place)
        yield size
        place += size
    yield len(text) - place  # the rest: a normaliser may have changed the length
