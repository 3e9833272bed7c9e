"""Keeps the control tokens that a message spells out from becoming the model's own."""

import re
import secrets
from collections.abc import Mapping
from typing import Any

from specstream_jax.text.messages import Message
from specstream_jax.text.reply import TAGS


class Marks:
    """Numbered stand-ins for text while a template runs."""

    def __init__(self) -> None:
        # Digits pass unchanged through filters such as tojson and upper, and no message can guess these.
        self._prefix = f"9{secrets.randbelow(10**30):030}"
        self._pattern = re.compile(self._prefix + r"(\d{9})")
        self.meanings: list[Any] = []

    def add(self, meaning: Any) -> str:
        self.meanings.append(meaning)
        return f"{self._prefix}{len(self.meanings) - 1:09}"

    def missing_from(self, text: str) -> list[Any]:
        found = set(map(int, self._pattern.findall(text)))
        return [meaning for number, meaning in enumerate(self.meanings) if number not in found]

    def replace_in(self, text: str) -> str:
        return self._pattern.sub(lambda match: self.meanings[int(match[1])], text)


class Escapes:
    """Hides control tokens from a template, so that its own can be told from the user's."""

    def __init__(self, control_token: re.Pattern[str], max_context: int | None) -> None:
        self._control_token = control_token
        self._max_context = max_context
        self._marks = Marks()

    def __bool__(self) -> bool:
        return bool(self._marks.meanings)

    def hide_message(self, message: Message) -> Message:
        """An assistant's thoughts and calls keep their tags, which the model wrote and the template looks for."""
        content = message["content"]
        if isinstance(content, list) and len(content) > 1:
            texts = [part["text"] for part in content]
            if self._control_token.search("".join(map(str.strip, texts))):  # which parts could spell together
                content = [{"type": "text", "text": "\n".join(texts)}]
        kept = TAGS if message["role"] == "assistant" else ()
        return self.hide(message | {"content": None}) | {"content": self.hide(content, kept)}

    def hide(self, value: Any, kept: tuple[str, ...] = ()) -> Any:
        if isinstance(value, str):
            return self._control_token.sub(lambda match: match[0] if match[0] in kept else self._mark(match[0]), value)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item, kept) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item, kept) for item in value]
        return value

    def restore(self, text: str) -> str:
        return self._marks.replace_in(text)

    def _mark(self, token: str) -> str:
        # A mark is ten times a token's size, so the text must not grow first and be measured then.
        if len(self._marks.meanings) == self._max_context:
            raise ValueError(
                f"messages spell out more than {self._max_context} control tokens, "
                f"but the maximum context length is {self._max_context}. Shorten the prompt."
            )
        return self._marks.add(token)
