"""Records from CSV, as spreadsheets save it."""

import csv
import itertools
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from specstream_jax.core.text_files import FilePath, text_fault

Lines = Iterator[tuple[int, str]]
IsHeader = Callable[[list[str]], bool]

_SEPARATORS = ",\t;|"
_MOST_TITLE_LINES = 20
_NAME = re.compile(r"[^\W\d][\w\s-]{0,15}")

_log = logging.getLogger("specstream")


class _Row(NamedTuple):
    """A line, read by itself. It shows the separator, and whether a space follows that."""

    number: int
    text: str
    separator: str

    @property
    def spaced(self) -> bool:
        return f"{self.separator} " in self.text

    @property
    def cells(self) -> list[str]:
        cells = next(csv.reader([self.text], delimiter=self.separator, skipinitialspace=self.spaced))
        return [cell.strip() for cell in cells]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def could_be_names(self) -> bool:
        return all(map(_NAME.fullmatch, self.filled))


def csv_records(path: FilePath, lines: Lines, is_header: IsHeader, remedy: str) -> Iterator[tuple[int, Any]]:
    """Each has the cells of a row by their columns' names, and None for an empty one. A bad row is a ValueError.

    `remedy` is for a file in which no line `is_header`.
    """
    csv.field_size_limit(2**31 - 1)
    lines, ahead = itertools.tee(lines)
    top = list(itertools.islice(_lone_rows(path, ahead), _MOST_TITLE_LINES + 1))
    del ahead  # or it would keep every line
    in_doubt = _starts_in_doubt(top, is_header)
    header = top[0] if in_doubt else _find_header(path, top, is_header, remedy)
    names = header.cells
    if len(set(header.filled)) < len(header.filled):
        raise ValueError(f"{path}, line {header.number}: two columns have the same name. Rename one.")
    if in_doubt:
        _log.info("Line %d of %s may be a header or data, and is kept as data: %s", header.number, path, names)
    first = header.number if in_doubt else header.number + 1
    # Joined files repeat their header, and one pasted from Markdown ends with a fence.
    no_data = [["```"]] if in_doubt else [["```"], names]
    text = (line for number, line in lines if number >= first)
    rows = csv.reader(text, delimiter=header.separator, skipinitialspace=header.spaced, strict=True)
    number = first
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            if any(cells) and cells not in no_data:
                yield number, _record(names, row, header.separator)
            number = first + rows.line_num
    except csv.Error as error:
        raise ValueError(f"{path}, line {number}: this is not valid CSV ({error}). Check its quotes.") from None


def _starts_in_doubt(top: list[_Row], is_header: IsHeader) -> bool:
    """Nothing tells the header "Frage,Antwort" from the row "Hello,Hi". Both name the columns, and count as data."""
    if not top or is_header(top[0].filled):
        return False
    first, *below = top[:3]
    width = len(first.filled)
    is_title = bool(below) and all(len(row.filled) > width for row in below)
    is_above_header = any(row.could_be_names and is_header(row.filled) for row in below)
    return first.could_be_names and width == len(set(first.filled)) <= 2 and not is_title and not is_above_header


def _find_header(path: FilePath, top: list[_Row], is_header: IsHeader, remedy: str) -> _Row:
    above: list[_Row] = []
    for row in top:
        if not is_header(row.filled):
            above.append(row)
            continue
        for title in above:
            if len(title._replace(separator=row.separator).filled) >= len(row.filled):
                raise ValueError(
                    f"{path}, line {title.number}: this is above the header on line {row.number}, and could be data. "
                    "Delete it, or move the header to the top."
                )
        if above:
            _log.info("The header of %s is on line %d. What is above it is a title.", path, row.number)
        return row
    if any(row.text.lstrip().startswith('{"') for row in above):
        raise ValueError(f"{path}, line {above[0].number}: this is not JSON, as later lines are. Delete it.")
    first = max(above[:3], key=lambda row: len(row.filled), default=None)
    found = f": line {first.number} has {[cell[:40] for cell in first.cells[:8]]}" if first else ""
    raise ValueError(f"{path} is CSV with no known header{found}. {remedy}")


def _lone_rows(path: FilePath, lines: Lines) -> Iterator[_Row]:
    hint = None
    for number, line in lines:
        if fault := text_fault(line):
            raise ValueError(f"{path}, line {number}: {fault}")
        if re.fullmatch(r"sep=.\s*", line):  # Excel's own
            hint = line[4]
            continue
        row = _Row(number, line, hint or max(_SEPARATORS, key=line.count))
        if row.filled:
            yield row


def _record(names: list[str], row: list[str], separator: str) -> dict[str, str | None] | ValueError:
    record: dict[str, str | None] = dict.fromkeys(name for name in names if name)
    for place, (name, cell) in enumerate(itertools.zip_longest(names, row, fillvalue="")):
        if fault := text_fault(cell):
            return ValueError(fault)
        if not cell.strip():
            continue
        if name:
            record[name] = cell
        elif not any(names[place:]):
            return ValueError(f"this has more cells than the header. Quote a cell that holds {separator!r}.")
        elif not cell.strip().isdecimal():  # pandas and R number the rows in a column with no name
            return ValueError(f"column {place + 1} holds text, and has no name. Give it one in the header.")
    return record
