"""What decides a model's KV and state, apart from the tokens. Stored KV is used only under an equal fingerprint."""

import dataclasses
import hashlib
import json
from typing import Any

from specstream_jax.executor import ExecutorShape
from specstream_jax.models.rope import frequencies

# Raise it with any change to what a layer computes, or to the meaning of the arrays that hold KV and state.
ARITHMETIC_VERSION = 1


def fingerprint(shape: ExecutorShape, role: str, weights: bytes, target: bytes = b"") -> bytes:
    """`weights` is their digest. An MTP head reads its target's hidden states, so it adds the `target`'s fingerprint.

    Budgets are left out, and so is max_context but for its effect on RoPE: a user who changes them keeps the cache.
    """
    model = shape.model
    config = model.config
    facts = {
        "arithmetic": ARITHMETIC_VERSION,
        "role": role,
        "weights": weights,
        "target": target,
        "config": config,
        "dtype": model.dtype,
        "rope": frequencies(config.rope, config.rotary_dim, model.max_context).tobytes(),
        "layout": _without_devices(shape.layout),
        "state": _without_devices(model.state_layout) if model.state_layout else None,
        "devices": model.devices.count,
        # Other kernels round in other ways, and their KV could turn a near tie between two tokens.
        "kernels": [shape.backend.name, model.devices.platform, model.devices.capability],
    }
    return hashlib.blake2b(json.dumps(facts, sort_keys=True, default=_plain).encode(), digest_size=16).digest()


def _without_devices(layout: Any) -> dict[str, Any]:
    """Which cards they are does not matter."""
    return {name: value for name, value in _plain(layout).items() if name != "devices"}


def _plain(value: Any) -> Any:
    """For JSON. Every field of a dataclass counts, so that one added later cannot be forgotten here.

    A field at its default is left out, so that adding one keeps the KV that users have stored. In return, a default
    may change only together with ARITHMETIC_VERSION.
    """
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, frozenset):
        return sorted(value)
    fields = dataclasses.fields(value)
    return {field.name: getattr(value, field.name) for field in fields if getattr(value, field.name) != field.default}
