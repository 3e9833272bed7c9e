import json
import random
import shutil
import unicodedata

import pytest

from specstream_jax.text import check_draft_tokenizer, load_tokenizer
from tests.tiny import edit_json

REAL = ["qwen3", "internlm2", "smollm2"]
BOS = 261


@pytest.mark.parametrize("name", REAL)
def test_gives_transformers_ids_and_text(real, name, spec_bench, odd_texts):
    tokenizer, reference = real(name).tokenizer, real(name).reference()
    texts = [*odd_texts, "a<|im_end|> b <|im_start|><think>\n", *(turn for turns in spec_bench for turn in turns)]
    for text, expected in zip(texts, reference(texts).input_ids, strict=True):
        assert tokenizer.encode(text) == expected, text
    assert tokenizer.eos_token_id == reference.eos_token_id


@pytest.mark.parametrize("name", ["qwen3", "smollm2"])
def test_decodes_any_ids_as_transformers_does(real, name):
    tokenizer, reference = real(name).tokenizer, real(name).reference()
    size = len(tokenizer.vocabulary())
    ids = random.Random(0).sample(range(size), 20_000) + list(range(300)) + list(range(size - 30, size))
    assert tokenizer.decode(ids) == reference.decode(ids, skip_special_tokens=True)
    assert tokenizer.vocabulary() == reference.get_vocab()


def test_internlm2_decodes_what_it_encodes(real, odd_texts):
    tokenizer = real("internlm2").tokenizer
    assert [tokenizer.decode(tokenizer.encode(text)) for text in odd_texts] == odd_texts
    assert tokenizer.vocabulary()["<|im_end|>"] == 92542
    assert "[UNUSED_TOKEN_145]" not in tokenizer.vocabulary()


def test_a_dummy_prefix_is_handled_as_in_transformers(llama_folder, llama, tmp_path):
    reference = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(llama_folder, add_bos_token=True)
    reference.save_pretrained(tmp_path)
    assert (tmp_path / "tokenizer.json").exists()
    for tokenizer in (llama, load_tokenizer(tmp_path)):
        for text in ("the cat", "abc  社区\n", "<|im_start|>the cat<|im_end|> sat"):
            ids = tokenizer.encode(text)
            assert ids == reference(text).input_ids
            assert tokenizer.decode(ids) == reference.decode(ids, skip_special_tokens=True)


def test_a_legacy_tokenizer_has_a_space_after_each_control_token(llama_folder, llama, tmp_path):
    shutil.copytree(llama_folder, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "tokenizer_config.json", legacy=True)
    assert load_tokenizer(tmp_path).encode("the<|im_end|>cat") == llama.encode("the<|im_end|> cat")


def test_added_tokens_strip_space_and_keep_to_whole_words(llama_folder, llama, tmp_path):
    shutil.copytree(llama_folder, tmp_path, dirs_exist_ok=True)
    added = {
        290: {"content": "<|im_end|>", "special": True, "lstrip": True, "rstrip": True},
        291: {"content": "at", "single_word": True},
    }
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=added)
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("cat \n<|im_end|>  at") == [*llama.encode("cat"), 290, 291]


def test_a_prompt_has_one_bos(bpe):
    assert bpe.encode("abc") == bpe.encode("<|bos|>abc") == [BOS, 257]
    assert bpe.encode("abc", add_special_tokens=False) == [257]


def test_an_internlm2_prompt_has_one_bos(real):
    internlm2 = real("internlm2").tokenizer
    assert internlm2.encode("Hi") == internlm2.encode("<s>Hi") == [1, 13195]


