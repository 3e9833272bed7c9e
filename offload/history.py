"""The committed KV of a request, and the chunks that it is made of."""

import hashlib
import os
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from jaxtyping import Array

HostChunk = tuple[Array, ...]  # one pinned array for each layer
NO_SLOT = -1


@dataclass(eq=False)
class Chunk:
    """The KV of `chunk_tokens` committed tokens. It never changes, so requests share it; only its home does."""

    key: bytes
    pages: list[int] | None = None
    host: HostChunk | None = None
    references: int = 0
    first: bool = False  # of its histories
    raw: bool = False  # has too many outliers to be packed


def _first_key(salt: str | None) -> bytes:
    # A hash of its own kind, or a salt could spell another client's first page and so continue that client's keys.
    data = (salt or "").encode(errors="surrogatepass")
    return hashlib.blake2b(data, digest_size=16, person=b"cache salt").digest()


class PrefixKeys:
    """A key for each full page of a growing list of tokens: the hash of a salt and all tokens up to the page's end."""

    def __init__(self, tokens: Sequence[int], page_tokens: int, shared: bool, salt: str | None = None) -> None:
        self._tokens = tokens
        self._page_tokens = page_tokens
        self._keys = [_first_key(salt) if shared else os.urandom(16)]  # a random start matches nobody
        self._shared = None if shared else PrefixKeys(tokens, page_tokens, shared=True, salt=salt)

    def __getitem__(self, page: int) -> bytes:
        while len(self._keys) <= page + 1:
            start = (len(self._keys) - 1) * self._page_tokens
            tokens = array("i", self._tokens[start : start + self._page_tokens])
            self._keys.append(hashlib.blake2b(self._keys[-1] + tokens.tobytes(), digest_size=16).digest())
        return self._keys[page + 1]

    def shared(self) -> "PrefixKeys":
        """The keys that these tokens have wherever prefixes are shared."""
        return self._shared or self


@dataclass(eq=False)
class History:
    """A sequence's block table: whole chunks, then pages, of which the last may be partial or only reserved."""

    keys: PrefixKeys
    length: int = 0
    chunks: list[Chunk] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    slot: int = NO_SLOT  # of its recurrent state, if the model has any

    def offloaded_chunks(self) -> list[Chunk]:
        return [chunk for chunk in self.chunks if chunk.pages is None]

    def resident_pages(self) -> list[int]:
        pages: list[int] = []
        for chunk in self.chunks:
            pages += chunk.pages or ()
        return pages + self.pages


def offloaded_chunks(histories: Iterable[History]) -> list[Chunk]:
    """Each once, however many of the histories share it, in their order."""
    return list(dict.fromkeys(chunk for history in histories for chunk in history.offloaded_chunks()))
