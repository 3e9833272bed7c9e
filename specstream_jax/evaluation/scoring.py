"""Scores a reply against the expected answer. Each scorer gives its metrics by name, from 0 to 1."""

import difflib
import re
from collections import Counter
from decimal import Decimal

# A minus after a digit or a bracket is a subtraction or a range, not a sign.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
# A Markdown heading also starts with ####, but has more than a number on its line.
_FINAL_NUMBER = re.compile(r"####[ *]*[-.,\d]+[ *]*$|\\boxed\{[^}]*", re.MULTILINE)
_THIN_SPACE = re.compile(r"(?<=\d)(?:,?\\[,!;: ] ?)(?=\d{3}(?!\d))")  # LaTeX's ways to group thousands
_FRACTION = re.compile(r"(?:(?<!\d)(\d+) ?)?\\[dt]?frac\{(-?\d+(?:\.\d+)?)\}\{(\d+(?:\.\d+)?)\}")


def without_thinking(reply: str, opened: bool = False) -> str:
    """What follows a reasoning model's thoughts. Thoughts that never end hold no answer.

    `opened` says that the prompt has opened the thought.
    """
    _, ended, answer = reply.rpartition("</think>")
    return answer.lstrip() if ended else "" if opened or reply.lstrip().startswith("<think>") else reply


def final_number(text: str) -> Decimal | None:
    """The last number marked with #### or \\boxed, or else the last of all."""
    plain = re.sub(r"\\?\$", "", text).replace("{,}", ",").replace("\N{MINUS SIGN}", "-")
    plain = _FRACTION.sub(_as_decimal, _THIN_SPACE.sub(",", plain))
    marked = [number[0] for mark in _FINAL_NUMBER.findall(plain) if (number := _NUMBER.search(mark))]
    numbers = marked or _NUMBER.findall(plain)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def _as_decimal(fraction: re.Match[str]) -> str:
    whole, above, below = map(Decimal, fraction.groups("0"))
    return f"{whole + above / below:f}" if below else ""


def score_gsm8k(reply: str, number: str) -> dict[str, float]:
    return {"accuracy": float(final_number(reply) == Decimal(number))}


def score_longbench(reply: str, letter: str) -> dict[str, float]:
    """The published rule, with its leniency and no more, so that scores compare with published ones."""
    plain = reply.replace("*", "")
    found = re.search(r"The correct answer is \(([A-D])\)", plain) or re.search(r"The correct answer is ([A-D])", plain)
    return {"accuracy": float(found is not None and found[1] == letter)}


def score_mrcr(reply: str, answer: str, prefix: str) -> dict[str, float]:
    """The paper reports token F1. The data set's own score is the match ratio, which needs the prefix."""
    said = reply.removeprefix(prefix)
    wanted = answer.removeprefix(prefix)
    ratio = difflib.SequenceMatcher(None, said, wanted).ratio() if reply.startswith(prefix) else 0.0
    said_words, wanted_words = (Counter(re.findall(r"\w+", text.lower())) for text in (said, wanted))
    shared = (said_words & wanted_words).total()
    return {"token_f1": 2 * shared / max(said_words.total() + wanted_words.total(), 1), "match_ratio": ratio}
