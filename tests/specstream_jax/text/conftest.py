"""The real tokenizers with transformers' version of each, and small ones that need no files from outside."""

import functools
import io
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from specstream_jax.text import load_chat_template, load_tokenizer

CHATML = (
    "{{ bos_token }}{% for message in messages %}\n"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}\n"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

ODD_TEXTS = [
    "",
    " ",
    "Swift 社区非常活跃，欢迎加入！",
    "ＡＢＣ１２３　全角、繁體字 𠮷野家",
    "👩‍👩‍👧‍👦 🇨🇳 👍🏽❤️🫠",
    "  two\t\ttabs \r\n\r\n\n   and trailing  ",
    "\u00a0no\u2009break\u2028line\u200b\ufeff\x0b\x0c\x85",
    "e\u0301 é ﬁ İ ß Ω \u212b",
    "1234567.89 IT'S they'll \x00\x7f\ufffd",
]


@pytest.fixture(scope="session")
def odd_texts():
    return ODD_TEXTS


@pytest.fixture(scope="session")
def spec_bench(test_data):
    """The turns of each question."""
    with (test_data / "datasets/spec_bench_question.jsonl").open(encoding="utf-8") as lines:
        return [json.loads(line)["turns"] for line in lines]


def _smollm2_folder():
    from huggingface_hub import hf_hub_download

    try:
        paths = [
            hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)
            for name in ("tokenizer.json", "tokenizer_config.json")
        ]
    except OSError as error:
        pytest.skip(f"SmolLM2's tokenizer is neither cached nor within reach: {error}")
    return Path(paths[0]).parent


def _reference(name, folder):
    transformers = pytest.importorskip("transformers")
    if name == "internlm2":
        # Its own class is code in the checkpoint. Like this one, it gives SentencePiece what lies between added tokens.
        from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

        return SentencePieceBackend.from_pretrained(folder, sp_model_kwargs={}, special_tokens_pattern="bos")
    if name == "smollm2":
        # This class keeps to tokenizer.json. AutoTokenizer, since transformers 5, leaves out its split at digits.
        return transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="session")
def real(request):
    """Loads "qwen3", "internlm2" or "smollm2", once each."""

    @functools.cache
    def load(name):
        folder = (
            _smollm2_folder()
            if name == "smollm2"
            else request.getfixturevalue("test_data") / "models/tokenizers" / name
        )
        tokenizer = load_tokenizer(folder)
        return SimpleNamespace(
            folder=folder,
            tokenizer=tokenizer,
            template=load_chat_template(folder, tokenizer),
            reference=functools.cache(lambda: _reference(name, folder)),
        )

    return load


def _write_config(folder, first_added_id, **settings):
    specials = ["<|im_start|>", "<|im_end|>", "<|bos|>"]
    added = {first_added_id + i: {"content": text, "special": True} for i, text in enumerate(specials)}
    config = {"added_tokens_decoder": added, "bos_token": "<|bos|>", "eos_token": "<|im_end|>", "chat_template": CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | settings, indent=1))


def _write_bpe(folder):
    """Ids 0 to 255 are the bytes, 256 to 258 are "ab", "abc" and " a", and 259 to 261 are control tokens."""
    spare = iter(range(0x100, 0x200))
    letters = [chr(b) if chr(b).isprintable() and b != 0x20 else chr(next(spare)) for b in range(256)]
    vocab = {token: i for i, token in enumerate([*letters, "ab", "abc", "Ġa"])}
    (folder / "vocab.json").write_text(json.dumps(vocab))
    (folder / "merges.txt").write_text("#version: 0.2\na b\nab c\nĠ a\n", encoding="utf-8")
    _write_config(folder, 259, tokenizer_class="GPT2Tokenizer", add_bos_token=True)
    return folder


@pytest.fixture
def bpe_folder(tmp_path):
    """A byte-level tokenizer's files, for a test to change."""
    return _write_bpe(tmp_path)


@pytest.fixture(scope="session")
def bpe(tmp_path_factory):
    return load_tokenizer(_write_bpe(tmp_path_factory.mktemp("bpe")))


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    """A SentencePiece model like Llama 2's: with byte fallback and a dummy prefix."""
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["abc cab a bad cabbage", "the cat sat on the mat"]),
        model_writer=model,
        model_type="bpe",
        vocab_size=290,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    folder = tmp_path_factory.mktemp("llama")
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    _write_config(folder, 290, bos_token="<s>", unk_token="<unk>", tokenizer_class="LlamaTokenizer")
    return folder


@pytest.fixture(scope="session")
def llama(llama_folder):
    return load_tokenizer(llama_folder)
