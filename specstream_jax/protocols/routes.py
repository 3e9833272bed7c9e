"""The routes that take a JSON body. A new API adds a line."""

from collections.abc import Callable
from typing import cast

from specstream_jax.api.prompts import RequestMaker
from specstream_jax.protocols import tokens
from specstream_jax.protocols.adapter import Adapter
from specstream_jax.protocols.anthropic.messages import Messages
from specstream_jax.protocols.anthropic.prompt import count_tokens
from specstream_jax.protocols.chat import Chat
from specstream_jax.protocols.completions import Completion
from specstream_jax.protocols.dialect import Dialect
from specstream_jax.protocols.json_text import Json
from specstream_jax.protocols.responses.adapter import Responses

AdapterClass = Callable[[Json, RequestMaker, str], Adapter]
Query = Callable[[Json, RequestMaker], Json]

ADAPTERS: dict[str, AdapterClass] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completion,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}
# These generate nothing.
QUERIES: dict[str, Query] = {
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
    "/v1/messages/count_tokens": count_tokens,
}


def dialect_at(path: str) -> Dialect:
    """That of the adapter at this path or above it. Elsewhere, OpenAI's."""
    for route, kind in ADAPTERS.items():
        if f"{path}/".startswith(f"{route}/"):
            return cast(type[Adapter], kind).DIALECT
    return Adapter.DIALECT
