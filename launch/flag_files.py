"""Expands --flagfile, from files as people write and save them."""

import contextlib
import json
import re
import shlex
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from specstream_jax.core.text_files import read_text

_FLAG = re.compile(r"(--?[\w.-]+)(\s*=\s*|\s+)(.*)")
_MORE_THAN_A_VALUE = re.compile(r"\s(#|--\w)")
_NO_VALUE = re.compile(r"#\s|--\w")
_QUOTES = ("'", '"')
_DEEPEST = 8


class Argument(NamedTuple):
    text: str
    origin: str = ""  # the file and line, as the start of a message
    may_hold_several: bool = False  # its line was `--name a b`, with no quotes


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
        line = re.sub(r"\s\\$", "", line.lstrip("\ufeff").strip()).strip()  # as pasted from a shell script
        origin = f"{path}, line {number}: "
        if not line or line.startswith(("#", "//")):
            continue
        if match := _FLAG.fullmatch(line):
            name, between, text = match.groups()
            value = _value(text)
            if value is None or (between[-1].isspace() and _NO_VALUE.match(text)):
                raise ValueError(
                    f"{origin}put each flag and comment on a line of its own, with one value, "
                    "or put the value in quotes of a kind that it does not hold."
                )
            yield Argument(f"{name}={value}", origin, between.isspace() and value == text)
        else:
            yield Argument(line, origin)


def _value(text: str) -> str | None:
    """None if a comment, flag or value may follow. Unlike in a shell, inner quotes and backslashes are plain text."""
    with contextlib.suppress(ValueError, RecursionError):
        if text.startswith(_QUOTES):
            word, *others = shlex.split(text, comments=True, posix=False)
            rest = text.removeprefix(word)
            if not others and not rest.startswith("#"):  # as in "a"#b"
                return word[1:-1]
            if rest.startswith((" ", "\t", ",")) and rest.endswith(_QUOTES):  # as in "a" "b"
                return None
        elif isinstance(json.loads(text), dict):
            return text
    if _MORE_THAN_A_VALUE.search(text):
        return None
    is_quoted = len(text) > 1 and text.startswith(_QUOTES) and text.endswith(text[0])
    return text[1:-1] if is_quoted else text
