"""Prints docs/options.md from the flags that the commands define. A test holds the page to it."""

import dataclasses
import importlib

from absl import flags

from launch import flag_sets
from launch.main import COMMANDS
from launch.vllm.table import FLAGS
from specstream_jax.core.options import Options
from specstream_jax.core.sampling_params import SamplingParams

_START = """# Options

Written by `python scripts/option_reference.py > docs/options.md`. Each option of the engine is a keyword of `LLM`, each
sampling field one of `SamplingParams`, and both are flags of the same name. `--noNAME` turns a switch off."""
_KINDS = {
    "mapped": "Mapped to ours",
    "accepted": "Accepted with a line in the log; a few take only some values",
    "refused": "Refused, unless the value asks for nothing",
}
_SHARED = {"Engine": Options, "Sampling": SamplingParams}


def _help(flag: flags.Flag) -> str:
    text, repeats, _ = flag.help.partition(";\n")
    return text + " The flag may be repeated." * bool(repeats)


def _table(values: flags.FlagValues, names: list[str]) -> str:
    rows = ["| Name | Default | Meaning |", "| --- | --- | --- |"]
    for flag in (values[name] for name in names):
        default = "" if flag.default is None else f"`{str(flag.default).lower() if flag.boolean else flag.default}`"
        rows.append(f"| `{flag.name}` | {default} | {_help(flag)} |")
    return "\n".join(rows)


def reference() -> str:
    parts, shared = [_START], flags.FlagValues()
    names = {title: [field.name for field in dataclasses.fields(fields)] for title, fields in _SHARED.items()}
    for title, fields in _SHARED.items():
        flag_sets.define_fields(shared, fields)
        parts += [f"## {title}", _table(shared, names[title])]
    for command, summary in COMMANDS.items():
        importlib.import_module(f"launch.{command}").define_flags(values := flags.FlagValues())
        own = [name for name in values if name not in shared or values[name].help != shared[name].help]
        for title, all_names in names.items():
            taken = [name for name in all_names if name in values and name not in own]
            lacking = [name for name in all_names if name not in taken]
            if taken and len(lacking) < len(taken):
                summary += f" Takes the {title.lower()} options{' but ' * bool(lacking)}{_listed(lacking)}."
            elif taken:
                summary += f" Takes {_listed(taken)}."
        parts += [f"## specstream {command}", summary, *[_table(values, own)] * bool(own)]
    return "\n\n".join([*parts, "## vLLM's flags", _vllm_flags()])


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
