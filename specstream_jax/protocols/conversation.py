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
    add_generation_prompt: Any = None
    continue_final_message: Any = None

    def encode(self, maker: RequestMaker, truncated: bool = False) -> ChatPrompt:
        """One that will be `truncated` may be longer than the context."""
        offered = self.tools
        if self.rule and not self.rule.functions and maker.template and maker.template.has_foreign_calls:
            offered = None  # no grammar can bar a call whose format is unknown
        return maker.encode_chat(
            self.messages,
            offered,
            self.template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            truncated=truncated,
        )
