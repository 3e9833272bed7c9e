"""A call's arguments on their way into a stream."""

import msgspec

from specstream_jax.text.messages import as_object

_GROWTH = 64  # a check reads the whole text, so the next waits for one part in so many more


class Arguments:
    """Gives out only what may still become JSON: Anthropic's clients parse each delta, and raise on a model's slip."""

    def __init__(self) -> None:
        self._text = ""
        self._checked = 0
        self._sent = 0

    def push(self, text: str) -> str:
        self._text += text
        if (len(self._text) - self._checked) * _GROWTH < self._checked:
            return ""
        self._checked = len(self._text)
        return self.rest() if _begins_json(self._text) else ""

    @property
    def whole(self) -> bool:
        return isinstance(as_object(self._text), dict)

    def rest(self) -> str:
        unsent = self._text[self._sent :]
        self._sent = len(self._text)
        return unsent


def _begins_json(text: str) -> bool:
    try:
        msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        return "truncated" in str(error)
    return True
