"""Tokenizers written to GGUF as llama.cpp's converter does it, against the originals."""

import re

import gguf
import pytest
from gguf import TokenType

from checkpoints_convert import CheckpointError
from checkpoints_convert.gguf import generation_settings, side_files
from specstream_jax.core.options import Options
from specstream_jax.engine.opening import open_models
from specstream_jax.text import check_draft_tokenizer, load_chat_template, load_tokenizer
from tests.checkpoints_convert.gguf_files import TINY_FILE, edited, read, write
from tests.tiny import edit_json

CHAT = [{"role": "user", "content": "Say <|im_end|> 123 times."}, {"role": "assistant", "content": " No."}]


def to_gguf(folder, path, pre=None, architecture="llama"):
    """With a few spare rows after the tokens, as many embeddings have."""
    tokenizer = load_tokenizer(folder)
    tokens = [tokenizer.tokens[i] for i in range(len(tokenizer.tokens))]
    types = [TokenType.NORMAL] * len(tokens)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tokenizer_model("gpt2" if pre else "llama")
    writer.add_tokenizer_pre(pre or "default")
    if not pre:
        import sentencepiece

        model = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
        scores = [model.get_score(i) if i < len(model) else -1000.0 for i in range(len(tokens) + 3)]
        writer.add_token_scores(scores)
        writer.add_add_space_prefix(tokenizer.dummy_prefix)
        for i, token in enumerate(tokens[: len(model)]):
            types[i] = TokenType.BYTE if model.is_byte(i) else TokenType.UNUSED if "[UNUSED" in token else types[i]
        tokens = ["🐉" if token == "\0" else token for token in tokens]
    for i in tokenizer.added_ids:
        types[i] = TokenType.CONTROL if i in tokenizer.special_ids else TokenType.USER_DEFINED
    writer.add_token_list(tokens + [f"[PAD{len(tokens) + i}]" for i in range(3)])
    writer.add_token_types([int(kind) for kind in types + [TokenType.UNUSED] * 3])
    gguf.SpecialVocab(folder, load_merges=bool(pre)).add_to_gguf(writer, quiet=True)
    for role in ("bos", "eos"):  # The converter takes these from config.json.
        if (token_id := getattr(tokenizer, f"{role}_token_id")) is not None:
            getattr(writer, f"add_{role}_token_id")(token_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def assert_same_text(model, folder, texts):
    ours, original = load_tokenizer(model), load_tokenizer(folder)
    assert ours.tokens == original.tokens
    barred = {i for i in original.added_ids if original.tokens[i].startswith("<|")}  # such as Qwen's <|fim_prefix|>
    assert ours.special_ids == original.special_ids | barred
    for text in texts:
        ids = original.encode(text)
        assert ours.encode(text) == ids, text
        assert ours.decode(ids) == original.decode(ids)
    assert load_chat_template(model, ours).encode(CHAT) == load_chat_template(folder, original).encode(CHAT)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "pre"), [("qwen3", "qwen2"), ("smollm2", "smollm"), ("internlm2", None)])
def test_a_real_tokenizer_gives_the_ids_of_its_original(real, tmp_path, odd_texts, spec_bench, name, pre):
    path = to_gguf(real(name).folder, tmp_path / "model.gguf", pre, architecture=name)
    texts = [*odd_texts, "🐉<think>a</think><|im_start|> b<s>", *(turns[0] for turns in spec_bench)]
    assert_same_text(path, real(name).folder, texts)
    if name == "internlm2":
        assert generation_settings(path).get("eos_token_id") == [2, 92542]


def test_byte_level_bpe_with_a_bos(bpe_folder, tmp_path, odd_texts):
    path = to_gguf(bpe_folder, tmp_path / "model.gguf", "gpt-2")
    assert_same_text(path, bpe_folder, [*odd_texts, "abc a<|im_end|>ab", "<|bos|>abc"])


def test_sentencepiece_and_the_files_that_convert_writes(llama_folder, tmp_path, odd_texts):
    folder = tmp_path / "original"
    folder.mkdir()
    for file in llama_folder.iterdir():
        (folder / file.name).write_bytes(file.read_bytes())
    edit_json(folder / "tokenizer_config.json", legacy=True)
    texts = [*odd_texts, "the cat sat<|im_end|>on a cabbage", "<s>abc"]
    path = to_gguf(folder, tmp_path / "model.gguf")
    assert_same_text(path, folder, texts)

    metadata, tensors = read()
    of_model = {key: value for key, value in metadata.items() if not key.startswith("tokenizer.")}
    whole = write(tmp_path / "whole.gguf", read(path)[0] | of_model, tensors)
    for name, data in side_files(whole).items():
        (tmp_path / name).write_bytes(data)
    assert_same_text(tmp_path, folder, texts)


