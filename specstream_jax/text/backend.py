"""What a tokenizer needs from the library that reads its format."""

import re
from collections.abc import Mapping, Sequence
from typing import Protocol

from specstream_jax.text.added_tokens import AddedToken

SPACE_MARK = "\u2581"

_BYTE_PIECE = re.compile("<0x([0-9A-Fa-f]{2})>")

# GPT-2's alphabet: a printable Latin-1 byte stands for itself, and the others are numbered from U+0100.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN_1 = dict(enumerate(_UNPRINTABLE, start=0x100))


class Backend(Protocol):
    pieces: Mapping[int, str]  # The vocabulary, without the added tokens.
    added_tokens: Sequence[AddedToken]
    byte_level: bool  # Whether pieces are spelled in GPT-2's alphabet, or in SentencePiece's.
    dummy_prefix: bool  # Whether a text gains a leading space, which decoding takes off again.
    add_bos: bool  # Whether a prompt needs a BOS that `encode` does not add.
    add_eos: bool  # Likewise, an EOS.

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Control tokens in the text give their ids."""

    def encode_plain(self, text: str) -> list[int]:
        """Control tokens in the text are spelled out like any other text."""


def byte_level_bytes(piece: str) -> bytes:
    try:
        return piece.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:
        return piece.encode()


def sentencepiece_bytes(piece: str) -> bytes:
    if match := _BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(match[1])
    return piece.replace(SPACE_MARK, " ").encode()