@pytest.fixture
def json_folder(bpe_folder):
    """The small tokenizer as Llama 3 has its own: one file, whose post-processor adds the BOS."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    single = [{"SpecialToken": {"id": "<|bos|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    spec = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<|bos|>": {"id": "<|bos|>", "ids": [BOS], "tokens": ["<|bos|>"]}},
        },
        "model": {"type": "BPE", "vocab": json.loads((bpe_folder / "vocab.json").read_text()), "merges": ["a b"]},
    }
    (bpe_folder / "tokenizer.json").write_text(json.dumps(spec))
    edit_json(bpe_folder / "tokenizer_config.json", add_bos_token=None)
    return bpe_folder


def test_a_post_processor_adds_one_bos_and_saved_truncation_is_ignored(json_folder):
    tokenizer = load_tokenizer(json_folder)
    assert tokenizer.encode("abcde") == tokenizer.encode("<|bos|>abcde") == [BOS, 256, *b"cde"]


def test_an_unknown_decoder_is_refused_by_name(json_folder):
    edit_json(json_folder / "tokenizer.json", decoder={"type": "WordPiece", "prefix": "##", "cleanup": True})
    with pytest.raises(ValueError, match=r"WordPiece.*tokenizer\.json is not supported"):
        load_tokenizer(json_folder)


def test_a_wrong_id_is_reported_without_a_false_position(bpe_folder):
    edit_json(bpe_folder / "vocab.json", ab="n/a")
    with pytest.raises(ValueError, match=r"Cannot read .*vocab\.json: ") as caught:
        load_tokenizer(bpe_folder)
    assert "column" not in str(caught.value)


def test_decoding_skips_special_and_unknown_ids(bpe):
    assert bpe.decode([BOS, 256, 262, 10**6, -1, 260, 99]) == "abc"
    assert [bpe.token_bytes(i) for i in (0xE7, 258, 260, 262)] == [b"\xe7", b" a", b"<|im_end|>", b""]


@pytest.mark.parametrize(("text", "message"), [("a\ud83d", r"lone surrogate, U\+D83D"), (b"a", "not bytes")])
def test_refuses_what_is_not_text(bpe, llama, text, message):
    for tokenizer in (bpe, llama):
        with pytest.raises(ValueError, match=message):
            tokenizer.encode(text)


def test_a_folder_without_tokenizer_files_has_none(tmp_path):
    assert load_tokenizer(tmp_path) is None


def test_reads_the_files_that_came_before_added_tokens_decoder(bpe_folder):
    (bpe_folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2TokenizerFast"}')
    (bpe_folder / "added_tokens.json").write_text('{"<end>": 259, "<é>": 260}', encoding="utf-8")
    (bpe_folder / "special_tokens_map.json").write_text('{"eos_token": {"content": "<end>"}}')
    tokenizer = load_tokenizer(bpe_folder)
    assert tokenizer.encode("<é>ab<end>") == [260, 256, tokenizer.eos_token_id]
    assert tokenizer.decode([260, 256, 259]) == "<é>ab"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_reads_files_as_windows_saves_them(bpe_folder, encoding):
    for path in bpe_folder.iterdir():
        path.write_bytes((path.read_text(encoding="utf-8") + "\n\n").replace("\n", "\r\n").encode(encoding))
    assert load_tokenizer(bpe_folder).encode("abc a<|im_end|>") == [BOS, 257, 258, 260]


@pytest.mark.parametrize("name", ["vocab.json", "merges.txt"])
def test_text_with_nuls_is_refused(bpe_folder, name):
    path = bpe_folder / name
    path.write_bytes(path.read_bytes() + bytes(64))
    with pytest.raises(ValueError, match=name):
        load_tokenizer(bpe_folder)


@pytest.mark.parametrize(
    "name", ["vocab.json", "merges.txt", "tokenizer_config.json", "tokenizer.json", "tokenizer.model"]
)
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) * 2 // 3],
        lambda data: b"",
        lambda data: b"[1]",
        lambda data: b"\x80\xff" * 9,
        lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    ],
    ids=["cut", "empty", "array", "binary", "lfs"],
)
def test_a_damaged_file_is_named(request, bpe_folder, llama_folder, name, damage):
    if name == "tokenizer.json":
        request.getfixturevalue("json_folder")
    if name == "tokenizer.model":
        shutil.copytree(llama_folder, bpe_folder, dirs_exist_ok=True)
    path = bpe_folder / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"Cannot read .*{name}: |{name}.* UTF-8"):
        load_tokenizer(bpe_folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokenizer_class": "BertTokenizer"}, "gives BertTokenizer. Add the model's tokenizer.json"),
        ({"split_special_tokens": True}, "Not supported: split_special_tokens"),
        ({"eos_token": 2}, "tokenizer_config.json: 2 is given as a special token"),
        ({"add_bos_token": "false"}, "add_bos_token is 'false'"),
        ({"added_tokens_decoder": {"259": {}}}, "tokenizer_config.json: it lacks 'content'"),
        ({"added_tokens_decoder": {"300": {"content": "<x>"}}}, "'<x>' is listed with id 300"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(bpe_folder, change, message):
    edit_json(bpe_folder / "tokenizer_config.json", **change)
    with pytest.raises(ValueError, match=message):
        load_tokenizer(bpe_folder)


def test_a_draft_may_have_more_or_fewer_tokens_but_not_other_ones(bpe, bpe_folder):
    path = bpe_folder / "tokenizer_config.json"
    added = json.loads(path.read_text())["added_tokens_decoder"]
    edit_json(path, added_tokens_decoder=added | {"262": {"content": "<extra>"}})
    fine_tune = load_tokenizer(bpe_folder)
    check_draft_tokenizer(bpe, fine_tune)
    check_draft_tokenizer(fine_tune, bpe)

    edit_json(path, added_tokens_decoder=added)
    edit_json(bpe_folder / "vocab.json", ab=257, abc=256)
    same_size = load_tokenizer(bpe_folder)
    assert len(same_size.vocabulary()) == len(bpe.vocabulary())
    with pytest.raises(ValueError, match=r"id 256 is 'abc' in the draft and 'ab' in the target\. Choose a draft_model"):
        check_draft_tokenizer(bpe, same_size)


def test_a_texts_length_is_checked_in_parts_and_only_until_it_is_too_long(talking_model, monkeypatch):
    sizes = []

    def normalize(form, text, real=unicodedata.normalize):
        sizes.append(len(text))
        return real(form, text)

    tokenizer = load_tokenizer(talking_model)
    monkeypatch.setattr(unicodedata, "normalize", normalize)
    with pytest.raises(ValueError, match="maximum context length is 1000"):
        tokenizer.check_length("a" + "\u0301" * 40_000 + "\u0316" * 40_000, 1000)
    assert max(sizes) <= 1024 and sum(sizes) < 40_000


@pytest.mark.parametrize(
    ("settings", "joined"),
    [
        ({"tokenizer_class": "Qwen2Tokenizer"}, False),
        ({"tokenizer_class": "Qwen3_5Tokenizer"}, True),
        ({"tokenizer_class": "Qwen2Tokenizer", "pretokenize_regex": r"[\p{L}\p{M}]+"}, True),
    ],
)
def test_qwen3_5_keeps_a_combining_mark_in_its_word(bpe_folder, settings, joined):
    edit_json(bpe_folder / "vocab.json", **{"xÌ": 259})  # an x, and the first byte of U+0301
    with (bpe_folder / "merges.txt").open("a", encoding="utf-8") as merges:
        merges.write("x Ì\n")
    (bpe_folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assert load_tokenizer(bpe_folder).encode("x\u0301") == ([259, 0x81] if joined else [ord("x"), 0xCC, 0x81])
