"""What tokenizer_config.json adds to a tokenizer.json, against transformers."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from specstream_jax.text import load_tokenizer

TEXTS = ["ab", "a <s> b</s>", "a <x> b <y> <z>c<w>", "a <t> b"]
STRIPPING = {"content": "<x>", "lstrip": True, "rstrip": True, "normalized": False, "single_word": False}


def write_tokenizer(folder, template, **settings):
    """Ids 0 to 255 are bytes, 256 is "ab", and 257 to 259 are <s>, </s> and <t>."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.add_tokens(["<t>"])
    if template:
        tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 257), ("</s>", 258)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | settings))


def assert_as_transformers(folder):
    reference = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    tokenizer = load_tokenizer(folder)
    assert tokenizer.vocabulary() == reference.get_vocab()
    assert tokenizer.eos_token_id == reference.eos_token_id
    for text in TEXTS:
        ids = tokenizer.encode(text)
        assert ids == reference(text).input_ids
        assert tokenizer.decode(ids) == reference.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("template", [None, "<s> $A", "$A </s>"])
@pytest.mark.parametrize("adds", [True, False])
def test_only_the_post_processor_adds_bos_and_eos(tmp_path, template, adds):
    write_tokenizer(tmp_path, template, add_bos_token=adds, add_eos_token=adds)
    assert_as_transformers(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"pad_token": "<x>", "eos_token": "<y>", "additional_special_tokens": ["<w>", "<z>", "<x>"]},
        {"extra_special_tokens": ["<z>"], "additional_special_tokens": ["<y>"]},
        {"extra_special_tokens": {"boi_token": "<z>"}, "image_token": "<y>", "additional_special_tokens": ["<x>"]},
        {"pad_token": {"__type": "AddedToken", **STRIPPING}, "unk_token": "ab"},
        {"added_tokens_decoder": {"260": {"content": "<y>"}}, "pad_token": "<x>"},
        {"added_tokens_decoder": {"259": STRIPPING | {"content": "<t>"}}},
        {"added_tokens_decoder": {"259": {"content": "<y>", "special": True}}},
    ],
)
def test_tokens_that_only_the_config_names(tmp_path, settings):
    write_tokenizer(tmp_path, None, **settings)
    assert_as_transformers(tmp_path)


def test_tokens_that_only_the_older_map_names(tmp_path):
    write_tokenizer(tmp_path, None, pad_token="<w>")
    older = {"pad_token": STRIPPING, "eos_token": "<y>", "additional_special_tokens": ["<z>"]}
    (tmp_path / "special_tokens_map.json").write_text(json.dumps(older))
    assert_as_transformers(tmp_path)
