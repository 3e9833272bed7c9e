"""The items of a response's output. Each grows a piece at a time, and tells of it in events."""

import abc
import json
import re
import uuid
from collections.abc import Sequence
from typing import Any, ClassVar

from specstream_jax.protocols.json_text import Json
from specstream_jax.protocols.responses.tools import CUSTOM_INPUT, Kind, Tool
from specstream_jax.text.messages import as_object

IN_PROGRESS = "in_progress"
COMPLETED = "completed"
INCOMPLETE = "incomplete"

_INPUT_START = re.compile(rf'\{{\s*"{CUSTOM_INPUT}"\s*:\s*"')
_LONGEST_INPUT_START = 64
# The first half of a surrogate pair waits for the second.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?![dD][89abAB])[0-9a-fA-F]{4}|(?:\\u[0-9a-fA-F]{4}){2})*+'
)
_LONGEST_ESCAPE = len(r"\ud83d\ude00")


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


class Item(abc.ABC):
    TYPE: ClassVar[str]
    ID_PREFIX: ClassVar[str]

    def __init__(self, index: int) -> None:
        self._index = index
        self._id = new_id(self.ID_PREFIX)
        self._status = IN_PROGRESS
        self._pieces: list[str] = []

    def as_json(self) -> Json:
        return {"id": self._id, "type": self.TYPE, "status": self._status, **self._fields()}

    def open(self) -> list[Json]:
        return [{"type": "response.output_item.added", "output_index": self._index, "item": self.as_json()}]

    def add(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return self._deltas(text)

    def close(self, cut_short: bool) -> list[Json]:
        self._status = COMPLETED if self._is_whole(cut_short) else INCOMPLETE
        done = {"type": "response.output_item.done", "output_index": self._index, "item": self.as_json()}
        return [*self._last_events(), done]

    @property
    def _text(self) -> str:
        return "".join(self._pieces)

    @abc.abstractmethod
    def _fields(self) -> Json:
        """Those of its type."""

    def _deltas(self, text: str) -> list[Json]:
        return []

    def _last_events(self) -> list[Json]:
        return []

    def _is_whole(self, cut_short: bool) -> bool:
        return not cut_short

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "item_id": self._id, "output_index": self._index, **fields}


class _Prose(Item):
    """Its content is one part, which has events of its own."""

    PART: ClassVar[str]

    def open(self) -> list[Json]:
        return [*super().open(), self._event("content_part.added", content_index=0, part=self._part())]

    def _part(self) -> Json:
        return {"type": self.PART, "text": self._text}

    def _content(self) -> list[Json]:
        return [self._part()] if self._pieces else []

    def _deltas(self, text: str) -> list[Json]:
        return [self._event(f"{self.PART}.delta", content_index=0, delta=text)]

    def _last_events(self) -> list[Json]:
        return [
            self._event(f"{self.PART}.done", content_index=0, text=self._text),
            self._event("content_part.done", content_index=0, part=self._part()),
        ]


class Thought(_Prose):
    TYPE = "reasoning"
    ID_PREFIX = "rs"
    PART = "reasoning_text"

    def _fields(self) -> Json:
        return {"summary": [], "content": self._content(), "encrypted_content": None}


class Message(_Prose):
    TYPE = "message"
    ID_PREFIX = "msg"
    PART = "output_text"

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._logprobs: list[Json] = []

    def add(self, text: str, logprobs: Sequence[Json] = ()) -> list[Json]:
        self._logprobs += logprobs
        return [delta | {"logprobs": list(logprobs)} for delta in super().add(text)]

    def _fields(self) -> Json:
        return {"role": "assistant", "content": self._content()}

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": list(self._logprobs)}

    def _last_events(self) -> list[Json]:
        text_done, part_done = super()._last_events()
        return [text_done | {"logprobs": self._logprobs}, part_done]


