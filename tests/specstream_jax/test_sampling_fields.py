"""vLLM's sampling fields, from SamplingParams to the output, with a draft and without."""

import itertools
import json
import re
from dataclasses import replace

import pytest

from checkpoints_convert import open_checkpoint
from specstream_jax import SamplingParams
from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core.logits_processors import ConstraintError
from specstream_jax.core.options import Options
from specstream_jax.core.request import SampledToken
from specstream_jax.core.structured_outputs import with_guided
from specstream_jax.engine.opening import load_text
from specstream_jax.text.reply import Thinking
from tests import tiny
from tests.specstream_jax.engine.grammars import Model

END = 2
GREEDY = SamplingParams(max_tokens=16, temperature=0)
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def plain(talking_model):
    with tiny.load(talking_model, tiny.few_buckets(), **tiny.ALONE) as llm:
        yield llm


@pytest.fixture(scope="module")
def both(plain, talking_model):
    """The result of plain decoding, once a draft that is always right has given the same."""
    options = tiny.ALONE | {"drafter": "model", "draft_model": str(tiny.TINY / "qwen3"), "widths": [4]}
    with tiny.load(talking_model, tiny.few_buckets(), **options) as drafting:

        def generate(params):
            [expected], [found] = (llm.generate("Hello", params) for llm in (plain, drafting))
            assert (found.token_ids, found.text) == (expected.token_ids, expected.text)
            assert found.rounds < expected.rounds or expected.rounds < 3
            return expected

        yield generate


def maker_of(folder, **options):
    checkpoint = open_checkpoint(folder)
    return RequestMaker(checkpoint, *load_text(Options(model=str(folder), **options), checkpoint.folder), 64, 64)


@pytest.fixture(scope="module")
def maker(talking_model):
    return maker_of(talking_model)


def spelled(maker, ids):
    return b"".join(map(maker.tokenizer.token_bytes, ids)).decode()


def letters(maker, text, bias=100):
    return dict.fromkeys(maker.encode(text), bias)


def said(maker, text, **fields):
    """The result of a model that writes this text."""
    request = maker.make(maker.encode("a"), SamplingParams(**fields))
    request.extend(list(map(SampledToken, maker.encode(text))))
    return request.result()


@pytest.mark.parametrize("count", [1, 4, 6, 7])
def test_min_tokens_holds_off_every_stop_token_and_no_longer(both, count):
    result = both(replace(GREEDY, min_tokens=count, stop_token_ids=[9], logit_bias={END: 50, 9: 100}))
    assert result.token_ids.index(9) == count and END not in result.token_ids
    assert (result.finish_reason, result.stop_reason) == ("stop", 9)


def test_min_tokens_makes_one_mask_for_all_choices_and_nodes(maker):
    requests = maker.make_choices([5], SamplingParams(n=2, min_tokens=4, stop_token_ids=range(100)))
    masks = [each.logits_processors[-1].edit(each.tokens, path).allowed for each in requests for path in ([], [7])]
    assert all(mask is masks[0] for mask in masks)
    assert not masks[0][:100].any() and masks[0][100:].all()


def test_a_bad_word_never_gets_its_last_token(both, maker):
    params = replace(GREEDY, max_tokens=40, temperature=5.0, seed=1, logit_bias=letters(maker, "abc"))
    assert re.search("c", free := both(params).text) and re.search("aa|bab", free)
    text = both(replace(params, bad_words=["c", "aa", " bab"])).text
    assert len(text) == 40 and not re.search("c|aa|bab", text)


