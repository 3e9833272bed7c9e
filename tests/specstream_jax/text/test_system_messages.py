"""Agents add a system message to every turn. Each must stay where it is, or no turn finds the prefix cache."""

import pytest

from specstream_jax.text import load_chat_template

TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
LATE = "m.role == 'system' and not loop.first"
TEMPLATES = {
    "shows them": "{% for m in messages %}" + TURN + "{% endfor %}",
    "refuses them": "{% for m in messages %}{{ raise_exception('First!') if " + LATE + " }}" + TURN + "{% endfor %}",
    "drops them": "{% for m in messages %}{% if not (" + LATE + ") %}" + TURN + "{% endif %}{% endfor %}",
    "has no system": "{% for m in messages if m.role != 'system' %}" + TURN + "{% endfor %}",
    "hoists them": (
        "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
        "{% for m in messages if m.role != 'system' %}" + TURN + "{% endfor %}"
    ),
    "alternates": (
        "{% set rest = messages[1:] if messages[0].role == 'system' else messages %}"
        "{{ messages[0].content if messages[0].role == 'system' }}{% for m in rest %}"
        "{{ raise_exception('Alternate!') if m.role != loop.cycle('user', 'assistant') }}" + TURN + "{% endfor %}"
    ),
}
CALL = {"type": "function", "id": "1", "function": {"name": "read", "arguments": "{}"}}


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize("source", TEMPLATES.values(), ids=TEMPLATES)
def test_each_turn_extends_the_one_before(bpe, tmp_path, source, role):
    template = load_chat_template(tmp_path, bpe, source)
    roles = ["system", role, "user", role, "assistant", "tool", role, role, "assistant", role, "user"]
    roles += ["assistant", role, "assistant", role]
    texts = [f"Text{index}." for index in range(len(roles))]
    messages = [{"role": each, "content": text} for each, text in zip(roles, texts, strict=True)]
    messages[4]["tool_calls"] = [CALL]
    before = []
    for end in (4, 8, 11, 13, 15):
        prompt = template.encode(messages[:end])
        assert prompt[: len(before)] == before
        before = prompt
    shown = bpe.decode(prompt)
    assert [shown.count(text) for text in texts] == [1] * len(texts)
    assert sorted(texts, key=shown.index) == texts
