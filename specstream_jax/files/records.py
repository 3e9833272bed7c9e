"""Records from JSON Lines, a JSON array or CSV.

Each comes with its line number, or its place in an array. One that cannot be read comes as a ValueError, so that the
rest are not lost.
"""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from specstream_jax.core.text_files import NOT_TEXT, FilePath, is_text, text_lines

Records = Iterator[tuple[int, Any]]
Lines = Iterator[tuple[int, str]]

_SEPARATORS = ",\t;|"
_ARRAY_START = re.compile(r'\s*\[\s*([]{["]|$)')  # not a stray line of a log, such as "[INFO] ..." or "[12:00] ..."


def json_records(path: FilePath) -> Records:
    return _json(path, _numbered(path))


def json_or_csv_records(path: FilePath, columns: Callable[[list[str]], Mapping[str, str]]) -> Records:
    """By the first line. `columns` is given the names in a CSV header, and says which column each field comes from."""
    lines = _numbered(path)
    if first := next((each for each in lines if each[1].strip()), None):
        lines = itertools.chain([first], lines)
        yield from _json(path, lines) if first[1].lstrip().startswith(("{", "[")) else _csv(path, lines, columns)


def _numbered(path: FilePath) -> Lines:
    # Joining files that each have a byte-order mark leaves marks in the middle.
    return ((number, line.lstrip("\ufeff")) for number, line in enumerate(text_lines(path), 1))


def _json(path: FilePath, lines: Lines) -> Records:
    filled = (each for each in lines if each[1].strip())
    first = list(itertools.islice(filled, 1))
    opens_array = any(_ARRAY_START.match(line) for _, line in first)
    if opens_array:  # only then, since a pipe may have no second line yet
        first += itertools.islice(filled, 1)
    # An array that ends on the first line, with more to follow, is only a bad line.
    if opens_array and not (first[1:] and isinstance(_parse(first[0][1]), list)):
        text = dict(itertools.chain(first, filled))
        array = _parse("".join(text.get(number + 1, "\n") for number in range(max(text))))
        if isinstance(array, ValueError):
            raise ValueError(f"{path} starts as a JSON array, but {array}")
        yield from enumerate(array, 1)
    else:
        yield from ((number, _parse(line)) for number, line in itertools.chain(first, filled))


def _csv(path: FilePath, lines: Lines, columns: Callable[[list[str]], Mapping[str, str]]) -> Records:
    """The header shows the separator, and whether a space follows it. An empty cell gives None."""
    first, header = next(lines)
    separator = max(_SEPARATORS, key=header.count)
    if re.fullmatch(r"sep=.\s*", header):  # Excel's own hint
        separator, (first, header) = header[4], next(lines, (first, ""))
    csv.field_size_limit(2**31 - 1)
    text, spaced = itertools.chain([header], (line for _, line in lines)), f"{separator} " in header
    rows, number = csv.reader(text, delimiter=separator, skipinitialspace=spaced, strict=True), first
    try:
        names = [plain_name(name) for name in next(rows, [])]
        while names and not names[-1]:
            names.pop()
        places, number = {field: names.index(name) for field, name in columns(names).items()}, first + rows.line_num
        for row in rows:
            cells = {place: cell for place, cell in enumerate(row) if cell.strip()}
            if not all(map(is_text, row)):
                yield number, ValueError(NOT_TEXT)
            elif max(cells, default=0) >= len(names):
                yield number, ValueError(f"this has more cells than the header. Quote a cell that holds {separator!r}.")
            elif cells:
                yield number, {field: cells.get(place) for field, place in places.items()}
            number = first + rows.line_num
    except csv.Error as error:
        raise ValueError(f"{path}, line {number}: this is not valid CSV ({error}). Check its quotes.") from None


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
    if not is_text(text):
        return ValueError(NOT_TEXT)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        return ValueError(f"this is not valid JSON ({error}). Write one JSON object on each line.")
