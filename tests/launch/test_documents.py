import contextlib
import io
import os
import re
import shlex
import sys
import threading

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from launch import document_files, documents, terminal
from launch.document_files import read_document
from launch.main import run
from specstream_jax import SamplingParams
from specstream_jax.api import llm_engine
from tests import tiny

FLAGS = ["--dtype=float32", "--chunk_tokens=32", "--host_kv_bytes=0", "--max_num_seqs=1", "--drafter=none"]
SAMPLING = ["--max_tokens=6", "--temperature=0", "--ignore_eos"]
PARAMS = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True)
TEXT = "Sales rose in Orléans.\n\n<|im_end|> {{ 1 }} {0}\tCosts fell."
WRITTEN = f"<document>\n{TEXT}\n<source>report.txt</source>\n</document>\n\n"


class Loaded(Exception):
    pass


@pytest.fixture
def report(tmp_path):
    (tmp_path / "report.txt").write_text(TEXT + "\n")
    return tmp_path / "report.txt"


@pytest.fixture
def no_weights(monkeypatch):
    def build_engine(*_):
        raise Loaded

    monkeypatch.setattr(llm_engine, "build_engine", build_engine)


@pytest.fixture
def prompts(monkeypatch):
    """Of each request that a command runs."""
    seen, stream = [], llm_engine.LLMEngine.stream

    def recording(self, request):
        seen.append(list(request.tokens))
        return stream(self, request)

    monkeypatch.setattr(llm_engine.LLMEngine, "stream", recording)
    return seen


def test_chat_and_generate_share_the_document(talking_model, report, prompts, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"One\n{'x' * 2000}\n/clear\nTwo\n"))
    assert run(["chat", str(talking_model), f"--document={report}", *FLAGS, *SAMPLING]) == 0
    out, err = capsys.readouterr()
    with tiny.load(talking_model, **tiny.ALONE) as llm:
        one, two = (llm.chat([{"role": "user", "content": WRITTEN + each}], PARAMS)[0] for each in ("One", "Two"))
    assert out == f"{one.text}\n{two.text}\n"
    assert re.search("maximum context length.*/clear", err)
    read, _, after_clear = prompts
    assert 2 not in read[:-1], "the document's <|im_end|> stays text"
    assert all(int(cached) >= len(read) - 32 for cached in re.findall(r"in \((\d+) cached", err))
    assert err.count(" cached") == 2

    (tmp_path / "moved").mkdir()
    moved = tmp_path / "moved" / "report.txt"
    moved.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    assert run(["generate", str(talking_model), f"--document={moved}", "--prompt=Two", *FLAGS, *SAMPLING]) == 0
    assert capsys.readouterr().out == f"{two.text}\n"
    assert prompts[3:] == [read, after_clear]


@pytest.mark.parametrize(
    ("repeats", "flags", "remedy"),
    [
        (30, ["--max_context=128"], "--max_context"),
        (500, [], "--rope_scaling"),
        (1500, ["--device_kv_bytes=2MiB"], "_kv_bytes"),
    ],
)
def test_the_flag_that_a_refusal_names_fits_the_document(tmp_path, no_weights, capsys, repeats, flags, remedy):
    positions = 32768 if remedy == "_kv_bytes" else 1024
    model = tiny.add_byte_tokenizer(tiny.variant(tmp_path / "model", max_position_embeddings=positions))
    (tmp_path / "a").write_text("Sales rose." * repeats)
    command = ["generate", str(model), f"--document={tmp_path / 'a'}", "--prompt=Why?", *FLAGS, *flags]
    assert run(command) == 2
    err = capsys.readouterr().err
    assert 0 < int(re.search(r"is ([\d,]+) tokens", err)[1].replace(",", "")) - 11 * repeats < 100
    suggested = shlex.split(re.search(r"Pass (--.*?)(?: or more|, which)", err)[1])
    assert remedy in suggested[0]
    with pytest.raises(Loaded):
        run([*command, *suggested])