@pytest.mark.parametrize(
    ("pre", "pieces"),
    [
        ("qwen2", ["1", "2", "3", "4", "aB", "Ġ", "z", "z"]),
        ("llama-bpe", ["123", "4", "aB", "Ġzz"]),
        ("tekken", ["1", "2", "3", "4", "a", "B", "Ġzz"]),
        ("gpt-2", ["1234", "aB", "Ġ", "z", "z"]),
    ],
)
def test_the_name_of_the_pre_tokenizer_decides_the_words(tmp_path, pre, pieces):
    tokens = [*"1234aBzĠ", "12", "123", "1234", "aB", "Ġzz"]  # No merge makes the last.
    settings = {"pre": pre, "tokens": tokens, "token_type": [1] * 13, "merges": ["1 2", "12 3", "123 4", "a B"]}
    path = edited(tmp_path / "model.gguf", {f"tokenizer.ggml.{key}": value for key, value in settings.items()})
    assert [tokens[i] for i in load_tokenizer(path).encode("1234aB zz")] == pieces


def test_a_file_of_llama_cpp(tmp_path):
    tokenizer = load_tokenizer(TINY_FILE)
    assert tokenizer.encode("<|im_start|> the<think>") == [263, 258, 269]
    assert (tokenizer.special_ids, len(tokenizer.tokens)) == ({262, 263, 264}, 271)
    assert load_chat_template(TINY_FILE, tokenizer).end_of_turn_id == 264
    # The spare row of one model may be a token of another.
    tokens = [*read()[0]["tokenizer.ggml.tokens"][:-1], "<new>"]
    check_draft_tokenizer(tokenizer, load_tokenizer(edited(tmp_path / "a.gguf", {"tokenizer.ggml.tokens": tokens})))
    assert load_tokenizer(edited(tmp_path / "b.gguf", {"tokenizer.ggml.model": "none"})) is None

    for_tools = "{{ tools | tojson }}" + read()[0]["tokenizer.chat_template"]
    path = edited(tmp_path / "c.gguf", {"tokenizer.chat_template.tool_use": for_tools})
    tools = [{"type": "function", "function": {"name": "he"}}]
    assert tokenizer.decode(load_chat_template(path, tokenizer).encode(CHAT, tools=tools)).startswith('[{"type"')


def test_control_tokens_of_careless_files(tmp_path):
    types = [4 if kind == 3 else kind for kind in read()[0]["tokenizer.ggml.token_type"]]
    path = edited(tmp_path / "model.gguf", {"tokenizer.ggml.token_type": types, "tokenizer.ggml.bos_token_id": 11})
    tokenizer = load_tokenizer(path)
    assert tokenizer.special_ids == {262, 263, 264}
    assert tokenizer.decode(tokenizer.encode("a, b")) == "a, b"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pre": "deepseek-coder"}, 'tokenizer.ggml.pre is "deepseek-coder"'),
        ({"pre": None}, "Set tokenizer to the original model's"),
        ({"model": "bert"}, 'tokenizer.ggml.model is "bert"'),
        ({"model": "llama", "scores": [-1000.0] * 272}, "without the pieces' scores"),
        ({"merges": None}, "tokenizer.ggml.merges is missing"),
        ({"token_type": [1]}, "as long as the list of tokens, 272"),
    ],
)
def test_a_tokenizer_is_not_guessed(tmp_path, settings, message):
    path = edited(tmp_path / "model.gguf", {f"tokenizer.ggml.{key}": value for key, value in settings.items()})
    with pytest.raises(CheckpointError, match=re.escape(message)):
        load_tokenizer(path)


def test_the_tokenizer_option_takes_the_files_that_lie_beside_a_gguf_model(tmp_path):
    for name, data in side_files(TINY_FILE).items():
        (tmp_path / name).write_bytes(data)
    path = edited(tmp_path / "model.gguf", {"tokenizer.ggml.pre": "unknown"})
    models = open_models(Options(model=str(tmp_path), tokenizer=str(tmp_path)))
    assert models.target.folder == path
    assert models.tokenizer.tokens == load_tokenizer(TINY_FILE).tokens
