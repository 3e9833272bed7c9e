"""Recognises requests on the same document, without a tokenizer."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from specstream_jax.text.messages import check_size


class Fingerprints(NamedTuple):
    """Hashes of a prompt's prefixes."""

    blocks: Sequence[str] = ()  # of each that ends on a whole block
    turns: Sequence[str] = ()  # of each that ends with a message


def fingerprints(body: Mapping[str, Any], salt: str, block_bytes: int) -> Fingerprints:
    """Of a body in any of OpenAI's shapes.

    They start from the request's cache salt, so that where a request goes tells nothing of another client's prompts.
    """
    # Several times as fast as json, and both keep the GIL.
    head = msgspec.json.encode([body.get(name) for name in ("tools", "instructions", "prompt")])
    messages = list(map(msgspec.json.encode, _messages(body)))
    prompt = b"".join([head, *messages])
    blocks = (prompt[end - block_bytes : end] for end in range(block_bytes, len(prompt) + 1, block_bytes))
    return Fingerprints(_running_hashes(salt, blocks), _running_hashes(salt, [head, *messages])[1:])


def _messages(body: Mapping[str, Any]) -> list[Any]:
    messages = body.get("messages") or body.get("input")
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]  # as the next turn sends it
    check_size(messages, None)
    return messages if isinstance(messages, list) else []


def _running_hashes(salt: str, pieces: Iterable[bytes]) -> list[str]:
    digest = hashlib.blake2b(salt.encode(), digest_size=8)
    found = []
    for piece in pieces:
        digest.update(piece)
        found.append(digest.hexdigest())
    return found


class Documents:
    """Gives a prompt the key of an earlier conversation that it continues, or of a prompt that covers half of it.

    So further questions and later turns follow their document, and a common system prompt ties nothing together.
    """

    def __init__(self, capacity: int = 1 << 18) -> None:
        self._capacity = capacity
        self._keys: OrderedDict[str, str] = OrderedDict()  # by fingerprint, least recently used first

    def key(self, prompt: Fingerprints) -> str | None:
        """None for a prompt too short to be worth a particular replica."""
        if not prompt.blocks:
            return None
        telling = prompt.blocks[len(prompt.blocks) // 2 :]
        # One tool's result may be longer than all that came before it, so the turns count first.
        known = (self._keys[prefix] for prefix in reversed([*telling, *prompt.turns]) if prefix in self._keys)
        # A new key comes from the text, so that several gateways, or a restarted one, mostly agree.
        key = next(known, telling[0])
        for prefix in (*prompt.blocks, *prompt.turns[-1:]):
            self._keys.setdefault(prefix, key)
            self._keys.move_to_end(prefix)
        while len(self._keys) > self._capacity:
            self._keys.popitem(last=False)
        return key
