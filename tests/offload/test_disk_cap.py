"""The disk folder's cap, and what eviction takes."""

import errno
import shutil
import threading
from types import SimpleNamespace

import pytest

from offload.disk import DiskFolder, format, space
from offload.disk.inventory import clear
from offload.disk.tree import Tree
from tests.offload.disk_records import OTHER, SIZE, failing, file_of, hits, numbered, put, save, stored, used


def test_eviction_takes_the_least_recently_used_and_leaves_no_orphan(opened, tmp_path):
    records = opened(8 * SIZE)
    put(records, b"a1", b"a2", b"a3", chain=True)
    put(records, b"b1", b"b2", b"b3", chain=True)
    put(records, b"c", b"d")
    records.touch([b"a3"])
    assert hits(records, b"c")
    put(records, b"e")
    assert stored(tmp_path) == {b"a1", b"a2", b"a3", b"b1", b"c", b"d", b"e"}
    assert not save(records, b"b3", parent=b"b2")
    opened(4 * SIZE, OTHER)
    assert stored(tmp_path) == {b"a1", b"c", b"e"}


def test_a_chain_longer_than_the_cap_keeps_its_start(opened, tmp_path, caplog):
    records = opened(4 * SIZE)
    put(records, b"old")
    put(records, *numbered(8), chain=True)
    assert stored(tmp_path) == set(numbered(4))
    assert ["Raise disk_kv_bytes" in message for message in caplog.messages] == [True]
    put(records, b"new")
    assert hits(records, b"new")


def test_the_default_cap_leaves_a_margin_and_gives_way(opened, tmp_path, monkeypatch):
    disk = SimpleNamespace(total=100 * SIZE, free=60 * SIZE)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    assert opened().folder.counters().max_bytes == 30 * SIZE
    disk.free = 13 * SIZE
    records = opened()
    assert records.folder.counters().max_bytes == 3 * SIZE
    put(records, b"a", b"b")
    disk.free = 0
    put(records, b"c")
    assert stored(tmp_path) == set()


def test_a_record_that_found_no_room_is_saved_once_there_is_some(opened, monkeypatch):
    records = opened(timeout=0.3)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=100 * SIZE, free=0))
        put(records, b"a")
    assert not records.contains(b"a")
    threading.Event().wait(0.3)
    put(records, b"a")
    assert hits(records, b"a")


def test_eviction_skips_what_it_cannot_delete(opened, tmp_path, monkeypatch, caplog):
    records = opened(3 * SIZE)
    delete = Tree.delete
    monkeypatch.setattr(Tree, "delete", lambda *args: (failing(errno.EPERM) if args[1].key == b"a" else delete)(*args))
    put(records, b"a", *numbered(6))
    assert {b"a", b"\5"} <= stored(tmp_path) and used(tmp_path) <= 3 * SIZE
    assert ["cannot be evicted" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("empty", [clear, lambda path: DiskFolder(path, 1).close()], ids=["clear", "evict"])
def test_only_our_files_are_deleted(opened, tmp_path, empty):
    put(opened(), b"a")
    ours = file_of(tmp_path, b"a")
    elsewhere = tmp_path / "elsewhere" / "61" / "61.kv"
    elsewhere.parent.mkdir(parents=True)
    theirs = [elsewhere, tmp_path / "61.kv", ours.with_name("notes.kv"), ours.with_suffix(".bak")]
    for path in theirs:
        path.write_text("mine")
    links = [ours.with_name("6162.kv"), tmp_path / "specstream-kv" / OTHER.hex()]
    links[0].symlink_to(elsewhere)
    links[1].symlink_to(tmp_path / "elsewhere")
    empty(tmp_path)
    assert not ours.exists() and all(path.exists() for path in theirs + links)


@pytest.mark.parametrize("cap", [20, 200])
def test_the_work_for_a_write_does_not_grow_with_the_folder(opened, monkeypatch, cap):
    visits = []
    scan = Tree.scan
    monkeypatch.setattr(Tree, "scan", lambda *args: (visits.append(entry) or entry for entry in scan(*args)))
    monkeypatch.setattr(space, "read_header", lambda path: visits.append(path) or format.read_header(path))
    records = opened(cap * SIZE)
    put(records, *numbered(cap, b"a"), *numbered(cap, b"b"))
    assert records.folder.counters().evictions > cap / 2
    assert len(visits) < 30 * cap
