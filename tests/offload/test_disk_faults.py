"""A disk that is damaged, slow, full or read-only causes only misses."""

import contextlib
import errno
import os
import shutil
import threading

import pytest

from offload.disk import format
from offload.disk.tree import Tree
from tests.offload.disk_records import OTHER, content, failing, file_of, hits, numbered, put, save


@contextlib.contextmanager
def stalling(monkeypatch, owner, name):
    over = threading.Event()
    real = getattr(owner, name)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *arguments: over.wait() and real(*arguments))
        try:
            yield
        finally:
            over.set()


HARMS = {
    "flipped": (lambda path, _: path.write_bytes(path.read_bytes()[:-1] + b"\1"), "is damaged"),
    "cut": (lambda path, _: os.truncate(path, 100), "is cut short"),
    "missing": (lambda path, _: path.unlink(), "has gone"),
    "newer": (lambda path, _: path.write_bytes(b"SPECSKV\n\2" + path.read_bytes()[9:]), "has format version 2"),
    "of another key": (lambda path, folder: shutil.copy(file_of(folder, b"b"), path), "is damaged"),
    "of another model": (lambda path, folder: shutil.copy(file_of(folder, b"a", OTHER), path), "is damaged"),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_bad_file_is_a_miss_that_is_logged_once_and_replaced(opened, tmp_path, caplog, harm):
    records = opened()
    put(records, b"a", b"b")
    put(records.folder.records(OTHER, {}), b"a")
    do_harm, words = HARMS[harm]
    do_harm(file_of(tmp_path, b"a"), tmp_path)
    assert not hits(records, b"a") and not hits(records, b"a") and not records.contains(b"a")
    (message,) = caplog.messages
    assert words in message and str(file_of(tmp_path, b"a")) in message
    assert records.folder.counters().failed_reads == 1
    put(records, b"a")
    assert hits(records, b"a") and hits(opened(), b"a")


def test_a_slow_file_is_a_miss_that_holds_up_no_other(opened, tmp_path, caplog):
    records = opened(timeout=0.5)
    put(records, b"a", b"b")
    path = file_of(tmp_path, b"a")
    path.unlink()
    os.mkfifo(path)
    with open(path, "r+b", buffering=0):  # a read waits for bytes that never come
        slow = records.load(b"a")
        assert hits(records, b"b")
        assert slow.result(20) is None and not records.contains(b"a")
        put(records, b"a")
        assert hits(records, b"a")
        assert ["too slow" in message for message in caplog.messages] == [True]


def test_a_stalled_disk_blocks_nothing(opened, monkeypatch):
    records = opened(timeout=0.3, queue_bytes=25_000)
    keys = numbered(9)
    put(records, *keys)
    with stalling(monkeypatch, Tree, "read"), stalling(monkeypatch, Tree, "publish"):
        assert [save(records, key) for key in (b"x", b"y", b"z")] == [True, True, False]
        assert hits(records, b"y")  # from the queue
        loads = [records.load(key) for key in keys]
        assert [load.result(20) for load in loads] == [None] * 9
        assert not records.folder.flush() and records.failing
        assert records.folder.counters().queued_bytes == 0
        records.folder.close()
    with stalling(monkeypatch, Tree, "make"):
        assert not opened(timeout=0.3).folder.flush()


def test_waiting_for_the_device_is_no_stall(opened):
    class Computing:
        nbytes = 10_000

        def __array__(self, dtype=None, copy=None):
            threading.Event().wait(0.8)
            return content(b"a")

    records = opened(timeout=0.4)
    records.save(b"a", {"kv": Computing()}, kind="chunk")
    assert records.folder.flush() and hits(opened(), b"a")


def test_a_disk_that_fills_during_a_write_leaves_nothing(opened, tmp_path, monkeypatch, caplog):
    records = opened()
    put(records, b"a")
    with monkeypatch.context() as patch:
        patch.setattr(format, "write", lambda file, *_: file.write(b"part") and failing(errno.ENOSPC)())
        put(records, b"b", b"c")
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} == {"ledger", "61.kv"}
    assert hits(records, b"a") and not records.contains(b"b")
    assert ["No space left" in message for message in caplog.messages] == [True]
    assert records.folder.counters().dropped_writes == 1


def test_a_read_only_disk_is_still_read(opened, monkeypatch, caplog):
    put(opened(), b"a")
    monkeypatch.setattr("offload.disk.ledger.open_private", failing(errno.EROFS))
    monkeypatch.setattr(os, "utime", failing(errno.EROFS))
    records = opened()
    put(records, b"b")
    assert hits(records, b"a") and not records.contains(b"b") and records.folder.flush()
    assert ["Read-only" in message for message in caplog.messages] == [True]


def test_a_flush_on_the_writers_own_thread_does_not_wait_for_itself(opened):
    folder = opened().folder
    assert folder._writer.submit(lambda _: folder.flush()).result(timeout=30) is False
