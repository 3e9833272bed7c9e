"""Rewrites flags as people and vLLM's start scripts spell them into the one form that absl reads."""

import contextlib
import difflib
import json
import logging
import os
import re
from collections import deque
from collections.abc import Iterable
from typing import Any

from absl import flags

from launch.flag_files import Argument
from launch.vllm.rules import NoEffect, Rule
from launch.vllm.table import FLAGS, SHORT_NAMES
from specstream_jax.core import checks

_FLAG = re.compile(r"(--[^=.]+|-[a-zA-Z][^=.]*)(?:\.([^=]+))?(?:=(.*))?", re.DOTALL)
_LIKE_A_FLAG = re.compile(r"--\w|-[a-zA-Z]{1,3}(=|$)|-O\d$")
_SWITCH_VALUES = {"true": True, "1": True, "false": False, "0": False}
_MERGED = "default_sampling"  # two of vLLM's flags set it

_log = logging.getLogger("specstream")


def respell(values: flags.FlagValues, arguments: Iterable[Argument]) -> list[Argument]:
    """Each as --name, --name=value or a bare word. All flags that are unknown or refused are named in one error."""
    speller = _Speller(values, arguments)
    speller.read_all()
    if len(speller.problems) > 1:
        raise ValueError("\n  ".join([f"{len(speller.problems)} flags cannot be used:", *speller.problems]))
    if speller.problems:
        raise ValueError(speller.problems[0])
    for note in speller.notes:
        _log.info("%s", note)
    return speller.spelled


class _Speller:
    def __init__(self, values: flags.FlagValues, arguments: Iterable[Argument]) -> None:
        self.spelled: list[Argument] = []
        self.problems: list[str] = []
        self.notes: list[str] = []
        self._values = values
        self._left = deque(arguments)
        self._serving = "served_model_name" in values  # elsewhere, a name that both have keeps our meaning
        self._dotted: dict[str, tuple[dict[str, Any], Argument]] = {}
        self._merged: dict[str, Any] = {}
        self._maybe_the_model: int | None = None  # a place in `spelled`

    def read_all(self) -> None:
        while self._left and self._left[0].text != "--":
            self._try(self._left.popleft())
        for name, (value, first) in self._dotted.items():
            self._try(first._replace(text=f"--{name}={json.dumps(value)}"))
        self._find_the_model()
        self.spelled += self._left

    def _try(self, argument: Argument) -> None:
        try:
            self._read(argument)
        except ValueError as error:
            self.problems.append(f"{argument.origin}{error}")

    def _read(self, argument: Argument) -> None:
        text = re.sub(r"^-O(\d)$", r"-O=\1", argument.text)
        match = _FLAG.fullmatch(text)
        if not match:
            if argument.origin and re.match(r"\w[\w-]*[\s=:]", text) and not os.path.isdir(text):
                raise ValueError(f"{text!r} is no flag. Write --name=value.")
            self.spelled.append(argument)
            return
        written, keys, value = match.groups()
        name = SHORT_NAMES.get(written[1:]) or written.lstrip("-").replace("-", "_").lower()
        name, is_on = self._without_negation(name)
        if name not in FLAGS and name not in self._values:
            self._run_of_values()  # they are its own, and may be secret
            checks.known_names("flag", [f"--{name}"], self._known_names(name))
        rule = FLAGS.get(name) if self._serving or name not in self._values else None
        if keys:
            self._add_key(name, keys.split("."), self._one_value(written, value), argument)
        elif rule:
            self._translate(written, rule, self._value_for(rule, written, value, is_on, argument), argument)
        elif self._values[name].boolean:
            given = "" if value is None else f"={value}"
            self.spelled.append(Argument(f"--{'' if is_on else 'no'}{name}{given}", argument.origin))
        else:
            self._add(name, self._one_value(written, value), argument)

    def _known_names(self, unknown: str) -> list[str]:
        """vLLM's are offered only for a near miss, since they would swamp a list."""
        near = difflib.get_close_matches(unknown, FLAGS, 1, 0.8)
        return [f"--{name}" for name in (*self._values, *near)]

    def _without_negation(self, name: str) -> tuple[str, bool]:
        positive = re.sub("^no_?", "", name)
        is_ours = positive in self._values and self._values[positive].boolean
        is_switch = is_ours or (positive in FLAGS and FLAGS[positive].takes == "nothing")
        return (positive, False) if is_switch and positive != name else (name, True)

    def _value_for(self, rule: Rule, written: str, value: str | None, is_on: bool, argument: Argument) -> Any:
        if rule.takes == "nothing":
            if value is not None and value.lower() not in _SWITCH_VALUES:
                raise ValueError(f"{written} is a switch, and takes no value.")
            return is_on == _SWITCH_VALUES[(value or "true").lower()]
        if rule.takes == "several" and value is not None:
            return value.split() if argument.may_hold_several else [value]
        given = [value] if value is not None else self._run_of_values(1 if rule.takes == "one" else None)
        if not given and rule.kind != "refused":
            raise ValueError(f"{written} lacks its value.")
        return given[0] if rule.takes == "one" and given else given

    def _one_value(self, written: str, value: str | None) -> str:
        """Of a flag of ours, which may be any text, such as --stop ---."""
        if value is not None:
            return value
        if not self._left:
            raise ValueError(f"{written} lacks its value.")
        following = self._left[0]
        if following.origin and re.match(r"--\w", following.text):
            raise ValueError(f"{written} lacks its value. Write --name=value.")
        return self._left.popleft().text

    def _run_of_values(self, most: int | None = None) -> list[str]:
        run: list[str] = []
        while self._left and len(run) != most and not _LIKE_A_FLAG.match(self._left[0].text):
            run.append(self._left.popleft().text)
        return run

    def _translate(self, written: str, rule: Rule, value: Any, argument: Argument) -> None:
        try:
            outcome = rule.translate(value)
        except ValueError as error:
            raise ValueError(f"{written}: {error}") from None
        if isinstance(outcome, NoEffect):
            self.notes.append(f"{written} has no effect: {outcome.reason}.")
            return
        for name, ours in outcome.items():
            if name not in self._values:
                raise ValueError(f"{written} is a flag of `specstream serve`, and not of this command.")
            if name == _MERGED:
                # In either order, the values that are named come before the neutral ones.
                self._merged = {**ours, **self._merged} if value == "vllm" else {**self._merged, **ours}
                ours = self._merged
            for each in ours if isinstance(ours, list) else [ours]:
                self._add(name, each if isinstance(each, str) else json.dumps(each), argument)
            if name == "served_model_name" and len(ours) > 1:
                self._maybe_the_model = len(self.spelled) - 1

    def _add(self, name: str, value: str, argument: Argument) -> None:
        self.spelled.append(Argument(f"--{name}={value}", argument.origin))

    def _add_key(self, name: str, keys: list[str], text: str, argument: Argument) -> None:
        """--name.a.b=1 stands for --name='{"a": {"b": 1}}', and several such flags make one object."""
        value: Any = text
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(text)
        level, _ = self._dotted.setdefault(name, ({}, argument))
        for key in keys[:-1]:
            level[key] = checks.json_object(f"--{name}.{key}", level.get(key, {}))
            level = level[key]
        level[keys[-1]] = value

    def _find_the_model(self) -> None:
        """In `--served-model-name NAME MODEL`, the last word is the model if nothing else is."""
        if any(each.text.startswith("--model=") or not each.text.startswith("--") for each in self.spelled):
            return
        if (place := self._maybe_the_model) is not None:
            self.spelled[place] = Argument(self.spelled[place].text.partition("=")[2])
