"""Records from JSON Lines, a JSON array or CSV.

Each comes with its line number, or its place in an array. One that cannot be read comes as a ValueError, so that the
rest are not lost.
"""

import csv
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from specstream_jax.files.text import NOT_TEXT, FilePath, checked_lines, is_text, read_text, text_lines

Records = Iterator[tuple[int, Any]]

_SEPARATORS = ",\t;|"


def json_records(path: FilePath) -> Records:
    # Joining files that each have a byte-order mark leaves marks in the middle.
    lines = ((number, line.lstrip("\ufeff")) for number, line in enumerate(text_lines(path), 1))
    for index, (number, line) in enumerate((number, line) for number, line in lines if line.strip()):
        if index == 0 and line.lstrip().startswith("["):
            array = _parse(read_text(path))
            if isinstance(array, ValueError):
                raise ValueError(f"{path} starts as a JSON array, but {array}")
            yield from enumerate(array, 1)
            return
        yield number, _parse(line) if is_text(line) else ValueError(NOT_TEXT)


def csv_records(path: FilePath) -> Records:
    """Rows by the names in the header line, which also shows the separator. Empty cells are left out."""
    lines = enumerate(checked_lines(path))
    skipped, header = next(((index, line) for index, line in lines if line.strip()), (0, ""))
    # With a single column, a cell may hold any separator but the usual one.
    separator = header[4] if re.fullmatch(r"sep=.\s*", header) else max(_SEPARATORS, key=header.count)
    skipped, start = (skipped + 1, []) if header.startswith("sep=") else (skipped, [header])
    csv.field_size_limit(2**31 - 1)
    rest = (line for _, line in lines)
    rows = csv.reader(itertools.chain(start, rest), delimiter=separator, skipinitialspace=True, strict=True)
    number = skipped + 1
    try:
        names = [plain_name(name) for name in next(rows, [])]
        number = skipped + rows.line_num + 1
        for row in rows:
            if any(cell.strip() for cell in row[len(names) :]):
                yield number, ValueError(f"this has more cells than the header. Quote a cell that holds {separator!r}.")
            elif any(cell.strip() for cell in row):
                cells = itertools.zip_longest(names, row[: len(names)], fillvalue="")
                yield number, {name: cell if cell.strip() else None for name, cell in cells if name}
            number = skipped + rows.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {number}: this is not valid CSV ({error}). Check its quotes.") from None


def is_json(path: FilePath) -> bool:
    return next((line.strip() for line in text_lines(path) if line.strip()), "{").startswith(("{", "["))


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
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        return ValueError(f"this is not valid JSON ({error}). Write one JSON object on each line.")
