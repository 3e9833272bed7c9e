"""A conversation as the prompt that a model was trained on."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from checkpoints_convert import gguf
from specstream_jax.core import checks
from specstream_jax.text.calls.hermes import CALL, HERMES
from specstream_jax.text.calls.interface import CallFormat
from specstream_jax.text.config import CONFIG_FILE
from specstream_jax.text.continuing import CONTINUE, OpenMessage, turn_variables
from specstream_jax.text.dialect import JINJA, Dialect
from specstream_jax.text.escapes import Escapes
from specstream_jax.text.files import damaged, read_json, read_text, reading
from specstream_jax.text.fitting import Chat, fit
from specstream_jax.text.messages import check_size, check_values, normalize_messages, normalize_tools
from specstream_jax.text.reply import END_THINK, THINK, Thinking
from specstream_jax.text.tokenizer import Tokenizer


class ChatPrompt(list[int]):
    """Token ids whose output is an assistant's reply, and not more of the same text."""

    call_format: CallFormat | None = None  # in which it asks for calls, if it offers tools
    begun: Thinking | None = None  # where the reply stands, if the prompt holds its first words

    def last(self, count: int) -> "ChatPrompt":
        kept = ChatPrompt(self[-count:])
        vars(kept).update(vars(self))
        return kept


class ChatTemplate:
    """Turns conversations into prompts. `end_of_turn_id` is the token that closes an assistant's turn, if any."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        default: Dialect,
        tool_use: Dialect | None = None,
        *,
        default_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._default_kwargs = _checked_kwargs(default_kwargs, "default_chat_template_kwargs")
        self._default = default
        self._tool_use = tool_use or default
        self.has_foreign_calls = self._tool_use.has_foreign_calls
        self.knows_thoughts = THINK in default.source or END_THINK in default.source
        tail = tokenizer.encode(default.text_after_answer().strip(), add_special_tokens=False)
        self.end_of_turn_id: int | None = tail[0] if tail and tail[0] in tokenizer.added_ids else None

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> ChatPrompt:
        """The prompt for the assistant's next turn. Control tokens inside messages and tools stay text.

        One that is plainly past `limit` tokens is refused before it is tokenised.
        """
        check_size(messages, limit)
        check_values(messages, tools, template_kwargs)
        for name, value in (("messages", messages), ("tools", tools), ("chat_template_kwargs", template_kwargs)):
            checks.shallow(name, value)
        chat = Chat(normalize_messages(messages), normalize_tools(tools))
        dialect = self._tool_use if chat.tools else self._default
        given = {**self._default_kwargs, **_checked_kwargs(template_kwargs, "chat_template_kwargs")}
        variables = dialect.translate_variables(turn_variables(given))
        chat = fit(chat, dialect, variables)
        left_open = OpenMessage(chat.messages[-1]) if variables.get(CONTINUE) else None
        if left_open:
            chat = chat._replace(messages=[*chat.messages[:-1], left_open.message])
        translated = checks.shallow("messages", dialect.translate(chat.messages))
        escapes = Escapes(self._tokenizer.control_tokens.pattern, limit)
        # Hiding comes last, since arguments in JSON may spell a token with escapes.
        hidden = list(map(escapes.hide_message, translated))
        text = dialect.render(hidden, {**variables, "tools": escapes.hide(chat.tools)})
        if left_open:
            text = left_open.cut(text)
        if limit is not None:
            self._tokenizer.check_length(escapes.restore(text), limit)
        prompt = ChatPrompt(self._tokenize(text, escapes))
        prompt.begun = left_open.thinking if left_open else None
        if tools and not dialect.has_foreign_calls:
            # Where the template teaches no format, a message may.
            prompt.call_format = dialect.call_format or (HERMES if CALL in escapes.restore(text) else None)
        return prompt

    def _tokenize(self, text: str, escapes: Escapes) -> list[int]:
        if not escapes:
            # The template writes whatever BOS the model expects.
            return self._tokenizer.encode(text, add_special_tokens=False)
        return self._tokenizer.control_tokens.encode(
            text, lambda between, _offset: self._tokenizer.encode_plain(escapes.restore(between))
        )


def _checked_kwargs(kwargs: Mapping[str, Any] | None, field: str) -> Mapping[str, Any]:
    if kwargs is None:
        return {}
    if not isinstance(kwargs, Mapping) or not all(isinstance(name, str) for name in kwargs):
        raise ValueError(f"{field} is {kwargs!r}. It must be a dict such as {{'enable_thinking': False}}.")
    for name in ("messages", "tools"):
        if name in kwargs:
            raise ValueError(f"{field} cannot set {name!r}. Pass it as an argument of its own.")
    return kwargs


def load_chat_template(
    folder: Path, tokenizer: Tokenizer, override: str | None = None, default_kwargs: Mapping[str, Any] | None = None
) -> ChatTemplate | None:
    """The model's chat template, or None if it has none. `override` is a template's text, or its file's path."""
    sources = _sources(folder, override)
    dialects = [Dialect(text, origin, tokenizer.named_tokens) for text, origin in sources]
    return ChatTemplate(tokenizer, *dialects, default_kwargs=default_kwargs) if dialects else None


def _sources(folder: Path, override: str | None) -> list[tuple[str, object]]:
    """The default template and any that is for tools, each with where it is from."""
    if override is not None:
        if JINJA.search(override):
            return [(override, "the chat_template option")]
        if not os.path.isfile(name := os.path.expanduser(override)):
            raise ValueError(
                f"chat_template {override!r} is neither a file nor a template. Give a Jinja file's path or text."
            )
        return [(read_text(Path(name)), name)]
    if gguf.is_gguf(folder):
        return [(text, folder) for text in gguf.read_chat_templates(folder).values()]
    if (path := folder / "chat_template.jinja").exists():
        tool_use = folder / "additional_chat_templates" / "tool_use.jinja"
        return [(read_text(each), each) for each in (path, tool_use) if each.exists()]
    path = folder / CONFIG_FILE
    inline = read_json(path).get("chat_template") if path.exists() else None
    if not inline:
        return []
    if isinstance(inline, str):
        return [(inline, path)]
    with reading(path):
        named = inline if isinstance(inline, dict) else {entry["name"]: entry["template"] for entry in inline}
    if "default" not in named:
        raise damaged(path, f"none of its chat templates, {list(named)}, is named 'default'")
    return [(named[name], path) for name in ("default", "tool_use") if name in named]
