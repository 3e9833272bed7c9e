"""Options and sampling fields as keywords of the Python interface, each from its one definition."""

import dataclasses
import inspect
import textwrap
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from specstream_jax.core import checks
from specstream_jax.core.options import Options
from specstream_jax.core.sampling_params import SamplingParams

Method = TypeVar("Method", bound=Callable[..., Any])


def showing_fields(fields_of: Any, heading: str) -> Callable[[Method], Method]:
    """Shows a dataclass's fields in a method's help, and in its signature in place of its last parameter, the `**`."""

    def decorate(method: Any) -> Any:
        signature = inspect.signature(method)
        *own, _ = signature.parameters.values()
        fields = dataclasses.fields(fields_of)
        added = [
            inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default)
            for field in fields
            if field.name not in signature.parameters
        ]
        method.__signature__ = signature.replace(parameters=[*own, *added])
        method.__doc__ = "\n".join([inspect.getdoc(method) or "", "", heading, *map(_described, fields)])
        return method

    return decorate


def _described(field: dataclasses.Field[Any]) -> str:
    line = f"{field.name}: {field.metadata['help']}"
    return textwrap.fill(line, 100, initial_indent=" " * 4, subsequent_indent=" " * 8)


def with_sampling(params: Any, keywords: Mapping[str, Any], method: Callable[..., Any]) -> Any:
    """One SamplingParams or a list, with the fields replaced that were given to `method` as keywords."""
    if keywords:
        _, *known = inspect.signature(method).parameters
        checks.known_names("keyword", keywords, known)
    given = {name: value for name, value in keywords.items() if value is not None}
    if not given:
        return params
    if isinstance(params, list | tuple):
        return [_replaced(each, given) for each in params]
    return _replaced(params, given)


def _replaced(params: Any, fields: Mapping[str, Any]) -> SamplingParams:
    if params is None:
        return SamplingParams(**fields)
    if not isinstance(params, SamplingParams):
        raise checks.invalid("The sampling settings", params, "a SamplingParams")
    return dataclasses.replace(params, **fields)


def no_effect(owner: str, name: str) -> AttributeError:
    """For an assignment to an attribute that nothing reads."""
    if name in _names(Options):
        remedy = f"Options are fixed at loading: make a new LLM with {name}=..."
    elif name in _names(SamplingParams):
        remedy = f"Pass {name}=... to generate, chat or stream."
    else:
        remedy = "Options are keywords of LLM, and sampling fields are keywords of generate, chat and stream."
    return AttributeError(f"Setting {name} on {owner} would have no effect. {remedy}")


def _names(fields_of: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(fields_of)}
