"""Expands --flagfile, from files as people write and save them."""

import re
from collections.abc import Iterator, Sequence

from specstream_jax.files.text import read_text

_FLAG = re.compile(r"(--?[\w-]+)(?:\s*=\s*|\s+)(.*)")
_DEEPEST = 8


def expand_flag_files(arguments: Sequence[str], depth: int = 0) -> Iterator[str]:
    remaining = iter(arguments)
    for argument in remaining:
        name, equals, path = argument.partition("=")
        if name != "--flagfile":
            yield argument
        elif not (path := path if equals else next(remaining, "")):
            raise ValueError("--flagfile needs a path.")
        elif depth == _DEEPEST:
            raise ValueError(f"The flagfile {path} includes itself. Take that line out.")
        else:
            yield from expand_flag_files(list(_read(path)), depth + 1)


def _read(path: str) -> Iterator[str]:
    for line in map(str.strip, read_text(path).split("\n")):
        if not line or line.startswith(("#", "//")):
            continue
        if match := _FLAG.fullmatch(line):
            name, value = match.groups()
            quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
            line = f"{name}={value[1:-1] if quoted else value}"
        yield line
