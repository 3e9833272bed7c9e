import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specstream_jax.text import Speller, Stops, TextStream
from specstream_jax.text.reply import Thinking
from specstream_jax.text.stops import StopString


def streaming(tokenizer, stops=(), thinking=Thinking.OVER):
    return TextStream(Speller(tokenizer), Stops(tokenizer, stops) if stops else None, thinking)


def shown(stream, ids):
    return "".join(map(stream.push, ids)) + stream.flush(), stream.stopped


def test_a_split_character_is_held_until_whole(real):
    stream = streaming(real("qwen3").tokenizer)
    pieces = [stream.push(i) for i in [55336, 76952, 122, 23836, 99491, 105266]]
    assert pieces == ["Swift", " ", "社", "区", "非常", "活跃"]
    assert stream.flush() == ""


def test_an_unfinished_character_ends_as_a_replacement(bpe):
    stream = streaming(bpe)
    assert [stream.push(0xE7), stream.push(0xA4), stream.flush()] == ["", "", "\ufffd"]


@pytest.mark.parametrize("start", range(9))
@pytest.mark.parametrize("length", [2, 5])
def test_a_stop_string_at_any_offset_is_never_shown(bpe, start, length):
    text = "xabc a社区 defghij"
    stream = streaming(bpe, [text[start : start + length]])
    so_far = "".join(stream.push(i) for i in bpe.encode(text))
    assert (so_far, stream.stopped, stream.flush()) == (text[:start], True, "")


def test_a_false_start_is_released_at_once(bpe):
    stream = streaming(bpe, ["aab"])
    assert [stream.push(i) for i in b"aaaxa"] == ["", "", "a", "aax", ""]
    assert (stream.flush(), stream.stopped) == ("a", False)


def test_the_earliest_match_wins(bpe):
    stream = streaming(bpe, ["c", "bc"])
    assert (stream.push(257), stream.stopped) == ("a", True)


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("<|im_start|>", "a\n"),
        ("\n<|im_start|>user", "a"),
        ("<|", "a\n"),
        ("\nuser", "a"),
        ("<|im_start|>system", None),
        ("start", None),
        ("|>user", None),
    ],
)
def test_a_stop_string_may_hold_a_special_token_but_not_begin_inside_one(bpe, stop, text):
    ids = bpe.encode("a\n<|im_start|>user b", add_special_tokens=False)
    assert shown(streaming(bpe, [stop]), ids) == (text or "a\nuser b", bool(text))


@pytest.mark.parametrize(
    ("thinking", "stop", "before", "rest"),
    [
        (Thinking.POSSIBLE, "\n", "\n<think>\na\n</think>\n\nb", "\nc"),
        (Thinking.POSSIBLE, "<", "<think>a</think>b", "<c"),
        (Thinking.POSSIBLE, "<", "", "<b>"),
        (Thinking.POSSIBLE, "th", "<", "thi"),
        (Thinking.POSSIBLE, "\n", "", "\na"),
        (Thinking.POSSIBLE, "\n", "", "\n" * 99),
        (Thinking.OPEN, "a", "a a</think> ", "a"),
        (Thinking.OPEN, "</think>", "a", "</think>b"),
        (Thinking.OPEN, "<|im_start|>", "a", "<|im_start|>b"),
        (Thinking.OVER, "a", "<think>", "a</think>"),
    ],
)
def test_stop_strings_bound_the_answer_and_not_the_thought(bpe, thinking, stop, before, rest):
    ids = bpe.encode(before + rest, add_special_tokens=False)
    assert shown(streaming(bpe, [stop], thinking), ids) == (before, True)


def test_long_stop_strings_that_overlap_the_output_take_linear_work(bpe):
    class Counted(str):
        reads = 0

        def __getitem__(self, index):
            Counted.reads += 1
            return str.__getitem__(self, index)

    stop, text = StopString(Counted("a" * 4095 + "b")), "a" * 10_000 + "c" + "a" * 5000 + "b"
    assert stop.advance(0, text) == (0, len(text) - 4096)
    assert Counted.reads < 4 * len(text)
    # A special token is tried and then passed over, so each may meet the same long match.
    Counted.reads = 0
    assert stop.advance(4095, "<|im_start|>") == (0, None)
    assert Counted.reads < 30


@given(st.text("ab", min_size=1, max_size=9), st.lists(st.text("abc", max_size=12), max_size=8))
def test_a_stop_string_is_found_where_python_finds_it(pattern, pieces):
    stop, matched, text = StopString(pattern), 0, ""
    for piece in pieces:
        matched, start = stop.advance(matched, piece)
        found = (text + piece).find(pattern, max(len(text) - len(pattern) + 1, 0))
        assert start == (None if found < 0 else found - len(text))
        text += piece
        assert matched == max(size for size in range(len(pattern)) if text.endswith(pattern[:size]))


@settings(max_examples=300, derandomize=True, deadline=None)
@given(data=st.data(), stops=st.lists(st.text("ab c社", min_size=1, max_size=4), max_size=3))
def test_streams_what_decode_gives_up_to_the_first_stop(bpe, llama, data, stops):
    tokenizer = data.draw(st.sampled_from([bpe, llama]))
    runs = [tokenizer.encode(text, add_special_tokens=False) for text in ("a", "b", " ", "abc", "社", "<|im_end|>")]
    stray = st.integers(0, 300).map(lambda i: [i])  # Lone bytes and unknown ids too.
    ids = [i for run in data.draw(st.lists(st.sampled_from(runs) | stray, max_size=20)) for i in run]

    stream, so_far, text, matches = streaming(tokenizer, stops), "", "", []
    for count, token_id in enumerate(ids, start=1):
        so_far += stream.push(token_id)
        text = tokenizer.decode(ids[:count])
        matches = [text.index(stop) for stop in stops if stop in text]
        assert stream.stopped == bool(matches)
        if matches:
            break
    assert so_far + stream.flush() == text[: min(matches, default=None)]
