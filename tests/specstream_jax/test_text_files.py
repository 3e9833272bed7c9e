import pytest

from specstream_jax.core.text_files import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["Привет\r\nb\rc\n", ""])
def test_a_byte_order_mark_names_the_encoding(tmp_path, encoding, text):
    (tmp_path / "file").write_bytes(f"\ufeff{text}".encode(encoding))
    assert read_text(tmp_path / "file") == (text and "Привет\nb\nc\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"Report\n" + "Sum up\r\n".encode("utf-16-le"), "line 2: this holds NUL"),  # PowerShell's >>
        ("Привет, мир".encode("utf-16-le"), "line 1: this holds NUL"),
        ("Hi".encode("utf-16-be"), "line 1: this holds NUL"),
        (b"a\0bc", "line 1: this holds NUL"),
        ("a\ncafé".encode("cp1252"), "line 2: this is not UTF-8"),
        ("Hi".encode("utf-16")[:-1], "not text in a known encoding"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path / "file")
