"""The parts of Anthropic's Messages API that need no model."""

import json

import pytest

from specstream_jax.protocols.anthropic.arguments import Arguments
from specstream_jax.protocols.anthropic.history import chat_messages
from specstream_jax.protocols.anthropic.prompt import read_conversation

HI = {"role": "user", "content": "Hi"}
BILLING = "x-anthropic-billing-header: cc_version=2.1.37.0d9; cc_entrypoint=cli; cch=fa690;"
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize("system", [f"{BILLING}\nRule", [text(BILLING), text("Rule")], [text(f"{BILLING}\n\nRule")]])
def test_the_billing_line_is_dropped_from_system_alone(system):
    quoting = {"role": "user", "content": BILLING}
    assert chat_messages(system, [quoting]) == [{"role": "system", "content": "Rule"}, quoting]
    assert chat_messages(BILLING, [HI]) == [HI]


def test_a_system_message_stays_where_it_is():
    messages = [HI, {"role": "system", "content": "Rule"}, {"role": "assistant", "content": "Yes"}, HI]
    assert chat_messages(None, messages) == messages


def test_results_follow_their_calls_and_media_become_notes():
    use = {"type": "tool_use", "id": "1", "name": "read", "input": {"path": "a"}}
    hosted = [{"type": kind} for kind in ("redacted_thinking", "server_tool_use", "web_search_tool_result")]
    thought = {"type": "thinking", "thinking": "Hm", "signature": "another server's"}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text("Bad"), {"type": "image"}], "is_error": True}
    said = [("assistant", [thought, *hosted]), ("assistant", [use]), ("user", "And?"), ("user", [result, PDF])]
    call = {"id": "1", "type": "function", "function": {"name": "read", "arguments": {"path": "a"}}}
    note = "\n\n[Here was {}, which this model cannot read.]"
    assert chat_messages(None, [{"role": role, "content": content} for role, content in said]) == [
        {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Error: Bad" + note.format("an image")},
        {"role": "user", "content": "And?" + note.format("a document that is not text")},
    ]


def test_documents_and_search_results_are_text():
    document = {"type": "document", "title": "A", "source": {"type": "text", "media_type": "text/plain", "data": "B"}}
    found = {"type": "search_result", "title": "C", "source": "D", "content": [text("E")]}
    (message,) = chat_messages(None, [{"role": "user", "content": [document, found]}])
    assert message["content"].split() == list("ABCDE")


def test_a_damaged_signature_is_named():
    thought = {"type": "thinking", "thinking": "", "signature": "specstream.1.é"}
    with pytest.raises(ValueError, match=r"messages\[1\].content\[0\].signature is damaged"):
        chat_messages(None, [HI, {"role": "assistant", "content": [thought]}, HI])


def test_a_model_that_is_offered_only_server_tools_is_told_that_it_has_none():
    conversation = read_conversation({"messages": [HI], "tools": [{"type": "web_search_20250305", "name": "search"}]})
    assert conversation.tools is None and "not available here: search" in conversation.messages[0]["content"]


def test_arguments_stream_as_they_come_until_they_cannot_be_json():
    whole = json.dumps({"a": [True, -1.5e-30, None], "text": "é😀\n" * 300})
    arguments = Arguments()
    pieces = list(filter(None, map(arguments.push, whole)))
    assert len(pieces) > 100 and arguments.whole and "".join(pieces) + arguments.rest() == whole
    for good, bad in (('{"a": 1, ', "b: 2}"), ('{"a": "x', '\\q"}'), ('{"a": "x"', 'y"}')):
        arguments = Arguments()
        assert (arguments.push(good), arguments.push(bad), arguments.whole) == (good, "", False)
