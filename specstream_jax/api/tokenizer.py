"""What `LLM.tokenizer` gives."""

import numbers
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from specstream_jax.api.keywords import no_effect
from specstream_jax.core import checks

if TYPE_CHECKING:
    from specstream_jax.api.prompts import RequestMaker
    from specstream_jax.text import Tokenizer


class ModelTokenizer:
    """Text to a model's token ids and back. It cannot be changed, since the engine shares it."""

    def __init__(self, maker: "RequestMaker") -> None:
        self._maker = maker
        self._tokenizer: Tokenizer = maker.need_tokenizer("LLM.tokenizer")

    @property
    def bos_token_id(self) -> int | None:
        return self._tokenizer.bos_token_id

    @property
    def eos_token_id(self) -> int | None:
        return self._tokenizer.eos_token_id

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids that `generate` reads for this text. It may be longer than the context."""
        return self._tokenizer.encode(text, add_special_tokens=checks.boolean("add_special_tokens", add_special_tokens))

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = True) -> str:
        """The text of one id or of several. Bytes that are no UTF-8, such as half a character, become U+FFFD."""
        given: Any = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        if isinstance(given, numbers.Number):
            given = [given]
        if isinstance(given, str | bytes) or not isinstance(given, Iterable):
            raise checks.invalid("token_ids", token_ids, "a token id or a list of them")
        ids = [token if type(token) is int else checks.integer("A token id", token, 0) for token in given]
        self._maker.check_ids("token_ids", ids)
        return self._tokenizer.decode(ids, checks.boolean("skip_special_tokens", skip_special_tokens))

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise no_effect("the tokenizer", name)
        super().__setattr__(name, value)
