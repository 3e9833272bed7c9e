"""`continue_final_message`: a prompt that ends inside its last message, for the model to go on with."""

from collections.abc import Mapping
from typing import Any

from specstream_jax.core import checks
from specstream_jax.text.escapes import Marks
from specstream_jax.text.messages import Message, Parts
from specstream_jax.text.reply import END_THINK, THINK, Thinking

ADD_PROMPT = "add_generation_prompt"
CONTINUE = "continue_final_message"


def with_turn(template_kwargs: Any, add_generation_prompt: Any, continue_final_message: Any) -> Any:
    """The two as a template's variables, where vLLM takes them too. None stands for one that is not given."""
    pairs = ((ADD_PROMPT, add_generation_prompt), (CONTINUE, continue_final_message))
    given = {name: checks.boolean(name, value) for name, value in pairs if value is not None}
    if not given or not isinstance(template_kwargs, Mapping | None):
        return template_kwargs  # for the template to refuse
    return {**(template_kwargs or {}), **given}


def turn_variables(variables: Mapping[str, Any]) -> dict[str, Any]:
    """A new turn opens, unless the last one goes on."""
    continues = checks.boolean(CONTINUE, variables.get(CONTINUE, False))
    if continues and variables.get(ADD_PROMPT):
        raise ValueError(f"{CONTINUE} leaves the last message open, and {ADD_PROMPT} starts another. Set only one.")
    return {ADD_PROMPT: not continues, **variables}


class OpenMessage:
    """A mark follows the last message through the template, and shows where to cut."""

    def __init__(self, last: Message) -> None:
        if last.get("tool_calls"):
            raise ValueError(f"{CONTINUE} cannot go on with a message that has tool_calls. Add their results instead.")
        self._mark = Marks().add(None)
        content = last["content"] or ""
        end = f"{self._mark} "  # the space tells whether the template trims
        texts = content.texts if isinstance(content, Parts) else None
        self.message = last | {"content": Parts([*texts[:-1], texts[-1] + end]) if texts else content + end}
        self.thinking = _thinking(content)

    def cut(self, rendered: str) -> str:
        before, mark, after = rendered.rpartition(self._mark)
        if not mark or self._mark in before:
            raise ValueError(
                f"{CONTINUE} needs a chat template that shows the last message, once. Give another chat_template."
            )
        return before if after.startswith(" ") else before.rstrip()


def _thinking(content: str) -> Thinking | None:
    """None if the reply has yet to begin."""
    if not content.strip():
        return None
    return Thinking.OPEN if content.lstrip().startswith(THINK) and END_THINK not in content else Thinking.OVER
