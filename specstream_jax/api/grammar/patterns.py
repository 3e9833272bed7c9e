"""Rewrites JavaScript's regexes for llguidance, which has Rust's syntax and no look-ahead."""

import re
from collections.abc import Iterator

_ESCAPE_CLASS_OR_OPERATOR = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|[()|]", re.DOTALL)
_NEEDLESS_ESCAPES = (r"\<", r"\>")  # in Rust, these are word boundaries
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!", r"\b", r"\B")
_ONE_CHARACTER = r"\\[^bB1-9k]|[\w@#:/,;=\- ]|\[[^\^\]\[][^\]\[]*\]"

# What a string must match for a negative look-ahead at its start to hold. These are pydantic's and zod's.
_OPPOSITES = {
    r"^[-+.]*$": r"[^-+.]",
    r".*\.\.": r"^(?:[^.]|\.[^.])*\.?$",
    r"\s*$": r"\S",
    r"$": r"[\s\S]",
}
# pydantic 2.12's Decimal with max_digits: a whole number, or a look-ahead that counts digits and then a fraction.
_DECIMAL = re.compile(re.escape(r"^(?!^[-+.]*$)[+-]?0*(?:") + r"([^|]*)\|\(\?=([^$]*)\$\)([^$]*)\$\)")
_ZOD_DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
_DURATION = [r"^P(?:\d+W|(\d+Y)?(\d+M)?(\d+D)?(T(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$", r"[WYMDHS]$"]


def in_rust_syntax(pattern: str) -> str:
    def translate(match: re.Match[str]) -> str:
        text = match[0]
        if text == "[^]":
            return r"[\s\S]"
        if text.startswith("["):  # Rust nests classes, and has operators on them
            return "[" + re.sub(r"\\.|\[(?!:)|[&~]", _in_class, text[1:], flags=re.DOTALL)
        return text[1] if text in _NEEDLESS_ESCAPES else text

    return _ESCAPE_CLASS_OR_OPERATOR.sub(translate, pattern)


def _in_class(match: re.Match[str]) -> str:
    text = match[0]
    if text in _NEEDLESS_ESCAPES:
        return text[1]
    return text if text.startswith("\\") else "\\" + text


def as_whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, but a grammar's must match all of it."""
    bars = [operator.start() for operator, depth in _operators(pattern) if operator[0] == "|" and not depth]
    branches = []
    for start, end in zip([-1, *bars], [*bars, len(pattern)], strict=True):
        branch = pattern[start + 1 : end]
        if branch.startswith(("(^", "(?:^")) and _group_end(branch, 0) == len(branch):
            inner = branch[branch.index("^") : -1]
            branch = branch if _has_alternatives(inner) else inner
        branch = branch[1:] if branch.startswith("^") else "(?s:.*)" + branch
        anchored = re.sub(r"\\.", "_", branch, flags=re.DOTALL).endswith("$")
        branches.append(branch[:-1] if anchored else branch + "(?s:.*)")
    return "|".join(branches)


def without_look_ahead(pattern: str) -> list[str] | None:
    """Patterns that a string must all match instead. None if none are known."""
    if pattern == _ZOD_DURATION:
        return _DURATION
    if decimal := _DECIMAL.fullmatch(pattern):
        whole, *conditions = decimal.groups()
        return [r"\d", *(rf"^[+-]?0*(?:{whole}|{condition})$" for condition in conditions)]
    patterns = []
    if pattern.startswith(("^(?=", "^(?!")) and not _has_alternatives(pattern):
        start = 1
        while pattern.startswith(("(?=", "(?!"), start):
            end = _group_end(pattern, start)
            if end is None or pattern.startswith(("*", "+", "?", "{"), end):
                return None
            body = pattern[start + 3 : end - 1]
            patterns.append(_anchored(body) if pattern[start + 2] == "=" else _opposite(body))
            start = end
        pattern = "^" + pattern[start:] if pattern[start:] else ""
    patterns.append(pattern)
    plain = [each for each in patterns if each is not None and not _looks_around(each)]
    return plain if len(plain) == len(patterns) else None


def _anchored(body: str) -> str:
    return f"^(?:{body})" if _has_alternatives(body) else "^" + body.removeprefix("^")


def _opposite(body: str) -> str | None:
    if re.fullmatch(_ONE_CHARACTER, body):
        members = body[1:-1] if body.startswith("[") else body
        return rf"^(?:[^{members}][\s\S]*)?$"
    return _OPPOSITES.get(body)


def _looks_around(pattern: str) -> bool:
    return any(operator[0] in _LOOK_AROUND for operator, _ in _operators(pattern))


def _has_alternatives(pattern: str) -> bool:
    return any(operator[0] == "|" and not depth for operator, depth in _operators(pattern))


def _group_end(pattern: str, start: int) -> int | None:
    return next((operator.end() for operator, depth in _operators(pattern, start) if not depth), None)


def _operators(pattern: str, start: int = 0) -> Iterator[tuple[re.Match[str], int]]:
    """Each with the number of groups that are open after it."""
    depth = 0
    for operator in _ESCAPE_CLASS_OR_OPERATOR.finditer(pattern, start):
        depth += operator[0].startswith("(") - (operator[0] == ")")
        yield operator, depth
