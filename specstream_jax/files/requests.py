"""A file of requests."""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from specstream_jax.api.llm import rule_for
from specstream_jax.core import checks
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.files.records import json_records, plain_name, plain_names
from specstream_jax.text.effort import EFFORT, with_effort

if TYPE_CHECKING:
    from specstream_jax.api.prompts import RequestMaker
    from specstream_jax.core.request import Request

_PROMPTS = ("prompt", "prompt_ids", "messages")
_SAMPLING = tuple(field.name for field in dataclasses.fields(SamplingParams))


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
    FIELDS: ClassVar = ("id", *_PROMPTS, "tools", "chat_template_kwargs", EFFORT, *_SAMPLING)

    file: RequestFile
    number: int
    record: Any

    @property
    def id(self) -> Any:
        fields = self.record.items() if isinstance(self.record, dict) else ()
        own = next((own for name, own in fields if plain_name(name) == "id" and own is not None), self.number)
        try:
            return checks.shallow("id", own)
        except ValueError:  # which `fields` reports
            return self.number

    def content(self) -> str | None:
        """The same for lines that differ only in place, spacing, or their fields' order and spelling. None if bad."""
        try:
            return json.dumps(sorted(self.fields().items()))  # the order of inner keys shows in a prompt or an answer
        except (ValueError, RecursionError):
            return None

    def fields(self) -> dict[str, Any]:
        """Those that are set, of which exactly one is a prompt."""
        if isinstance(self.record, ValueError):
            raise self.record
        if not isinstance(self.record, dict):
            raise checks.invalid("A request", self.record, "a JSON object")
        record = plain_names(self.record)
        checks.known_names("field", record, self.FIELDS)
        checks.shallow("id", record.get("id"))
        fields = {name: value for name, value in record.items() if value is not None}
        if sum(name in fields for name in _PROMPTS) != 1:
            raise ValueError("A request needs exactly one of prompt, prompt_ids and messages.")
        if self.file.prompts_are_messages and "prompt" in fields:
            fields["messages"] = [{"role": "user", "content": fields.pop("prompt")}]
        return fields

    def prompt(self, maker: "RequestMaker") -> list[int]:
        fields = self.fields()
        if "messages" in fields:
            template_kwargs = with_effort(fields.get("chat_template_kwargs"), fields.get(EFFORT))
            if "chat_template_kwargs" not in fields:
                template_kwargs = {**(self.file.template_kwargs or {}), **(template_kwargs or {})}
            return maker.encode_chat(fields["messages"], fields.get("tools"), template_kwargs)
        if "tools" in fields or "chat_template_kwargs" in fields or EFFORT in fields:
            raise ValueError("reasoning_effort, tools and chat_template_kwargs need messages in place of a prompt.")
        if isinstance(fields.get("prompt_ids"), str):
            raise checks.invalid("prompt_ids", fields["prompt_ids"], "a list of token ids")
        return maker.encode(fields.get("prompt", fields.get("prompt_ids")))

    def request(self, maker: "RequestMaker") -> "Request":
        try:
            fields = self.fields()
            own = {name: value for name, value in fields.items() if name in _SAMPLING}
            params = dataclasses.replace(self.file.params, **own)
            return maker.make(self.prompt(maker), params, rule_for(fields.get("tools")))
        except Exception as error:  # however a line upsets a template or a library, the others must be answered
            cause = str(error) if isinstance(error, ValueError) else f"this cannot be made a request ({error!r})."
            raise ValueError(f"{self.file.path}, line {self.number}: {cause}") from None
