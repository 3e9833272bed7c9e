"""Replies are the same however a tokenizer spells them. Tokens are handed to the requests, so no model runs."""

import functools
import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core.options import Options
from specstream_jax.core.request import SampledToken
from specstream_jax.engine.opening import open_models
from specstream_jax.protocols.chat import Chat
from specstream_jax.protocols.completions import Completion
from specstream_jax.text.reply import TAGS
from tests import tiny

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
END = "<|im_end|>"
WORDS = [" warm", "\n\nSe", "n.\n<", ">\n\nS"]
CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
TEMPLATE = (
    "{{ '<tool_call>' ~ tools if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content.split('</think>')[-1] }}<|im_end|>{% endfor %}<|im_start|>assistant\n"
)
MARKUP = ["ordinary", "special", "several"]


class Model:
    """With a tokenizer laid out like Llama 2's, which adds a space to a text and takes it off again."""

    def __init__(self, folder, markup):
        pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *(word.replace(" ", "▁") for word in WORDS)]
        self.reference = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True))
        self.reference.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        self.reference.decoder = decoders.Sequence(steps)
        self.reference.add_special_tokens(["<s>", "<|im_start|>", END, *(TAGS if markup == "special" else ())])
        self.reference.add_tokens(list(TAGS) if markup == "ordinary" else [])
        tiny.variant(folder, eos_token_id=self.reference.token_to_id(END))
        self.reference.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END, "chat_template": TEMPLATE}))
        target, _, tokenizer, template = open_models(Options.from_keywords(model=folder))
        self.maker = RequestMaker(target, tokenizer, template, 1024, 1024)

    def ids(self, text):
        """The longest token at each place, or else a byte."""
        data, ids = text.encode(errors="surrogateescape"), []
        tokens = {self.maker.tokenizer.token_bytes(token): token for token in self.maker.tokenizer.tokens}
        while data:
            longest = max(filter(data.startswith, tokens), key=len)
            ids.append(tokens[longest])
            data = data.removeprefix(longest)
        return ids

    def answer(self, kind, text, **body):
        """The choice that the server sends whole, and its events when it streams one token at a time."""
        ids = self.ids(text)
        answers = []
        for stream in (False, True):
            handler = kind({"max_tokens": len(ids), "stream": stream} | body, self.maker, "m")
            handler.prepare()
            (request,) = handler.generation.requests
            deltas = []
            while not request.done:
                token = ids[request.output_length]
                request.extend([SampledToken(token, -request.output_length, [(token, -request.output_length)])])
                if stream or request.done:
                    deltas.append((0, request.take_delta()))
            steps = (handler.generation.read(*each) for each in deltas)
            answers.append([chunk["choices"][0] for step in steps for chunk in handler.events(step)])
        (whole,), events = answers
        return whole, events


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda markup="ordinary": Model(tmp_path_factory.mktemp(markup), markup))


@pytest.mark.parametrize("markup", MARKUP)
def test_thoughts_and_calls_are_found(model, markup):
    text = f"<think>\nA\nB\n</think>\n\nSeven.\n{CALL}{END}"
    whole, events = model(markup).answer(Chat, text, messages=HI, tools=TOOLS, stop="B")
    for messages in ([whole["message"]], [event["delta"] for event in events]):
        assert "".join(message.get("reasoning", "") for message in messages) == "A\nB"
        assert "".join(message.get("content", "") for message in messages) == "Seven."
        calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
        assert calls == [{"name": "f", "arguments": "{}"}]


@pytest.mark.parametrize("markup", MARKUP)
def test_a_reply_in_python_keeps_its_tags_and_the_template_finds_them_again(model, markup):
    maker, text = model(markup).maker, "<think>Hm.</think>Yes."
    request = maker.make(maker.encode_chat(HI), None)
    request.extend(list(map(SampledToken, model(markup).ids(text + END))))
    assert request.result().text == text
    with_thought, without = (
        maker.encode_chat([*HI, {"role": "assistant", "content": each}]) for each in (text, "Yes.")
    )
    assert with_thought == without


@pytest.mark.parametrize("prompt", ["The sea is", "<s>"])
def test_a_completion_is_what_the_tokenizer_adds_to_the_prompt(model, prompt):
    reference = model().reference
    ids = reference.encode(prompt).ids
    expected = reference.decode(ids + model().ids(" warm")).removeprefix(reference.decode(ids))
    whole, events = model().answer(Completion, " warm" + END, prompt=prompt)
    assert whole["text"] == "".join(event["text"] for event in events) == expected
    assert model().answer(Chat, " warm" + END, messages=HI)[0]["message"]["content"] == "warm"


def test_a_completion_of_no_tokens_is_empty(model):
    whole, _ = model().answer(Completion, "a", prompt="a", max_tokens=0)
    assert (whole["text"], whole["finish_reason"]) == ("", "length")


def test_a_token_is_cut_to_its_part_of_the_text(model):
    whole, _ = model().answer(Completion, "é warm\n\nSeven." + END, prompt="a", logprobs=0, stop="Sev")
    assert whole["logprobs"]["tokens"] == ["bytes:\\xc3", "bytes:\\xa9", " warm", "\n\n"]
    assert whole["logprobs"]["token_logprobs"] == [0, -1, -2, -3]
    assert whole["logprobs"]["text_offset"] == [0, 0, 1, 6]


PIECES = [*WORDS, *TAGS, CALL, END, "<s>", "<|im_start|>", "社", "\udce7", "\n", " ", "a"]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join)
STOPS = st.lists(st.sampled_from(["arm", "社", "\nS", "a<s>", "<|im_start|>"]), max_size=2)


@given(st.sampled_from(MARKUP), st.sampled_from(["", "<think>a</think>"]), TEXTS, STOPS)
def test_a_chats_logprobs_join_up_to_its_content(model, markup, thought, text, stop):
    answer = functools.partial(model(markup).answer, Chat, thought + text, messages=HI, tools=TOOLS, stop=stop)
    whole, events = answer(logprobs=True)
    content = whole["message"]["content"] or ""
    assert content == (answer()[0]["message"]["content"] or "")
    entries = whole["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode(errors="replace") == content
    assert [entry for event in events for entry in event["logprobs"]["content"]] == entries
    for event in events:
        assert "".join(entry["token"] for entry in event["logprobs"]["content"]) == event["delta"].get("content", "")


@given(TEXTS, STOPS, st.sampled_from(["a", "<s>"]))
@example(text="\udce7 warm", stop=[], prompt="a")
def test_a_completions_tokens_stand_at_their_offsets(model, text, stop, prompt):
    whole, events = model().answer(Completion, text, prompt=prompt, stop=stop, logprobs=1)
    assert whole["text"] == "".join(event["text"] for event in events)
    assert whole["text"] == model().answer(Completion, text, prompt=prompt, stop=stop)[0]["text"]
    logprobs = whole["logprobs"]
    assert logprobs == {key: [each for event in events for each in event["logprobs"][key]] for key in logprobs}
    for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
        assert token.startswith("bytes:") or whole["text"].startswith(token, offset)
