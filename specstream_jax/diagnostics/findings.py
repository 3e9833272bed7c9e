"""What a check reports."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["ok", "skipped", "warning", "failed"]


@dataclass(frozen=True)
class Finding:
    name: str
    status: Status
    detail: str
    remedy: str = ""
    figures: dict[str, Any] = field(default_factory=dict)  # for programs to read

    def __str__(self) -> str:
        remedy = "\n" + textwrap.indent(self.remedy, " " * 9) if self.remedy else ""
        return f"{self.status:9}{self.name}: {self.detail}{remedy}"


class Skip(Exception):
    """Ends a check that cannot run on this machine, and says why."""


def within(name: str, error: float, tolerance: float, remedy: str) -> Finding:
    detail, figures = f"largest error {error:.1e}", {"error": float(error), "tolerance": tolerance}
    if error <= tolerance:  # which NaN is not
        return Finding(name, "ok", detail, figures=figures)
    return Finding(name, "failed", f"{detail}, not within {tolerance:g}", remedy, figures)


def any_failed(findings: Sequence[Finding]) -> bool:
    return any(finding.status == "failed" for finding in findings)


def tally(findings: Sequence[Finding]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(each.status for each in findings).items())
