"""A reply's parts as content blocks, whole or as the events of a stream."""

import itertools
import uuid
from collections.abc import Iterator, Sequence

from specstream_jax.protocols.anthropic import signatures
from specstream_jax.protocols.anthropic.arguments import Arguments
from specstream_jax.protocols.json_text import Json
from specstream_jax.text.calls.interface import ToolCall
from specstream_jax.text.messages import as_mapping
from specstream_jax.text.reply import Content, Part, Reasoning


def whole_blocks(parts: Sequence[Part], omit_thinking: bool) -> list[Json]:
    """Without a stream, each call is one part."""
    blocks = []
    for kind, run in itertools.groupby(parts, type):
        if kind is ToolCall:
            calls = [part for part in run if isinstance(part, ToolCall)]
            blocks += [_tool_use(call) | {"input": as_mapping(call.arguments)} for call in calls]
            continue
        text = "".join(part[0] for part in run)
        if kind is Content:
            blocks.append({"type": "text", "text": text})
        elif omit_thinking:
            blocks.append({"type": "thinking", "thinking": "", "signature": signatures.holding(text)})
        else:
            blocks.append({"type": "thinking", "thinking": text, "signature": signatures.SHOWN})
    return blocks


def _tool_use(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex[:24]}", "name": call.name, "input": {}}


class BlockStream:
    """One block is open at a time."""

    def __init__(self, omit_thinking: bool) -> None:
        self._omit_thinking = omit_thinking
        self._index = -1
        self._open: str | None = None  # the block's type
        self._thought: list[str] = []
        self._arguments = Arguments()
        self.has_broken_call = False  # one was sent in part, and then proved malformed

    def push(self, part: Part) -> Iterator[Json]:
        if isinstance(part, Content):
            if self._open != "text":
                yield from self._start({"type": "text", "text": ""})
            yield self._delta({"type": "text_delta", "text": part.text})
        elif isinstance(part, Reasoning):
            if self._open != "thinking":
                yield from self._start({"type": "thinking", "thinking": "", "signature": ""})
            self._thought.append(part.text)
            # Even an empty delta tells a client's watchdog that the model is at work, which a ping may not.
            yield self._delta({"type": "thinking_delta", "thinking": "" if self._omit_thinking else part.text})
        else:
            if isinstance(part, ToolCall):
                yield from self._start(_tool_use(part))
            yield from self._input(self._arguments.push(part.arguments if isinstance(part, ToolCall) else part.text))

    def close(self) -> Iterator[Json]:
        if self._open == "thinking":
            signature = signatures.holding("".join(self._thought)) if self._omit_thinking else signatures.SHOWN
            yield self._delta({"type": "signature_delta", "signature": signature})
        elif self._open == "tool_use" and self._arguments.whole:
            yield from self._input(self._arguments.rest())
        elif self._open == "tool_use":
            self.has_broken_call = True
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}
        self._open = None
        self._thought = []
        self._arguments = Arguments()

    def _start(self, block: Json) -> Iterator[Json]:
        yield from self.close()
        self._index += 1
        self._open = block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _input(self, text: str) -> Iterator[Json]:
        if text:
            yield self._delta({"type": "input_json_delta", "partial_json": text})

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}
