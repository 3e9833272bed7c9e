"""Replacing a converted checkpoint removes only what a conversion wrote."""

import errno
import os
import shutil

import pytest

from checkpoints_convert import CheckpointError, convert, open_checkpoint
from tests import tiny
from tests.checkpoints_convert.folders import DATA, TINY, assert_same_weights
from tests.tiny import edit_json

OWN_FILES = ["results.jsonl", ".git/HEAD", "streams/weights/d", "weights/notes.txt", "weights/layer_001/notes.txt"]


@pytest.fixture
def output(tmp_path):
    """What the first release wrote, with a user's files in it."""
    folder = shutil.copytree(DATA / "converted_v1", tmp_path / "out")
    for name in OWN_FILES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


def assert_kept(output):
    assert [(output / name).read_text() for name in OWN_FILES] == OWN_FILES


@pytest.mark.parametrize("links", [True, False])
def test_other_files_are_kept(output, monkeypatch, links):
    def no_link(source, target):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not links:
        monkeypatch.setattr(os, "link", no_link)
    (output / "empty").mkdir(mode=0o700)
    (output / "link").symlink_to("nowhere")
    convert(
        TINY / "llama", output, overwrite=True, progress=lambda done, total: (output / "late").write_text(str(done))
    )
    assert_kept(output)
    assert (output / "empty").stat().st_mode & 0o777 == 0o700
    assert os.readlink(output / "link") == "nowhere"
    assert (output / "late").read_text() == "4"
    assert not (output / "weights/head").exists()
    assert_same_weights(open_checkpoint(output), open_checkpoint(TINY / "llama"))
    assert list(output.parent.iterdir()) == [output]


def test_the_old_models_side_files_go_and_a_users_are_never_lost(tmp_path):
    source = tiny.variant(tmp_path / "source", of="llama")
    edit_json(source / "generation_config.json", top_k=3)
    output = convert(source, tmp_path / "out")
    (template := output / "chat_template.jinja").write_text("mine")
    with pytest.raises(CheckpointError, match=r"holds chat_template\.jinja, which may be your own"):
        convert(TINY / "llama", output, overwrite=True)
    template.rename(tmp_path / template.name)
    assert open_checkpoint(convert(TINY / "llama", output, overwrite=True)).sampling_defaults == {}


def test_side_files_that_the_first_release_did_not_list_are_moved_aside(output, tmp_path):
    source = tiny.variant(tmp_path / "source", of="llama")
    for name in ("chat_template.jinja", "merges.txt"):
        (source / name).write_text("new")
    earlier = {"chat_template.jinja": "mine", "tokenizer.json": "old"}
    for name, text in (earlier | {"merges.txt": "new"}).items():
        (output / name).write_text(text)
    convert(source, output, overwrite=True)
    assert {path.name: path.read_text() for path in (output / "replaced").iterdir()} == earlier
    assert (output / "chat_template.jinja").read_text() == "new"
    assert not (output / "tokenizer.json").exists()


def test_under_a_damaged_manifest_nothing_is_replaced(output):
    (output / "specstream.json").write_text("mine")
    with pytest.raises(CheckpointError, match="damaged"):
        convert(TINY / "llama", output, overwrite=True)
    assert (output / "specstream.json").read_text() == "mine"


def test_a_swap_that_was_killed_halfway_is_undone(output):
    workspace = output.with_name(".out.partial")
    (workspace / "new").mkdir(parents=True)
    output.rename(workspace / "old")
    with pytest.raises(CheckpointError, match="already holds a checkpoint"):
        convert(TINY / "llama", output)
    assert_kept(output)
    assert open_checkpoint(output).config.family == "qwen3_moe"
