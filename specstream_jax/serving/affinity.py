"""Recognises requests on the same document, without a tokenizer."""

import hashlib
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec


def fingerprints(body: Mapping[str, Any], salt: str, block_bytes: int) -> list[str]:
    """A hash of each prefix of the prompt that ends on a whole block.

    They start from the request's cache salt, so that where a request goes tells nothing of another client's prompts.
    """
    # Several times as fast as json, and both keep the GIL.
    prompt = msgspec.json.encode([body.get(name) for name in ("tools", "messages", "prompt")])
    digest = hashlib.blake2b(salt.encode(), digest_size=8)
    found = []
    for end in range(block_bytes, len(prompt) + 1, block_bytes):
        digest.update(prompt[end - block_bytes : end])
        found.append(digest.hexdigest())
    return found


class Documents:
    """Gives a prompt the key of an earlier one that covers at least half of it.

    So further questions and later turns follow their document, and a common system prompt ties nothing together.
    """

    def __init__(self, capacity: int = 1 << 18) -> None:
        self._capacity = capacity
        self._keys: OrderedDict[str, str] = OrderedDict()  # by fingerprint, least recently used first

    def key(self, prefixes: Sequence[str]) -> str | None:
        """None for a prompt too short to be worth a particular replica."""
        if not prefixes:
            return None
        telling = prefixes[len(prefixes) // 2 :]
        # A new key comes from the text, so that several gateways, or a restarted one, mostly agree.
        key = next((self._keys[prefix] for prefix in reversed(telling) if prefix in self._keys), telling[0])
        for prefix in prefixes:
            self._keys.setdefault(prefix, key)
            self._keys.move_to_end(prefix)
        while len(self._keys) > self._capacity:
            self._keys.popitem(last=False)
        return key
