"""Prints docs/options.md from the flags that the commands define. A test holds the page to it."""

import dataclasses
import importlib
from collections.abc import Iterator
from typing import Any

from absl import flags

from launch import flag_sets
from launch.main import COMMANDS
from launch.vllm.table import FLAGS
from specstream_jax.core.options import Options
from specstream_jax.core.sampling_params import SamplingParams

_START = """# Options

<!-- Written by `python scripts/option_reference.py > docs/options.md`. -->

Engine options are keywords of `LLM`. Sampling options are keywords of `generate`, `chat`, `stream` and
`SamplingParams`. Each is also a flag of the same name, and `--noNAME` turns a switch off."""
_KINDS = {
    "mapped": "Mapped to ours",
    "accepted": "Accepted with a line in the log; a few take only some values",
    "refused": "Refused, unless the value asks for nothing",
}
_SHARED = {"Engine": Options, "Sampling": SamplingParams}


def reference() -> str:
    parts = [_START]
    shared = flags.FlagValues()
    for title, fields in _SHARED.items():
        flag_sets.define_fields(shared, fields)
        parts += [f"## {title}", _table([shared[name] for name in _names(fields)])]
    described: dict[tuple[str, str], str] = {}  # from a flag's name and help to the first command that has it
    for command, summary in COMMANDS.items():
        importlib.import_module(f"launch.{command}").define_flags(values := flags.FlagValues())
        common = [name for name in values if name in shared and values[name].help == shared[name].help]
        own: list[flags.Flag] = []
        borrowed: dict[str, list[str]] = {}
        for flag in (values[name] for name in values if name not in common):
            first = described.setdefault((flag.name, flag.help), command)
            if first == command:
                own.append(flag)
            else:
                borrowed.setdefault(first, []).append(flag.name)
        taken = [*_shared_options(common), *(f"{_listed(names)} as in `{first}`" for first, names in borrowed.items())]
        parts += [f"## specstream {command}", summary + _takes(taken)]
        if own:
            parts.append(_table(own))
    return "\n\n".join([*parts, "## vLLM's flags", _vllm_flags()])


def _names(fields: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(fields)]


def _shared_options(names: list[str]) -> Iterator[str]:
    """Each set by what is taken of it or by what is not, whichever is shorter."""
    for title, fields in _SHARED.items():
        taken = [name for name in _names(fields) if name in names]
        lacking = [name for name in _names(fields) if name not in names]
        if not lacking:
            yield f"the {title.lower()} options"
        elif len(lacking) < len(taken):
            yield f"the {title.lower()} options except {_listed(lacking)}"
        elif taken:
            yield _listed(taken)


def _takes(groups: list[str]) -> str:
    return "".join(f" {'Also' if index else 'Takes'} {group}." for index, group in enumerate(groups))


def _table(listed: list[flags.Flag]) -> str:
    rows = ["| Name | Default | Meaning |", "| --- | --- | --- |"]
    for flag in listed:
        default = "" if flag.default is None else f"`{str(flag.default).lower() if flag.boolean else flag.default}`"
        meaning, repeats, _ = flag.help.partition(";\n")  # absl's own words for a flag that may be repeated follow
        rows.append(f"| `{flag.name}` | {default} | {meaning}{' Repeatable.' * bool(repeats)} |")
    return "\n".join(rows)


def _vllm_flags() -> str:
    rows = ["| What becomes of it | Flags |", "| --- | --- |"]
    for kind, meaning in _KINDS.items():
        names = [name.replace("_", "-") for name, rule in FLAGS.items() if rule.kind == kind]
        rows.append(f"| {meaning} | {_listed(sorted(names))} |")
    return "\n".join(rows)


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


if __name__ == "__main__":
    print(reference())
