"""Progress travels as log records, so that the library prints nothing and its user decides how to show it."""

import logging
from typing import NamedTuple

_log = logging.getLogger("specstream.progress")


class Progress(NamedTuple):
    label: str
    done: int
    total: int
    unit: str


def report_progress(label: str, done: int, total: int, unit: str) -> None:
    _log.info("%s: %d of %d %ss", label, done, total, unit, extra={"progress": Progress(label, done, total, unit)})
