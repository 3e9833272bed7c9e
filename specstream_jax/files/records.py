"""Records from JSON Lines, a JSON array or CSV.

Each comes with its line number, or its place in an array. One that cannot be read comes as a ValueError, so that the
rest are not lost.
"""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from specstream_jax.core.text_files import FilePath, text_fault, text_lines
from specstream_jax.files.csv_records import IsHeader, Lines, csv_records

Records = Iterator[tuple[int, Any]]

_ARRAY_START = re.compile(r'\s*\[\s*([]{["]|$)')  # not a stray line of a log, such as "[INFO] ..." or "[12:00] ..."


def json_records(path: FilePath) -> Records:
    return _json(path, _numbered(path))


def json_or_csv_records(path: FilePath, is_header: IsHeader, remedy: str) -> tuple[Records, bool]:
    """With whether they are CSV, by the first line. The other arguments are those of `csv_records`."""
    lines = _numbered(path)
    first = next((each for each in lines if each[1].strip()), None)
    if first is None:
        return iter(()), False
    lines = itertools.chain([first], lines)
    if first[1].lstrip().startswith(("{", "[")):
        return _json(path, lines), False
    return csv_records(path, lines, is_header, remedy), True


def _numbered(path: FilePath) -> Lines:
    # Joining files that each have a byte-order mark leaves marks in the middle.
    return ((number, line.lstrip("\ufeff")) for number, line in enumerate(text_lines(path), 1))


def _json(path: FilePath, lines: Lines) -> Records:
    filled = (each for each in lines if each[1].strip())
    first = list(itertools.islice(filled, 1))
    if any(_ARRAY_START.match(line) for _, line in first):
        first += itertools.islice(filled, 1)  # only now, since a pipe may have no second line yet
        # An array that ends on the first line, with more to follow, is only a bad line.
        if not (first[1:] and isinstance(_parse(first[0][1]), list)):
            yield from _array(path, dict(itertools.chain(first, filled)))
            return
    yield from ((number, _parse(line)) for number, line in itertools.chain(first, filled))


def _array(path: FilePath, lines: Mapping[int, str]) -> Records:
    last = max(lines)
    array = _parse("".join(lines.get(number + 1, "\n") for number in range(last)))
    if not isinstance(array, ValueError):
        return enumerate(array, 1)
    later = list(lines.values())[1:]
    if later and all(isinstance(_parse(line), dict) for line in (later[0], later[-1])):  # only the first line is bad
        return ((number, _parse(line)) for number, line in lines.items())
    raise ValueError(f"{path} starts as a JSON array, but {array}")


def plain_name(name: str) -> str:
    """`Max Tokens`, `max-tokens` and `maxTokens` are all `max_tokens`."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", name.strip()).lower()


def plain_names(record: Mapping[str, Any]) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for name, value in record.items():
        if plain_name(name) in plain:
            raise ValueError(f"The field {plain_name(name)} is there twice, once as {name!r}. Leave out one.")
        plain[plain_name(name)] = value
    return plain


def _parse(text: str) -> Any:
    if fault := text_fault(text):
        return ValueError(fault)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        return ValueError(f"this is not valid JSON ({error}). Write one JSON object on each line.")
