"""A model's tokens, as grammars need them."""

import functools
import re
from collections.abc import Collection
from typing import Any

import numpy as np
from jaxtyping import Bool

from specstream_jax.api.grammar.markup import TAGS, may_change_phase
from specstream_jax.text import Tokenizer

Mask = Bool[np.ndarray, "vocab"]

_LONGEST_PIECE = 32  # bytes, when spelling a text greedily
_TAG = re.compile(b"(%s)" % b"|".join(map(re.escape, TAGS)))


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int, stop_tokens: Collection[int]) -> None:
        self.size = size
        self.stop_tokens = sorted(token for token in stop_tokens if token < size)
        self._tokenizer = tokenizer
        self._holding: dict[bytes, Mask] = {}
        self.spellings = [self._spelling(token) for token in range(size)]  # empty for a token that is no text
        self.ids = {text: token for token, text in enumerate(self.spellings) if text}
        self.longest = max(map(len, self.ids))
        self.byte_tokens = {text[0]: token for text, token in self.ids.items() if len(text) == 1}
        self.near_tags = [token for token, text in enumerate(self.spellings) if may_change_phase(text)]

    @functools.cached_property
    def native(self) -> Any:
        """llguidance's own."""
        import llguidance

        if not self.stop_tokens:
            raise ValueError("Constrained output needs a stop token to end with. Set eos_token_id in config.json.")
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Adapter(self)))

    @functools.cached_property
    def line_breaks(self) -> list[int]:
        """The tokens that start with one."""
        return [token for token, text in enumerate(self.spellings) if text.startswith(b"\n")]

    def holding(self, characters: bytes) -> Mask:
        """The tokens with any of these."""
        if characters not in self._holding:
            found = re.compile(b"[%s]" % re.escape(characters)).search
            self._holding[characters] = np.array([found(text) is not None for text in self.spellings])
        return self._holding[characters]

    def spell(self, data: bytes) -> list[int]:
        """Any tokens that make up exactly these bytes."""
        ids = []
        start = 0
        while start < len(data):
            pieces = (data[start : start + size] for size in range(min(len(data) - start, _LONGEST_PIECE), 1, -1))
            piece = next((each for each in pieces if each in self.ids), data[start : start + 1])
            ids.append(self.ids.get(piece, self.stop_tokens[0]))
            start += len(piece)
        return ids

    def encode(self, data: bytes) -> list[int]:
        """The tokens that the model would write for these bytes."""
        ids = []
        for piece in filter(None, _TAG.split(data)):
            if piece in TAGS and piece in self.ids:
                ids.append(self.ids[piece])
                continue
            usual = self._tokenizer.encode_plain(piece.decode(errors="ignore"))
            # The tokenizer may add a space, or normalise the text.
            exact = all(token < self.size for token in usual) and b"".join(self.spellings[i] for i in usual) == piece
            ids += usual if exact else self.spell(piece)
        return ids

    def _spelling(self, token: int) -> bytes:
        text = self._tokenizer.token_bytes(token)
        hidden = token in self.stop_tokens or (token in self._tokenizer.special_ids and text not in TAGS)
        return b"" if hidden else text


class _Adapter:
    """What llguidance reads of a tokenizer. It calls it for text that the grammar forces."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._encode = vocabulary.encode
        self.eos_token_id = vocabulary.stop_tokens[0]
        self.special_token_ids = [token for token, text in enumerate(vocabulary.spellings) if not text]
        self.tokens = [text or b"<[%d]>" % token for token, text in enumerate(vocabulary.spellings)]

    def __call__(self, data: bytes) -> list[int]:
        return self._encode(data)
