"""The lines of a batch, each in its own shape."""

import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from specstream_jax.core.request import Request
from specstream_jax.files.openai_lines import OpenAILine, is_openai
from specstream_jax.files.records import json_records
from specstream_jax.files.requests import RequestFile, RequestLine

Line = RequestLine | OpenAILine


class Job(NamedTuple):
    """The work of one line."""

    requests: list[Request]
    result: Callable[[], dict[str, Any]]  # its fields, once all the requests have ended


def batch_lines(file: RequestFile) -> Iterator[Line]:
    """One that cannot be read fails in the shape of the line before it, or at the top of a file, of the next."""
    shape: type[RequestLine] | type[OpenAILine] | None = None
    for number, record in json_records(file.path):
        if isinstance(record, dict):
            shape = _shape(record)
        elif shape is None:
            ahead = json_records(file.path) if os.path.isfile(file.path) else ()  # a pipe can be read only once
            shape = _shape(next((each for _, each in ahead if isinstance(each, dict)), {}))
        yield shape(file, number, record)


def _shape(record: dict[str, Any]) -> type[RequestLine] | type[OpenAILine]:
    return OpenAILine if is_openai(record) else RequestLine
