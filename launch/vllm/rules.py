"""What can become of one of vLLM's flags: it is mapped to ours, has no effect, or is refused."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple

Takes = Literal["nothing", "one", "several"]


class NoEffect(NamedTuple):
    reason: str


Outcome = Mapping[str, Any] | NoEffect  # the mapping has our flags' names and values


class Rule(NamedTuple):
    translate: Callable[[Any], Outcome]  # of a bool, a text or a list of texts. It refuses by raising ValueError
    takes: Takes = "one"
    kind: Literal["mapped", "accepted", "refused"] = "mapped"  # for the manual, by what becomes of most values


def renamed(ours: str, read: Callable[[Any], Any] = str, takes: Takes = "one") -> Rule:
    return Rule(lambda value: {ours: read(value)}, takes)


def accepted(reason: str, takes: Takes = "one") -> Rule:
    """Only for what changes neither an answer nor who may get one."""
    return Rule(lambda _: NoEffect(reason), takes, "accepted")


def accepted_only(values: Collection[str], reason: str) -> Rule:
    """Any other value is refused."""

    def translate(value: str) -> Outcome:
        if value not in values:
            raise ValueError(f"{reason}, so it can only be {' or '.join(values)}.")
        return NoEffect(reason)

    return Rule(translate, "one", "accepted")


def refused(reason: str, takes: Takes = "several", unless: Collection[str] = ()) -> Rule:
    """A switch that is off asks for nothing, and so do the values in `unless`."""

    def translate(value: bool | str | list[str]) -> Outcome:
        if value is False or value in list(unless):
            return NoEffect("that is how it always is here")
        raise ValueError(f"{reason}.")

    return Rule(translate, "one" if unless else takes, "refused")
