from specstream_jax.protocols.anthropic.prompt import as_chat
from specstream_jax.serving.affinity import Documents, fingerprints

SYSTEM, FIRST, SECOND = "Be brief. " * 30, "first " * 200, "second " * 200


def key(documents, *texts, salt=""):
    return documents.key(fingerprints({"messages": [{"role": "user", "content": text} for text in texts]}, salt, 64))


def test_questions_and_later_turns_follow_their_document():
    documents, turns = Documents(), [SYSTEM, FIRST + "Why?"]
    expected = key(documents, *turns)
    assert key(documents, SYSTEM, FIRST + "How so? " * 40) == expected
    for number in range(30):
        turns.append(f"Turn {number}. " * 30)
        assert key(documents, *turns) == expected


def test_a_shared_system_prompt_does_not_join_documents():
    documents = Documents()
    assert key(documents, SYSTEM, FIRST) != key(documents, SYSTEM, SECOND)
    assert key(documents, "Hi") is None


def test_where_a_prompt_goes_does_not_depend_on_other_clients():
    documents = Documents()
    others = key(documents, FIRST, salt="first")
    guess = key(documents, FIRST, "more " * 60, salt="second")
    assert guess == key(Documents(), FIRST, "more " * 60, salt="second") != others


def test_old_documents_are_forgotten():
    documents = Documents(capacity=20)
    first = key(documents, FIRST)
    key(documents, SECOND)
    assert key(documents, FIRST, "more " * 60) != first


def test_a_turn_follows_its_conversation_however_much_it_adds():
    documents = Documents()
    assert key(documents, SYSTEM, "Read it.") == key(documents, SYSTEM, "Read it.", "Reading.", FIRST * 9)
    assert key(documents, SYSTEM, "Read it.") != key(documents, SYSTEM, "Read another.", "Reading.", FIRST * 9)


def test_a_response_follows_its_instructions_and_input():
    documents = Documents()

    def of(instructions, items):
        return documents.key(fingerprints({"instructions": instructions, "input": items}, "", 64))

    result = {"type": "function_call_output", "call_id": "1", "output": SECOND * 9}
    assert of(SYSTEM, FIRST) == of(SYSTEM, [{"role": "user", "content": FIRST}, result])
    assert len({of(SYSTEM, FIRST), of(SYSTEM, SECOND), of(SECOND, FIRST)}) == 3


def test_claude_codes_turns_stay_together_though_their_bodies_change():
    documents = Documents()

    def of(turn, system, *contents):
        messages = [{"role": ("user", "assistant")[i % 2], "content": each} for i, each in enumerate(contents)]
        body = {"system": f"x-anthropic-billing-header: cch={turn};\n{system}", "messages": messages}
        return documents.key(fingerprints(as_chat(body), "", 64))

    newest = [{"type": "text", "text": "Go.", "cache_control": {"type": "ephemeral"}}]
    assert of(1, SYSTEM, newest) == of(2, SYSTEM, "Go.", "Reading.", FIRST * 9) != of(1, SECOND, newest)