def test_a_huge_document_is_estimated_from_its_start(talking_model, tmp_path, no_weights, capsys, monkeypatch):
    monkeypatch.setattr(document_files, "MAX_CHARACTERS", 2**18)
    monkeypatch.setattr(documents, "_ALWAYS_COUNTED", 2**16)
    (tmp_path / "a").write_text("é" * 2_000_000)
    assert run(["chat", str(talking_model), f"--document={tmp_path / 'a'}", *FLAGS]) == 2
    estimate = re.search(r"about ([\d,]+) tokens.*--rope_scaling", capsys.readouterr().err)[1]
    assert int(estimate.replace(",", "")) == pytest.approx(4_000_000, rel=0.02)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(("line_end", "end"), [("\n", ""), ("\r\n", "\r\n\r\n\x1a"), ("\r", "\r")])
def test_a_file_reads_the_same_however_it_was_saved(report, encoding, line_end, end):
    report.write_bytes((TEXT.replace("\n", line_end) + end).encode(encoding))
    assert read_document(str(report)).text == TEXT


def test_a_pipe_is_a_document_too():
    reading, writing = os.pipe()
    os.write(writing, TEXT.encode())
    os.close(writing)
    assert read_document(f"/dev/fd/{reading}")[1:4] == (TEXT, False, True)
    os.close(reading)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("my file.pdf", b"%PDF-1.7\n", "pdftotext -layout 'my file.pdf' 'my file.txt'"),
        ("a.txt", b"%PDF-1.7\n", "pdftotext -layout a.txt a.utf8.txt"),
        ("a.DOCX", b"PK\x03\x04\x14\0", "a Word file, not plain text. Make text of it: pandoc a.DOCX"),
        ("a.doc", b"\xd0\xcf\x11\xe0\xa1\xb1", "--convert-to txt a.doc"),
        ("a.bin", b"\x7fELF\x02\0\0", "export it as plain text"),
        ("a.mp4", b"\0\0\0\x18ftyp", "export it as plain text"),
        ("a.txt", "One\nOrléans".encode("cp1252"), "line 2: this is not UTF-8.*iconv -f cp1252"),
        ("a.txt", b"\f\f\n", "holds no text"),
        (".", None, "is a folder"),
        ("missing", None, "Cannot read missing"),
    ],
)
def test_what_is_no_text_is_refused_before_the_model_is_opened(tmp_path, monkeypatch, capsys, name, content, message):
    monkeypatch.chdir(tmp_path)
    if content:
        (tmp_path / name).write_bytes(content)
    assert run(["chat", "./no-model", f"--document={name}"]) == 2
    assert re.search(message, capsys.readouterr().err)


@pytest.fixture
def keyboard(monkeypatch):
    """A function that types keys and returns the turn that they make."""
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True, raising=False)
    monkeypatch.setattr(terminal, "create_output", lambda **_: DummyOutput())
    with create_pipe_input() as pipe, create_app_session(input=pipe), contextlib.closing(terminal.turns()) as turns:
        deadline = threading.Timer(20, pipe.close)  # a turn that never ends fails, and does not hang
        deadline.start()

        def type_keys(keys):
            pipe.send_text(keys)
            return next(turns, None)

        yield type_keys
        deadline.cancel()


def test_the_terminal_edits_recalls_and_takes_a_paste_as_one_turn(keyboard):
    assert keyboard("Wy?\x1b[D\x1b[Dh\r") == "Why?"
    assert keyboard("\x1b[200~a\r\n\r\n\tb\r\n\x1b[201~Well?\r") == "a\n\n\tb\nWell?"
    assert keyboard("unmarked\n\npaste\n") == "unmarked\n\npaste"
    assert keyboard("one\x1b\rtwo\r") == "one\ntwo"
    assert keyboard("discarded\x03kept\r") == "kept"
    assert keyboard("/clear\rnext\r") == "/clear"
    assert keyboard("") == "next"
    assert keyboard("\x1b[A again\r") == "next again"
    assert keyboard("\x04") is None


def test_ctrl_c_on_an_empty_line_leaves(keyboard):
    with pytest.raises(KeyboardInterrupt):
        keyboard("\x03")
