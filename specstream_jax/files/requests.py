"""A file of requests."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from specstream_jax.core import checks
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.core.structured_outputs import GUIDED, with_guided
from specstream_jax.files.records import json_records, plain_name, plain_names
from specstream_jax.text.effort import EFFORT, with_effort, with_verbosity
from specstream_jax.text.tools import ToolRule, rule_for

if TYPE_CHECKING:
    from specstream_jax.api.prompts import RequestMaker
    from specstream_jax.core.request import Request

_PROMPTS = ("prompt", "prompt_ids", "messages")
_SAMPLING = tuple(field.name for field in dataclasses.fields(SamplingParams))
_ENDING = ("add_generation_prompt", "continue_final_message")
_OF_CHATS = ("tools", "chat_template_kwargs", EFFORT, "verbosity", *_ENDING)
_OF_CLIENTS = ("metadata", "model", "max_completion_tokens", "tool_choice", *GUIDED)  # no training pair has these


def as_object(record: Any) -> dict[str, Any]:
    """Raises the fault of a record that could not be read."""
    if isinstance(record, ValueError):
        raise record
    if not isinstance(record, dict):
        raise checks.invalid("A request", record, "a JSON object")
    return record


@dataclass(frozen=True)
class RequestFile:
    """Reads lazily. The other fields apply where a line does not say otherwise."""

    path: str | os.PathLike[str]
    params: SamplingParams = dataclasses.field(default_factory=SamplingParams)
    template_kwargs: Mapping[str, Any] | None = None
    prompts_are_messages: bool = False

    def __iter__(self) -> Iterator["RequestLine"]:
        return (RequestLine(self, number, record) for number, record in json_records(self.path))


@dataclass(frozen=True)
class RequestLine:
    FIELDS: ClassVar = ("id", *_PROMPTS, *_OF_CHATS, *_SAMPLING)

    file: RequestFile
    number: int
    record: Any

    @property
    def id(self) -> Any:
        own = self._given("id")
        return self.number if own is None else own

    @property
    def label(self) -> dict[str, Any]:
        return {"id": self.id}

    @property
    def model(self) -> Any:
        return self._given("model")

    def content(self) -> str | None:
        """The same for lines that differ only in place, spacing, or their fields' order and spelling. None if bad."""
        try:
            return json.dumps(sorted(self.fields().items()))  # the order of inner keys shows in a prompt or an answer
        except (ValueError, RecursionError):
            return None

    def fields(self) -> dict[str, Any]:
        """Those that are set, by their usual names and without `model`. Exactly one is a prompt."""
        record = plain_names(as_object(self.record))
        checks.known_names("field", record, (*self.FIELDS, *_OF_CLIENTS))
        for name in ("id", "metadata"):
            checks.shallow(name, record.get(name))
        fields = with_guided({name: value for name, value in record.items() if value is not None and name != "model"})
        if "max_completion_tokens" in fields:  # it comes before max_tokens, as in the server
            fields["max_tokens"] = checks.integer("max_completion_tokens", fields.pop("max_completion_tokens"), 0)
        if sum(name in fields for name in _PROMPTS) != 1:
            raise ValueError("A request needs exactly one of prompt, prompt_ids and messages.")
        if self.file.prompts_are_messages and "prompt" in fields:
            fields["messages"] = [{"role": "user", "content": fields.pop("prompt")}]
        return fields

    def prompt(self, maker: "RequestMaker") -> list[int]:
        fields = self.fields()
        truncated = fields.get("truncate_prompt_tokens", self.file.params.truncate_prompt_tokens) is not None
        if "messages" in fields:
            variables = with_effort(fields.get("chat_template_kwargs"), fields.get(EFFORT))
            variables = with_verbosity(variables, fields.get("verbosity"))
            if "chat_template_kwargs" not in fields:
                variables = {**(self.file.template_kwargs or {}), **(variables or {})}
            ending = {name: fields.get(name) for name in _ENDING}
            return maker.encode_chat(fields["messages"], fields.get("tools"), variables, **ending, truncated=truncated)
        for name in (*_OF_CHATS, "tool_choice"):
            if name in fields:
                raise ValueError(f"{name} needs messages in place of a prompt.")
        if isinstance(fields.get("prompt_ids"), str):
            raise checks.invalid("prompt_ids", fields["prompt_ids"], "a list of token ids")
        return maker.encode(fields.get("prompt", fields.get("prompt_ids")), truncated=truncated)

    def request(self, maker: "RequestMaker") -> "Request":
        """For a caller that has no use for several choices."""
        with naming_line(self.file, self.number):
            return maker.make(*self._arguments(maker))

    def choices(self, maker: "RequestMaker") -> list["Request"]:
        with naming_line(self.file, self.number):
            return maker.make_choices(*self._arguments(maker))

    def answer(self, fields: dict[str, Any]) -> dict[str, Any]:
        metadata = self._given("metadata")
        return fields if metadata is None else {"metadata": metadata} | fields

    def failure(self, message: str) -> dict[str, Any]:
        return self.answer({"error": message})

    def _arguments(self, maker: "RequestMaker") -> tuple[list[int], SamplingParams, ToolRule | None]:
        fields = self.fields()
        own = {name: value for name, value in fields.items() if name in _SAMPLING}
        params = dataclasses.replace(self.file.params, **own)
        return self.prompt(maker), params, rule_for(fields.get("tools"), fields.get("tool_choice"))

    def _given(self, wanted: str) -> Any:
        """Also of a bad line."""
        fields = self.record.items() if isinstance(self.record, dict) else ()
        given = next((value for name, value in fields if plain_name(name) == wanted and value is not None), None)
        try:
            return checks.shallow(wanted, given)
        except ValueError:  # which `fields` reports
            return None


@contextlib.contextmanager
def naming_line(file: RequestFile, number: int) -> Iterator[None]:
    """Any fault becomes a ValueError: however a line upsets a template or a library, the others must be answered."""
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, ValueError) else f"this cannot be made a request ({error!r})."
        raise ValueError(f"{file.path}, line {number}: {cause}") from None
