"""Expands --flagfile, from files as people write and save them."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from specstream_jax.core.text_files import read_text

_FLAG = re.compile(r"(--?[\w-]+)(?:\s*=\s*|\s+)(.*)")
_DEEPEST = 8


class Argument(NamedTuple):
    text: str
    origin: str = ""  # the file and line, as the start of a message


def expand_flag_files(arguments: Iterable[Argument], depth: int = 0) -> Iterator[Argument]:
    remaining = iter(arguments)
    for argument in remaining:
        name, equals, path = argument.text.partition("=")
        if name != "--flagfile":
            yield argument
        elif not (path := path if equals else next(remaining, Argument("")).text):
            raise ValueError(f"{argument.origin}--flagfile needs a path.")
        elif depth == _DEEPEST:
            raise ValueError(f"The flagfile {path} includes itself. Take that line out.")
        else:
            yield from expand_flag_files(_read(path), depth + 1)


def _read(path: str) -> Iterator[Argument]:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        line = re.sub(r"\s\\$", "", line.strip()).strip()  # as pasted from a shell script
        origin = f"{path}, line {number}: "
        if not line or line.startswith(("#", "//")):
            continue
        if match := _FLAG.fullmatch(line):
            name, value = match.groups()
            quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
            if not quoted and not value.startswith("{") and re.search(r"\s(#|--\w)", value):
                raise ValueError(f"{origin}put each flag and comment on a line of its own, or quote the value.")
            line = f"{name}={value[1:-1] if quoted else value}"
        yield Argument(line, origin)
