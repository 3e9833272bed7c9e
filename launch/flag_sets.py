"""Derives flags from the library's dataclasses, so that each name, default and help text is written once."""

import contextlib
import dataclasses
import json
import re
import typing
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from absl import flags

from launch.flag_files import Argument, expand_flag_files
from launch.spelling import respell
from specstream_jax.core import checks
from specstream_jax.core.options import Options
from specstream_jax.core.sampling_params import SamplingParams

_VLLM_DTYPES = {"half": "float16", "float": "float32"}
_DEFINERS: dict[type, Any] = {
    str: flags.DEFINE_string,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    bool: flags.DEFINE_boolean,
    list: flags.DEFINE_multi_string,
}


class _Parser(flags.ArgumentParser):
    def __init__(self, kind: Any) -> None:
        self._kind = kind

    def parse(self, argument: Any) -> Any:
        """What is not of its kind stays text: the dataclass reads sizes, and refuses the rest in its own words."""
        if not isinstance(argument, str):
            return argument
        try:
            return self._kind(argument)
        except (ValueError, RecursionError):
            return argument


def _integers(text: str) -> list[int]:
    return [int(part) for part in text.strip("[]() ").split(",")]


def define_fields(
    values: flags.FlagValues, fields_of: Any, without: Collection[str] = (), only: Collection[str] = ()
) -> None:
    for field in dataclasses.fields(fields_of):
        if field.name in without or (only and field.name not in only):
            continue
        kinds = {field.type, *(typing.get_args(field.type) if "|" in str(field.type) else ())}
        common = {"name": field.name, "help": field.metadata["help"], "flag_values": values, "module_name": "flags"}
        default: Any = field.default
        if bool in kinds:
            flags.DEFINE_boolean(default=default, **common)
        elif Sequence[str] in kinds:
            flags.DEFINE_multi_string(default=None, **common)
        else:
            kind: Any = next((kind for kind in (int, float, str) if kind in kinds), json.loads)
            listed = Sequence[int] in kinds
            default = (",".join(map(str, default or ())) or None) if listed else default
            flags.DEFINE(_Parser(_integers if listed else kind), default=default, **common)


def define(values: flags.FlagValues, name: str, default: Any, description: str, kind: type = str) -> None:
    """A command's own flag. One of the kind `list` may be repeated."""
    _DEFINERS[kind](name, default, description, flag_values=values, module_name="flags")


def given(values: flags.FlagValues, fields_of: Any) -> dict[str, Any]:
    """The fields whose flags the user set."""
    names = (field.name for field in dataclasses.fields(fields_of))
    return {name: values[name].value for name in names if name in values and values[name].present}


def options(values: flags.FlagValues) -> Options:
    return Options(**given(values, Options))


def sampling_params(values: flags.FlagValues) -> SamplingParams:
    return SamplingParams(**given(values, SamplingParams))


def define_template_kwargs(values: flags.FlagValues) -> None:
    define(values, "chat_template_kwargs", None, 'JSON for the template: {"enable_thinking": false}.')


def template_kwargs(values: flags.FlagValues) -> Mapping[str, Any] | None:
    text = values.chat_template_kwargs
    return None if text is None else checks.json_object("--chat_template_kwargs", text)


def parse_flags(values: flags.FlagValues, arguments: list[str], origins: dict[str, str] | None = None) -> None:
    """Dashes in a name stand for underscores, its letter case does not count, and a bare argument is the model.

    `origins` is filled with the file and line that each flag came from.
    """
    spelled = respell(values, expand_flag_files(map(Argument, arguments)))
    if origins is not None:
        origins |= {each.text.removeprefix("--").partition("=")[0]: each.origin for each in spelled}
    _, *bare = values(["specstream", *(each.text for each in spelled)])
    if "dtype" in values and values["dtype"].value in _VLLM_DTYPES:
        values["dtype"].value = _VLLM_DTYPES[values["dtype"].value]
    if bare and "model" in values and not values["model"].present:
        values["model"].parse(bare.pop(0))
    if bare and "served_model_name" in values and values["served_model_name"].present:
        raise ValueError(f"{bare[0]!r} belongs to no flag. For several names, write --served_model_name A B.")
    if bare:
        raise ValueError(f"{bare[0]!r} belongs to no flag. Write --name=value, and quote a value that has spaces.")


@contextlib.contextmanager
def blaming_lines() -> Iterator[dict[str, str]]:
    """Gives `origins` for `parse_flags`. An error about the value of a flag from a file then starts with its line."""
    origins: dict[str, str] = {}
    try:
        yield origins
    except (ValueError, flags.Error) as error:
        named = re.match(r"(?:flag --|--|Each of )?(\w+)(?:=.*: | must be )", str(error))
        if named and origins.get(named[1]):
            raise ValueError(f"{origins[named[1]]}{error}") from None
        raise
