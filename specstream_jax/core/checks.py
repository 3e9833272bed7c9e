"""Checks of values that users give. Each returns the value in its plain type, or names it in a ValueError."""

import dataclasses
import difflib
import importlib.util
import json
import math
import numbers
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

MAX_NESTING = 100


def field(default: Any, description: str, check: Callable[[str, Any], Any]) -> Any:
    """Of a dataclass from which flags are derived."""
    return dataclasses.field(default=default, metadata={"help": description, "check": check})


def check_fields(instance: Any) -> None:
    """Puts each field of a frozen dataclass through its check. None stands for the default."""
    for each in dataclasses.fields(instance):
        value = getattr(instance, each.name)
        object.__setattr__(
            instance, each.name, each.default if value is None else each.metadata["check"](each.name, value)
        )


def invalid(name: str, value: Any, wanted: str) -> ValueError:
    return ValueError(f"{name} must be {wanted}, not {reprlib.repr(value)}.")


def integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    """16.0 counts: JSON has one type of number, and spreadsheets and pandas write whole ones so."""
    whole = isinstance(value, numbers.Real) and not isinstance(value, bool) and value % 1 == 0
    if not whole or not low <= int(value) <= high:
        raise invalid(name, value, f"a whole number from {low} " + ("up" if high == math.inf else f"to {high}"))
    return int(value)


def number(name: str, value: Any, low: float, high: float = math.inf, *, above: bool = False) -> float:
    """With `above`, `low` itself is excluded."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool) and abs(value) < 1e38  # type: ignore
    if not real or not low <= value <= high or (above and value == low):
        start = f"above {low:g}" if above else f"of at least {low:g}"
        raise invalid(name, value, f"a number {start}" + ("" if high == math.inf else f" and at most {high:g}"))
    return float(value)


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise invalid(name, value, "true or false")
    return value


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise invalid(name, value, f"one of {', '.join(choices)}")
    return value


def json_object(name: str, value: Any) -> dict[str, Any]:
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, Mapping):
        raise invalid(name, value, 'a JSON object, with its keys in double quotes: {"key": 1}')
    return dict(parsed)


def known_names(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, 1)
            remedy = f"Did you mean {close[0]}?" if close else f"These exist: {', '.join(known)}."
            raise ValueError(f"There is no {kind} {name!r}. {remedy}")


def shallow(name: str, value: Any) -> Any:
    """Of JSON's types. Whatever walks them recurses, and so would crash on a depth that no real use has."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = {id(each): each for each in level if isinstance(each, Mapping | list | tuple)}.values()
        if not containers:
            return value
        level = [item for each in containers for item in (each.values() if isinstance(each, Mapping) else each)]
    raise ValueError(f"{name} is nested more than {MAX_NESTING} levels deep. Flatten it.")


def need_extra(extra: str, purpose: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise ValueError(f"{purpose} needs {module}. In a clone, run: pip install '.[{extra}]'")
