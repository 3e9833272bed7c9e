"""Derives flags from the library's dataclasses, so that each name, default and help text is written once."""

import contextlib
import dataclasses
import json
import os
import re
import typing
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from absl import flags

from launch.flag_files import Argument, expand_flag_files
from specstream_jax.core import checks
from specstream_jax.core.options import Options
from specstream_jax.core.sampling_params import SamplingParams

_AUTOMATIC = "no flag: it is always on"
_VLLM_FLAGS = {  # and what takes their place here
    "max_model_len": "--max_context",
    "tensor_parallel_size": "--tensor_parallel",
    "tp": "--tensor_parallel",
    "speculative_config": "--draft_model and --widths",
    "speculative_model": "--draft_model",
    "num_speculative_tokens": "--widths, which counts one token more",
    "enable_prefix_caching": "--prefix_cache, which is on by default",
    "no_enable_prefix_caching": "--noprefix_cache",
    "kv_cache_memory_bytes": "--device_kv_bytes",
    "kv_offloading_size": "--host_kv_bytes",
    "swap_space": "--host_kv_bytes",
    "hf_overrides": "--rope_scaling, or edit config.json",
    "download_dir": "the environment variable HF_HUB_CACHE",
    "api_key": "the environment variable SPECSTREAM_API_KEY",
    "data_parallel_size": "replicas on Ray Serve (docs/serving.md)",
    "config": "--flagfile",
    "trust_remote_code": "no flag: a model's own code is never run",
    "disable_log_requests": "no flag: requests are never logged",
    "max_num_batched_tokens": "--chunk_tokens",
    "enforce_eager": "no flag: programs are always compiled",
    "seed": "a seed in each request",
    "quantization": "no flag: weights are never quantised, and --dtype sets their type",
    "kv_cache_dtype": "--dtype, for both weights and KV",
    "enable_auto_tool_choice": _AUTOMATIC,
    "tool_call_parser": _AUTOMATIC,
    "reasoning_parser": _AUTOMATIC,
    "enable_chunked_prefill": _AUTOMATIC,
    "enable_prompt_tokens_details": _AUTOMATIC,
}
_VLLM_DTYPES = {"half": "float16", "float": "float32"}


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
    """A command's own flag."""
    definer: Any = {str: flags.DEFINE_string, int: flags.DEFINE_integer, float: flags.DEFINE_float}.get(kind)
    (definer or flags.DEFINE_boolean)(name, default, description, flag_values=values, module_name="flags")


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
    spelled, is_value, origins = list[str](), False, {} if origins is None else origins
    for argument, origin in expand_flag_files(map(Argument, arguments)):
        name, equals, value = argument.removeprefix("--").partition("=")
        name, is_flag = name.replace("-", "_").lower(), argument.startswith("--") and not is_value
        if is_flag and name:
            _check_name(values, name, origin)
            origins[name] = origin
        elif not is_value and (short := re.match(r"-([a-z]\w*)", argument)):
            _check_name(values, short[1], origin)
        elif origin and is_value and re.match(r"--\w", argument):
            raise ValueError(f"{origin}{spelled[-1]}, before this line, lacks its value. Write --name=value.")
        elif origin and not is_value and re.match(r"\w[\w-]*[\s=:]", argument) and not os.path.isdir(argument):
            raise ValueError(f"{origin}{argument!r} is no flag. Write --name=value.")
        spelled.append(f"--{name}{equals}{value}" if is_flag else argument)
        is_value = is_flag and not equals and name in values and not values[name].boolean
    _, *bare = values(["specstream", *spelled])
    if "dtype" in values and values["dtype"].value in _VLLM_DTYPES:
        values["dtype"].value = _VLLM_DTYPES[values["dtype"].value]
    if bare and "model" in values and not values["model"].present:
        values["model"].parse(bare.pop(0))
    if bare and "served_model_name" in values and values["served_model_name"].present:
        raise ValueError(f"{bare[0]!r} belongs to no flag. For several names, repeat --served_model_name before each.")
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


def _check_name(values: flags.FlagValues, name: str, origin: str) -> None:
    if name in values or name.removeprefix("no") in values:
        return
    if ours := _VLLM_FLAGS.get(name):
        raise ValueError(f"{origin}--{name} is vLLM's flag. SpecStream has {ours}.")
    try:
        checks.known_names("flag", [f"--{name}"], [f"--{known}" for known in values])
    except ValueError as error:
        raise ValueError(f"{origin}{error}") from None
