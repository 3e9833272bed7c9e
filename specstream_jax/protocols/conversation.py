"""What every chat API is parsed into."""

from typing import Any, NamedTuple

from specstream_jax.api.prompts import RequestMaker
from specstream_jax.text import ChatPrompt
from specstream_jax.text.tools import ToolRule


class Conversation(NamedTuple):
    """Messages and tools are in the shapes of OpenAI's chat completions, and are checked when they are encoded."""

    messages: Any
    tools: Any = None
    rule: ToolRule | None = None
    template_kwargs: Any = None

    def encode(self, maker: RequestMaker) -> ChatPrompt:
        offered = self.tools
        if self.rule and not self.rule.functions and maker.template and maker.template.has_foreign_calls:
            offered = None  # no grammar can bar a call whose format is unknown
        return maker.encode_chat(self.messages, offered, self.template_kwargs)