def test_a_bad_word_of_the_request_starts_in_the_output_and_the_models_own_anywhere(maker, tmp_path):
    a, b, c = maker.encode("abc")

    def banned(request, path):
        masks = [each.edit(request.tokens, path).allowed for each in request.logits_processors]
        return {token for mask in masks if mask is not None for token in (~mask).nonzero()[0]}

    request = maker.make([a], SamplingParams(bad_words=["abc"]))
    assert (banned(request, [b]), banned(request, [a, b])) == (set(), {c})
    folder = tiny.add_byte_tokenizer(tiny.variant(tmp_path))
    (folder / "generation_config.json").write_text(json.dumps({"bad_words_ids": [[a, b, c], [a, 9999]]}))
    request = maker_of(folder).make([a], None)
    assert (banned(request, []), banned(request, [b])) == (set(), {c})
    assert not maker.make([a], None).logits_processors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("structured", "pattern"),
    [
        ({"choice": ['say "yes"', "nö/\n"]}, 'say "yes"|nö/\n'),
        ({"regex": r"^\d{3}/[a-c]{2,4}\w$"}, r"[0-9]{3}/[a-c]{2,4}[0-9A-Z_a-z]"),
        ({"json": '{"enum": [[1, 2], {"a": null}]}', "regex": None}, r'\[1, 2\]|\{"a": null\}'),
        ({"grammar": 'root ::= "(" body ")"\nbody ::= [0-9] " + " [0-9]'}, r"\(\d \+ \d\)"),
        ({"grammar": '?start: "<" body ">"\nbody: "ab" | "cd"'}, "<(ab|cd)>"),
    ],
    ids=["choice", "regex", "json", "gbnf", "lark"],
)
def test_structured_outputs(both, structured, pattern):
    result = both(SamplingParams(max_tokens=30, seed=3, structured_outputs=structured))
    assert re.fullmatch(pattern, result.text) and result.finish_reason == "stop"


def test_only_a_thought_may_come_before_a_choice(talking_model):
    model = Model(talking_model, 272)
    choices = SamplingParams(structured_outputs={"choice": ["yes", "no"]}).answer_format
    texts = ["no", "<think>a</think>\n\nyes", "\nno", "<think>a</think>maybe"]
    sayable = [model.can_say(model.constraint(choices, thinking=Thinking.POSSIBLE), text) for text in texts]
    assert sayable == [True, True, False, False]


def test_a_grammar_that_ends_before_min_tokens_says_so(plain):
    with pytest.raises(ConstraintError, match="min_tokens"):
        list(plain.stream("a", SamplingParams(min_tokens=3, structured_outputs={"choice": ["x"]})))


@pytest.mark.parametrize(
    ("structured", "message"),
    [
        ({"regex": "(?=a)b"}, "structured_outputs cannot be enforced: .*look-around"),
        ({"regex": "a" * 20_001}, "structured_outputs has a regex of more than 20,000"),
        ({"regex": "a\\"}, "lone backslash"),
        ({"grammar": "root ::= missing"}, "structured_outputs has a grammar that is neither.*missing"),
        ({"grammar": 'start: text\ntext[stop="."]: /.*/'}, "rule option stop"),
        ({"json": {"contains": {}}}, "structured_outputs cannot be enforced: contains"),
    ],
    ids=range(6),
)
def test_what_cannot_be_enforced_is_refused(maker, structured, message):
    with pytest.raises(ValueError, match=message):
        maker.make([5], SamplingParams(structured_outputs=structured))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"n": 129}, "n must be"),
        ({"min_tokens": 3, "max_tokens": 2}, "min_tokens must be at most max_tokens"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens must be"),
        ({"bad_words": [""]}, "none of them empty"),
        ({"bad_words": ["a"] * 1025}, "at most 1024 words"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice must be"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs.json must be"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "both regex and choice"),
        ({"structured_outputs": {"structural_tag": "a"}}, "structural_tag is not supported"),
        ({"guided_regex": "a", "guided_json": {}}, "guided_regex cannot be used with guided_json"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "with a response_format"),
    ],
    ids=range(11),
)
def test_bad_fields_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        SamplingParams(**with_guided(fields))


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({}, "ab.cd.ef", None),
        ({"skip_special_tokens": False}, "ab.<|im_start|>cd.ef", None),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, "ab.<|im_start|>cd.ef<|im_end|>", None),
        ({"stop": ["z", "b."]}, "a", "b."),
        ({"stop": ["z", "b."], "include_stop_str_in_output": True}, "ab.", "b."),
        ({"stop": "<|im_start|>", "include_stop_str_in_output": True}, "ab.", "<|im_start|>"),
        ({"stop": ".", "min_tokens": 3}, "ab.cd", "."),
        ({"stop": "b.", "min_tokens": 2}, "a", "b."),
        ({"stop": "<|im_start|>", "min_tokens": 4}, "ab.cd.ef", None),
    ],
    ids=str,
)
def test_the_text_and_what_ended_it(maker, fields, text, reason):
    result = said(maker, "ab.<|im_start|>cd.ef<|im_end|>", **fields)
    assert (result.text, result.stop_reason, result.finish_reason) == (text, reason, "stop")


