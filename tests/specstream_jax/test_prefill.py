import pytest

from specstream_jax import SamplingParams
from tests import tiny

PARAMS = SamplingParams(max_tokens=1, temperature=0)
PAGE = 32
QUESTION = "Which of the figures in this text rose, and which of them fell, and why?"


def document(seed, length=100):
    return "".join(chr(97 + token % 26) for token in tiny.random_prompt(length, seed))


def user(content):
    return {"role": "user", "content": content}


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    """A hybrid, which hits only where a snapshot lies."""
    model = tiny.add_byte_tokenizer(tiny.variant(tmp_path_factory.mktemp("hybrid"), of="qwen3_5"))
    with tiny.load(model, tiny.few_buckets(), chunk_tokens=PAGE, max_num_seqs=1) as llm:
        yield llm


# The template writes 6 tokens before a user's text, so the question begins just before, at and after a page's end.
@pytest.mark.parametrize("length", [89, 90, 91])
def test_a_question_in_the_same_message_hits_the_last_page_before_it(llm, length):
    text = document(0, length)
    [read] = llm.prefill([user(text)])
    assert (read.tokens, read.cached_tokens) == (6 + length + 1, 0)
    assert llm.chat([user(text + QUESTION)], PARAMS)[0].cached_tokens == (6 + length) // PAGE * PAGE


def test_every_kind_of_prompt_in_one_call(llm):
    text, ids = document(1), tiny.random_prompt(100)
    system = [{"role": "system", "content": document(2)}]
    answered = [user(document(3, 70)), {"role": "assistant", "content": "Noted."}]
    part = {"type": "text", "text": document(4)}
    assert len(llm.prefill([text, ids, system, answered, [user([part])]])) == 5
    results = llm.generate([text + QUESTION, ids + tiny.random_prompt(40)], PARAMS)
    parts = [part, {"type": "text", "text": QUESTION}]
    results += llm.chat([[*system, user(QUESTION)], [*answered, user(QUESTION)], [user(parts)]], PARAMS)
    assert [result.cached_tokens for result in results] == [96] * 5


def test_the_salt_is_kept(llm):
    text = document(5)
    llm.prefill(text, SamplingParams(cache_salt="a", max_tokens=10**6))
    salted = [SamplingParams(max_tokens=1, cache_salt=salt) for salt in "ab"]
    assert [result.cached_tokens for result in llm.generate([text + QUESTION] * 2, salted)] == [96, 0]


def test_a_reset_forgets_and_changes_no_token(llm):
    text = document(6)
    llm.prefill(text)
    [hit] = llm.generate(text + QUESTION, PARAMS)
    stream = llm.stream(text, SamplingParams(max_tokens=50, ignore_eos=True))
    next(stream)
    with pytest.raises(ValueError, match="a request is open"):
        llm.reset_prefix_cache()
    stream.close()
    llm.reset_prefix_cache()
    [cold] = llm.generate(text + QUESTION, PARAMS)
    assert (hit.cached_tokens, cold.cached_tokens) == (96, 0)
    assert hit.token_ids == cold.token_ids


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ([""], {}, "empty"),
        (["a", {"max_tokens": 1}], {}, "SamplingParams"),
        (["a"], {"reasoning_effort": "none"}, "need a conversation"),
        ([[{"content": "a"}]], {}, "role"),
        ([["a", "b" * 100_000]], {}, "Prompt 1: .*maximum context length"),
    ],
)
def test_bad_input_is_refused(llm, arguments, keywords, message):
    with pytest.raises(ValueError, match=message):
        llm.prefill(*arguments, **keywords)


def test_it_is_refused_with_no_prefix_cache(talking_model):
    with tiny.load(talking_model, prefix_cache=False) as llm, pytest.raises(ValueError, match="prefix_cache=False"):
        llm.prefill("a")
