"""Sizes in bytes, as people write and read them."""

import re
from typing import Any

import humanize

from specstream_jax.core.checks import integer, invalid

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_bytes(name: str, value: Any) -> int:
    if not isinstance(value, str):
        return integer(name, int(value) if isinstance(value, float) and value.is_integer() else value, 0)
    match = _SIZE.fullmatch(value)
    if not match:
        raise invalid(name, value, "a number of bytes, or a size such as 40.5GiB or 800MB")
    amount, prefix, binary = match.groups()
    return int(float(amount) * (1024 if binary else 1000) ** (" kmgt".index((prefix or " ").lower())))


def format_bytes(size: float) -> str:
    return humanize.naturalsize(size, binary=True)
