"""Sorts a reply's parts into output items."""

from collections import deque
from collections.abc import Callable

from specstream_jax.protocols.generation import Step
from specstream_jax.protocols.json_text import Json
from specstream_jax.protocols.logprobs import Entry
from specstream_jax.protocols.responses.items import CALLS, Item, Message, Thought
from specstream_jax.protocols.responses.tools import Toolbox
from specstream_jax.text.calls.interface import ToolCall
from specstream_jax.text.reply import Content, Part, Reasoning


class Output:
    """One item is open at a time. A stream and a whole response are made alike, so their items agree."""

    def __init__(self, toolbox: Toolbox, logprob: Callable[[Entry], Json]) -> None:
        self.items: list[Item] = []
        self._toolbox = toolbox
        self._logprob = logprob
        self._open: Item | None = None
        self._message: Message | None = None  # the latest
        self._content_length = 0  # of all messages
        self._entries: deque[Entry] = deque()

    def add(self, step: Step) -> list[Json]:
        self._entries += step.entries or ()
        events = self._add_late_logprobs()
        for part in step.parts:
            events += self._add_part(part)
        if step.finish_reason:
            events += self._add_late_logprobs(last=True)
            events += self._close(cut_short=step.finish_reason == "length")
        return events

    def _add_part(self, part: Part) -> list[Json]:
        index = len(self.items)
        events = []
        if isinstance(part, ToolCall):
            tool = self._toolbox.called(part.name)
            events = self._begin(CALLS[tool.kind](index, tool))
        elif isinstance(part, Reasoning) and not isinstance(self._open, Thought):
            events = self._begin(Thought(index))
        elif isinstance(part, Content) and not isinstance(self._open, Message):
            self._message = Message(index)
            events = self._begin(self._message)
        text = part.arguments if isinstance(part, ToolCall) else part.text
        item = self.items[-1]
        if not isinstance(item, Message):
            return events + item.add(text)
        self._content_length += len(text)
        return events + item.add(text, self._due_logprobs())

    def _add_late_logprobs(self, last: bool = False) -> list[Json]:
        """A token's entry waits while markup may begin inside it, so it can come after its text."""
        if not self._message or not (logprobs := self._due_logprobs(last)):
            return []
        events = self._message.add("", logprobs)
        return events if self._message is self._open else []

    def _due_logprobs(self, last: bool = False) -> list[Json]:
        due = []
        while self._entries and (last or self._entries[0].offset < self._content_length):
            due.append(self._logprob(self._entries.popleft()))
        return due

    def _begin(self, item: Item) -> list[Json]:
        events = self._close(cut_short=False)
        self.items.append(item)
        self._open = item
        return events + item.open()

    def _close(self, cut_short: bool) -> list[Json]:
        item = self._open
        self._open = None
        return item.close(cut_short) if item else []