class Call(Item):
    """Its pieces are a function's arguments. They are valid JSON only if the model finished the call."""

    def __init__(self, index: int, tool: Tool) -> None:
        super().__init__(index)
        self._tool = tool
        self._call_id = new_id("call")

    def _arguments(self) -> Json:
        """Empty unless it is whole: Codex runs a call whatever its status, and half a command may do harm."""
        return as_object(self._text) if self._status == COMPLETED else {}

    def _is_whole(self, cut_short: bool) -> bool:
        return isinstance(as_object(self._text), dict)

    def _names(self) -> Json:
        names = {"call_id": self._call_id, "name": self._tool.name}
        return names | {"namespace": self._tool.namespace} if self._tool.namespace else names


class _FunctionCall(Call):
    TYPE = "function_call"
    ID_PREFIX = "fc"

    def _fields(self) -> Json:
        return self._names() | {"arguments": self._text}

    def _deltas(self, text: str) -> list[Json]:
        return [self._event("function_call_arguments.delta", delta=text)]

    def _last_events(self) -> list[Json]:
        return [self._event("function_call_arguments.done", name=self._tool.name, arguments=self._text)]


class _CustomCall(Call):
    TYPE = "custom_tool_call"
    ID_PREFIX = "ctc"

    def __init__(self, index: int, tool: Tool) -> None:
        super().__init__(index, tool)
        self._reader = _InputReader()
        self._sent: list[str] = []

    def _input(self) -> str:
        """Models also give the argument a name of their own. Anything else goes to the tool as it is."""
        arguments = self._arguments()
        if isinstance(text := arguments.get(CUSTOM_INPUT), str):
            return text
        match list(arguments.values()):
            case []:
                return ""
            case [str(text)]:
                return text
        return self._text

    def _fields(self) -> Json:
        return self._names() | {"input": self._input()}

    def _deltas(self, text: str) -> list[Json]:
        return self._input_deltas(self._reader.read(text))

    def _last_events(self) -> list[Json]:
        text = self._input()
        sent = "".join(self._sent)
        rest = text[len(sent) :] if text.startswith(sent) else ""
        return [*self._input_deltas(rest), self._event("custom_tool_call_input.done", input=text)]

    def _input_deltas(self, text: str) -> list[Json]:
        self._sent.append(text)
        return [self._event("custom_tool_call_input.delta", delta=text)] if text else []


class _LocalShellCall(Call):
    TYPE = "local_shell_call"
    ID_PREFIX = "lsh"

    def _fields(self) -> Json:
        return {"call_id": self._call_id, "action": {"command": [], "env": {}, **self._arguments(), "type": "exec"}}


class _ToolSearchCall(Call):
    TYPE = "tool_search_call"
    ID_PREFIX = "tsc"

    def _fields(self) -> Json:
        return {"call_id": self._call_id, "execution": "client", "arguments": self._arguments()}


CALLS: dict[Kind, type[Call]] = {
    Kind.FUNCTION: _FunctionCall,
    Kind.CUSTOM: _CustomCall,
    Kind.LOCAL_SHELL: _LocalShellCall,
    Kind.TOOL_SEARCH: _ToolSearchCall,
}


class _InputReader:
    """Unquotes a custom tool's text as it comes, if that is the first argument."""

    def __init__(self) -> None:
        self._held = ""
        self._inside = False
        self._over = False

    def read(self, piece: str) -> str:
        if self._over:
            return ""
        self._held += piece
        if not self._inside:
            start = _INPUT_START.match(self._held)
            if not start:
                self._over = len(self._held) > _LONGEST_INPUT_START
                return ""
            self._inside = True
            self._held = self._held[start.end() :]
        whole = _WHOLE_CHARACTERS.match(self._held)
        assert whole  # it may be empty
        self._held = self._held[whole.end() :]
        self._over = self._held.startswith('"') or len(self._held) >= _LONGEST_ESCAPE
        return json.loads(f'"{whole[0]}"', strict=False)
