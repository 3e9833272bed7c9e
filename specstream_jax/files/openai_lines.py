"""Lines in the shape of OpenAI's Batch API. The body of each is for the server's adapters to read."""

import json
import uuid
from dataclasses import dataclass
from typing import Any

from specstream_jax.core import checks
from specstream_jax.files.records import plain_name, plain_names
from specstream_jax.files.requests import RequestFile, as_object

_FIELDS = ("custom_id", "method", "url", "body")


def is_openai(record: dict[str, Any]) -> bool:
    return any(plain_name(name) in ("custom_id", "body") for name in record)


@dataclass(frozen=True)
class OpenAILine:
    file: RequestFile
    number: int
    record: Any

    @property
    def label(self) -> dict[str, Any]:
        """Its `id` tells apart lines that share a `custom_id`."""
        custom_id = self._given("custom_id")
        return {"id": f"batch_req_{self.number}", "custom_id": custom_id if isinstance(custom_id, str | int) else None}

    @property
    def model(self) -> Any:
        body = self._given("body")
        return body.get("model") if isinstance(body, dict) else None

    def content(self) -> str | None:
        """The same for lines that differ only in place, spacing, `model` or their fields' order. None if bad."""
        try:
            url, body = self.call()
            return json.dumps([self.label["custom_id"], url, sorted(body.items())])
        except (ValueError, RecursionError):
            return None

    def call(self) -> tuple[str | None, dict[str, Any]]:
        """The url, if it has one, and the body without its `model`."""
        record = plain_names(as_object(self.record))
        checks.known_names("field", record, _FIELDS)
        if self.label["custom_id"] is None:
            raise checks.invalid("custom_id", record.get("custom_id"), "a string that names the request")
        if record.get("method") not in (None, "POST", "post"):
            raise checks.invalid("method", record["method"], "POST")
        if not isinstance(record.get("url"), str | None):
            raise checks.invalid("url", record["url"], "a path, such as /v1/chat/completions")
        if not isinstance(record.get("body"), dict):
            raise checks.invalid("body", record.get("body"), "a JSON object")
        return record.get("url"), {name: value for name, value in record["body"].items() if name != "model"}

    def answer(self, body: dict[str, Any]) -> dict[str, Any]:
        return {"response": _response(200, body), "error": None}

    def refusal(self, status: int, body: dict[str, Any]) -> dict[str, Any]:
        """Some scripts look at the status and others at `error`, so both tell of it."""
        error = body["error"]
        message = f"{self.file.path}, line {self.number}: {error['message']}"
        summary = {"code": error.get("code") or error["type"], "message": message}
        return {"response": _response(status, body), "error": summary}

    def failure(self, message: str) -> dict[str, Any]:
        """Of a line that is no call at all."""
        return {"response": None, "error": {"code": "invalid_request", "message": message}}

    def _given(self, wanted: str) -> Any:
        fields = self.record.items() if isinstance(self.record, dict) else ()
        return next((value for name, value in fields if plain_name(name) == wanted), None)


def _response(status: int, body: dict[str, Any]) -> dict[str, Any]:
    return {"status_code": status, "request_id": f"req_{uuid.uuid4().hex}", "body": body}
