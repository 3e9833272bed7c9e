"""Who a request is from, and so whose cached prompts it may find."""

import hashlib
import itertools
import json
import os
from collections.abc import Mapping
from typing import Any

from specstream_jax.core.sampling_params import SamplingParams

KEY_ID = "specstream.key_id"  # in an ASGI scope, to which no client can write

_END_USER = ("user", "safety_identifier")
_MOST_PARTS = 512  # of such a field as JSON, which bounds its depth too


def key_id(key: bytes) -> str:
    """Stands for an API key everywhere, so that no traceback or record of Ray's can hold one."""
    return hashlib.sha256(key).hexdigest()


def accepted_key_ids() -> frozenset[str]:
    """From the environment. Empty if the server asks for no key."""
    several = os.environ.get("SPECSTREAM_API_KEYS", "")
    keys = several.replace(",", " ").split()
    if several and not keys:
        raise ValueError("SPECSTREAM_API_KEYS is set, but holds no key. List the keys with commas between them.")
    if one := os.environ.get("SPECSTREAM_API_KEY"):
        keys.append(one)
    # Or a deployment that moves here from vLLM would lose its lock in silence.
    if not keys and (one := os.environ.get("VLLM_API_KEY")):
        keys.append(one)
    return frozenset(key_id(os.fsencode(key)) for key in keys)


def cache_salt(key: str | None, body: Mapping[str, Any], by_user: bool) -> str:
    """Equal for two requests only if their key's id, their own salt and their end user all are."""
    own = SamplingParams(cache_salt=body.get("cache_salt")).cache_salt
    users = [_as_text(name, body.get(name)) for name in _END_USER if by_user]
    match body.get("metadata"):
        case {"user_id": user} if by_user and user is not None:  # as Anthropic's API names one
            users.append(_as_text("metadata.user_id", user))
    return hashlib.sha256(json.dumps([key, own, *users]).encode()).hexdigest()


def _as_text(name: str, user: Any) -> str:
    """OpenAI asks for a string, but some clients send a number or a small object."""
    parts = list(itertools.islice(json.JSONEncoder().iterencode(user), _MOST_PARTS + 1))
    if len(parts) > _MOST_PARTS:
        raise ValueError(f"{name} holds too many values. Name the end user with a string.")
    return "".join(parts)
