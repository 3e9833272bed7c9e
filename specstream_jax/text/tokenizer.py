"""One tokenizer interface over the file formats."""

import unicodedata
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from types import MappingProxyType

import numpy as np

from checkpoints_convert import gguf
from specstream_jax.text.added_tokens import TokenMatcher
from specstream_jax.text.backend import SPACE_MARK, Backend, byte_level_bytes, sentencepiece_bytes
from specstream_jax.text.config import TokenizerConfig
from specstream_jax.text.sentencepiece_backend import SentencePieceBackend
from specstream_jax.text.tokenizers_backend import TokenizersBackend, read_tokenizer_json, read_vocab_and_merges

# In order of preference.
_READERS: dict[str, Callable[[Path, TokenizerConfig], Backend]] = {
    "tokenizer.json": read_tokenizer_json,
    "tokenizer.model": SentencePieceBackend,
    "vocab.json": read_vocab_and_merges,
}
_PART = 1024  # characters. Normalising keeps the GIL, and takes quadratic time on a run of accents.
_CUT_TOKENS = 16  # the most that a cut between a letter and its accents can add


class Tokenizer:
    """Text to ids and back. Threads may share one.

    A library encodes. Decoding only joins each token's bytes, so it can be done a token at a time.
    """

    def __init__(self, backend: Backend, config: TokenizerConfig) -> None:
        self._backend = backend
        self.named_tokens = config.named_tokens
        self.added_ids = frozenset(token.id for token in backend.added_tokens)
        self.special_ids = frozenset(token.id for token in backend.added_tokens if token.special)
        self.control_tokens = TokenMatcher(token for token in backend.added_tokens if token.special)
        self.dummy_prefix = backend.dummy_prefix
        self.tokens = {**backend.pieces, **{token.id: token.content for token in backend.added_tokens}}
        self._ids = {token: i for i, token in self.tokens.items()}
        self.bos_token_id = self._named_id("bos_token")
        self.eos_token_id = self._named_id("eos_token")

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of a raw prompt, in which control tokens count as such. One that brings its own BOS gets no other."""
        _check_text(text)
        ids = self._backend.encode(text, add_special_tokens)
        if add_special_tokens:
            bos, eos = self.bos_token_id, self.eos_token_id
            if ids[:2] == [bos, bos]:
                del ids[0]
            elif self._backend.add_bos and bos is not None and ids[:1] != [bos]:
                ids.insert(0, bos)
            if self._backend.add_eos and eos is not None and ids[-1:] != [eos]:
                ids.append(eos)
        return ids

    def encode_plain(self, text: str) -> list[int]:
        """The ids of a text in which control tokens are only text."""
        _check_text(text)
        return self._backend.encode_plain(text)

    def check_length(self, text: str, limit: int) -> None:
        """Refuses a text that cannot fit in `limit` tokens. Encoding it would take a hundred times its size."""
        _check_text(text)
        if len(text) <= limit:
            return
        fewest = 0.0
        for start in range(0, len(text), _PART):
            part = text[start : start + _PART]
            # The tokenizer may normalise first, and so shorten the text.
            forms = {part, unicodedata.normalize("NFC", part), unicodedata.normalize("NFKC", part)}
            fewest += min(self._shares[np.frombuffer(form.encode(), np.uint8)].sum() for form in forms)
            fewest -= 0 if part[0].isascii() else _CUT_TOKENS
            if fewest >= limit + 1 + _CUT_TOKENS:
                raise ValueError(
                    f"The prompt's {len(text)} characters make more than {limit} tokens, "
                    f"but the maximum context length is {limit}. Shorten the prompt."
                )

    @cached_property
    def _shares(self) -> np.ndarray:
        """The least part of a token that each byte takes up."""
        return np.array([1 / self._longest[byte] if byte in self._longest else 0 for byte in range(0x100)])

    @cached_property
    def _longest(self) -> dict[int, int]:
        """The size of the longest token that holds each byte, for the bytes that encoding never drops."""
        longest: dict[int, int] = {}
        for spelling in sorted(map(self.token_bytes, self.tokens), key=len):
            longest.update(dict.fromkeys(spelling, len(spelling)))
        backend, dropped = self._backend, set[int]()
        if not backend.byte_level or any(token.lstrip or token.rstrip for token in backend.added_tokens):
            dropped.update(range(0x21), [0x7F], "\x85\xa0\u1680\u2028\u2029\u3000".encode())  # blanks and controls
        if not backend.byte_level:
            dropped.update(SPACE_MARK.encode())  # it is read as a blank
        if not backend.byte_level and "<0x80>" not in self._ids:
            dropped.update(range(0x100))  # with no byte fallback, one token stands for any run of unknown text
        return {byte: size for byte, size in longest.items() if byte not in dropped}

    def decode(self, ids: Iterable[int], skip_special: bool = True) -> str:
        """Skips unknown ids. Bytes that are no UTF-8 become U+FFFD."""
        skipped = self.special_ids if skip_special else frozenset()
        data = b"".join(self.token_bytes(i) for i in map(int, ids) if i not in skipped)
        text = data.decode(errors="replace")
        return text.removeprefix(" ") if self.dummy_prefix else text

    def token_bytes(self, token_id: int) -> bytes:
        """What a token spells, special or not. Empty for an unknown id, such as an embedding's padding row."""
        token_id = int(token_id)
        token = self.tokens.get(token_id, "")
        if token_id in self.special_ids:
            return token.encode()
        if not self._backend.byte_level:
            return sentencepiece_bytes(token)
        return token.encode() if token_id in self.added_ids else byte_level_bytes(token)

    def vocabulary(self) -> Mapping[str, int]:
        """Every token's id, added tokens included."""
        return MappingProxyType(self._ids)

    def _named_id(self, name: str) -> int | None:
        token = self.named_tokens.get(name)
        return None if token is None else self._ids[token]


