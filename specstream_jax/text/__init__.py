"""Text to token ids and back: tokenizers, chat templates, incremental decoding and stop strings."""

from specstream_jax.text.chat_template import ChatPrompt, ChatTemplate, load_chat_template
from specstream_jax.text.stream import Speller, Stops, TextStream
from specstream_jax.text.tokenizer import Tokenizer, check_draft_tokenizer, check_draft_tokens, load_tokenizer

__all__ = [
    "ChatPrompt",
    "ChatTemplate",
    "Speller",
    "Stops",
    "TextStream",
    "Tokenizer",
    "check_draft_tokenizer",
    "check_draft_tokens",
    "load_chat_template",
    "load_tokenizer",
]