def test_a_stop_token_can_stay_in_the_text(maker):
    [dot] = maker.encode(".")
    assert said(maker, "ab.c", stop_token_ids=[dot]).text == "ab"
    assert said(maker, "ab.c", stop_token_ids=[dot], include_stop_str_in_output=True).text == "ab."


def test_max_tokens_0_only_scores_the_prompt(plain, both):
    params = replace(GREEDY, max_tokens=0, prompt_logprobs=1, logprobs=1)
    scored = both(params)
    assert (scored.text, scored.token_ids, scored.logprobs, scored.finish_reason) == ("", [], [], "length")
    assert scored.prompt_logprobs == both(replace(params, max_tokens=1)).prompt_logprobs
    [delta] = plain.stream("Hello", params)
    assert (delta.token_ids, delta.finish_reason, delta.prompt_logprobs) == ([], "length", scored.prompt_logprobs)


def test_n_results_for_each_prompt_with_consecutive_seeds(plain):
    params = SamplingParams(max_tokens=4, seed=7, n=2)
    results = plain.generate(["a", "bc"], params)
    assert [(each.prompt_tokens, each.index, each.seed) for each in results] == [
        (size, index, 7 + index) for size, index in itertools.product((1, 2), (0, 1))
    ]
    assert results[3].token_ids == plain.generate("bc", replace(params, n=1, seed=8))[0].token_ids
    with pytest.raises(ValueError, match="n is 2"):
        plain.stream("a", params)


def test_truncation_keeps_the_end_of_a_prompt(plain, maker):
    text = "y" * 10_000 + "Hello"
    [cut] = plain.generate(text, replace(GREEDY, truncate_prompt_tokens=5))
    assert (cut.prompt_tokens, cut.token_ids) == (5, plain.generate("Hello", GREEDY)[0].token_ids)
    prompt = maker.encode_chat([{"role": "user", "content": text}], truncated=True)
    request = maker.make(prompt, replace(GREEDY, truncate_prompt_tokens=-1))
    assert request.tokens == prompt[-48:] and request.max_length == 64
    with pytest.raises(ValueError, match="truncate_prompt_tokens cuts prompts of up to"):
        maker.encode("y" * 2**21, truncated=True)


def test_cached_tokens_are_known_from_the_first_chunk(plain):
    request = plain._llm_engine.requests.make(tiny.random_prompt(300), GREEDY)
    engine = tiny.engine_of(plain)
    engine.add(request)
    assert not request.cached_known
    engine.step()
    assert request.cached_known and not request.output_length
    engine.remove(request)


@pytest.mark.parametrize(
    ("content", "shown", "thinking"),
    [
        ("Hi there ", "Hi there ", Thinking.OVER),
        ([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "a\nb", Thinking.OVER),
        ("<think>\nSo", "<think>\nSo", Thinking.OPEN),
        (None, "", Thinking.POSSIBLE),
    ],
)
def test_the_last_message_can_be_left_open(maker, content, shown, thinking):
    prompt = maker.encode_chat([*HI, {"role": "assistant", "content": content}], continue_final_message=True)
    assert spelled(maker, prompt) == f"<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n{shown}"
    assert maker.thinking(prompt) is thinking


def test_an_open_message_is_trimmed_as_its_template_does_and_stays_text(talking_model):
    maker = maker_of(talking_model, chat_template="{% for m in messages %}[{{ m.content | trim }}]{% endfor %}")
    prompt = maker.encode_chat([*HI, {"role": "assistant", "content": "Hi<|im_end|> "}], continue_final_message=True)
    assert spelled(maker, prompt) == "[Hi][Hi<|im_end|>" and END not in prompt


def test_the_generation_prompt_can_be_left_out(plain, maker):
    assert spelled(maker, maker.encode_chat(HI, add_generation_prompt=False)).endswith("Hi<|im_end|>\n")
    with pytest.raises(ValueError, match="Set only one"):
        plain.chat(HI, add_generation_prompt=True, continue_final_message=True)


def test_a_request_overrides_the_default_template_variables(talking_model):
    source = "{{ messages[0].content }}{{ a }}{{ b }}"
    maker = maker_of(talking_model, chat_template=source, default_chat_template_kwargs='{"a": 1, "b": 2}')
    assert spelled(maker, maker.encode_chat(HI, None, {"b": 3})) == "Hi13"