def load_tokenizer(folder: Path) -> Tokenizer | None:
    """The tokenizer in a model's folder or GGUF file, or None if it has none."""
    if gguf.is_gguf(folder):
        return _load_from_gguf(folder)
    for name, read in _READERS.items():
        if (folder / name).exists():
            config = TokenizerConfig.read(folder)
            return Tokenizer(read(folder / name, config), config)
    return None


def _load_from_gguf(path: Path) -> Tokenizer | None:
    files = gguf.read_tokenizer(path)
    if files is None:
        return None
    config = TokenizerConfig.parse(path, files.config)
    if isinstance(files.model, bytes):
        return Tokenizer(SentencePieceBackend(path, config, files.model), config)
    return Tokenizer(TokenizersBackend(files.model, path, config), config)


def check_draft_tokenizer(target: Tokenizer, draft: Tokenizer) -> None:
    """A draft fits if every id that both tokenizers have is the same token. Either may have more."""
    check_draft_tokens(target.tokens, draft.tokens)


def check_draft_tokens(target: Mapping[int, str], draft: Mapping[int, str]) -> None:
    for token_id, token in target.items():
        if (other := draft.get(token_id, token)) != token:
            raise ValueError(
                f"The draft's tokenizer differs from the target's: id {token_id} is {other!r} in the draft and "
                f"{token!r} in the target. Choose a draft_model that shares the target's tokenizer, or use none."
            )


def _check_text(text: str) -> None:
    if not isinstance(text, str):
        raise ValueError(f"Expected text to tokenize, not {type(text).__name__}. Pass a string.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        context = text[max(error.start - 20, 0) : error.start + 20]
        raise ValueError(
            f"The text holds a lone surrogate, U+{ord(text[error.start]):04X}, in {context!r}. "
            "Remove it, or decode the text's source with its true encoding."
        ) from None
