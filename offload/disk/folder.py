"""The folder as an engine sees it: nothing here waits for the disk but the start, `flush` and `close`."""

import atexit
import collections
import concurrent.futures
import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from offload.disk.format import Name, Progress, Record, Unusable, encode
from offload.disk.ledger import Ledger
from offload.disk.space import Space, TooLong
from offload.disk.tree import FILE_WORK, MAX_NAME_BYTES, Tree
from offload.disk.workers import Workers

_log = logging.getLogger("specstream")
_READERS = 4
_WATCH_SECONDS = 0.5


class DiskCounters(NamedTuple):
    used_bytes: int = 0  # by all models and processes
    max_bytes: int = 0
    queued_bytes: int = 0
    reads: int = 0
    read_bytes: int = 0
    failed_reads: int = 0
    writes: int = 0
    written_bytes: int = 0
    dropped_writes: int = 0
    evictions: int = 0


class DiskFolder:
    """Raises ValueError for a place that cannot be the user's alone. A disk that fails only causes misses."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        max_bytes: int | None = None,
        *,
        queue_bytes: int = 1 << 30,
        timeout: float = 10.0,
    ) -> None:
        self._tree = Tree(path)
        self._ledger = Ledger(self._tree)
        self._space = Space(self._tree, self._ledger, max_bytes, self._warn)
        self._queue_bytes = queue_bytes
        self._timeout = timeout
        self._lock = threading.RLock()  # never held while the disk is asked
        self._queued: dict[Name, Record] = {}
        self._touched: dict[Name, int] = {}
        self._too_long: dict[Name, float] = {}  # when to try again, since each try lists the folder
        self._counts: collections.Counter[str] = collections.Counter()
        self._warned: set[object] = set()
        self._next_write = 0.0
        self._pid = os.getpid()
        self._closed = threading.Event()
        self._readers = Workers(_READERS, timeout)
        self._writer = Workers(1, timeout)
        self._follower = Workers(1, timeout)
        threading.Thread(target=self._watch, name="specstream-disk", daemon=True).start()
        atexit.register(self.close)
        opening = self._writer.submit(self._open)
        concurrent.futures.wait([opening], timeout)
        if opening.done() and (error := opening.exception()):
            self.close()
            raise error

    def records(self, fingerprint: bytes, description: Mapping[str, Any]) -> "Records":
        return Records(self, fingerprint, description)

    def refresh(self) -> Future[None]:
        """Done when `contains` knows what other processes have published."""
        return self._follower.submit(self._follow)

    def flush(self) -> bool:
        """Waits for the queued writes. False if the disk stalled."""
        if threading.current_thread() in self._writer.threads:  # the garbage collector may close an engine anywhere
            return False
        return bool(self._writer.submit(lambda _: True).result())

    def close(self) -> None:
        if os.getpid() != self._pid:  # a forked child has none of the threads
            return
        try:
            self.flush()
        finally:
            atexit.unregister(self.close)
            self._closed.set()
            for workers in (self._readers, self._writer, self._follower):
                workers.stop()

    def counters(self) -> DiskCounters:
        with self._lock:
            counts = dict(self._counts)
        space = self._space
        return DiskCounters(self._ledger.used_bytes, space.cap, evictions=space.evictions, **counts)

    def contains(self, name: Name) -> bool:
        return self._readers.available and self._holds(name)

    def load(self, name: Name) -> Future[Record | None]:
        if queued := self._queued.get(name):
            return self._readers.submit(lambda _: _on_host(queued))
        if not self.contains(name):
            missed: Future[Record | None] = Future()
            missed.set_result(None)
            return missed
        return self._readers.submit(partial(self._read, name), partial(self._missed, name))

    @property
    def failing(self) -> bool:
        return not self._writer.available or time.monotonic() < self._next_write

    def has_room(self, nbytes: int) -> bool:
        if self.failing:
            return False
        return not self._queued or self._counts["queued_bytes"] + nbytes <= self._queue_bytes

    def save(self, name: Name, record: Record, description: Mapping[str, Any]) -> bool:
        size = _size(record)
        parent = Name(name.fingerprint, record.parent) if record.parent else None
        with self._lock:
            if self._holds(name):
                return True
            if parent and not self._holds(parent):
                return False
            if not self.has_room(size) or time.monotonic() < self._too_long.get(name, 0):
                return False
            self._queued[name] = record
            self._counts["queued_bytes"] += size
            work = partial(self._write, name, parent, record, description)
            self._writer.submit(work, partial(self._dequeue, name, record, 0))
        return True

    def touch(self, names: Iterable[Name]) -> None:
        used = {name: time.time_ns() for name in names if name in self._ledger}
        with self._lock:
            is_first = used and not self._touched
            self._touched.update(used)
            if is_first:
                self._writer.submit(self._write_uses, self._take_uses)

    def _holds(self, name: Name) -> bool:
        return name in self._queued or name in self._ledger

    def _open(self, progress: Progress) -> None:
        progress(0)
        try:
            self._space.enforce(progress)
        except OSError as error:
            self._cannot_write(error)
            self._ledger.catch_up(progress)

    def _follow(self, progress: Progress) -> None:
        progress(0)
        self._ledger.catch_up(progress)

    def _watch(self) -> None:
        following = None
        while not self._closed.wait(min(_WATCH_SECONDS, self._timeout / 4)):
            late = [workers.expire() for workers in (self._readers, self._writer, self._follower)]
            if any(late):
                self._warn("slow", f"{self._tree.root} is stalled or too slow. KV is computed until it answers.")
            if following is None or following.done():
                following = self.refresh()

    def _read(self, name: Name, progress: Progress) -> Record | None:
        progress(0)
        path = self._tree.path(name)
        try:
            record = self._tree.read(name, progress)
        except FileNotFoundError:
            self._warn("missing", f"{path} has gone. Missing KV is computed again.")
        except Unusable as error:
            self._warn(name, f"{path} {error}. Its KV is computed again.")
        except Exception as error:  # whatever it is, the request goes on without the file
            self._warn(name, f"{path} cannot be read ({_reason(error)}). Its KV is computed again.")
        else:
            self._count(reads=1, read_bytes=_size(record))
            self.touch([name])
            return record
        return None

    def _missed(self, name: Name) -> None:
        self._ledger.forget(name)
        self._count(failed_reads=1)

    def _write(
        self, name: Name, parent: Name | None, record: Record, description: Mapping[str, Any], progress: Progress
    ) -> bool:
        written = 0
        try:
            if self._queued.get(name) is record:
                pieces = encode(name, _on_host(record), description)  # waits for the device, which has no deadline
                progress(0)
                written = self._space.write(name, parent, pieces, progress)
        except TooLong:
            now = time.monotonic()
            recent = {other: retry for other, retry in self._too_long.items() if retry > now}
            self._too_long = recent | {name: now + self._timeout}
            self._warn(
                "too long",
                f"A prompt's KV exceeds the {self._space.cap:,} bytes that {self._tree.root} may hold, so its end is "
                "not saved. Raise disk_kv_bytes, or free some of the disk.",
            )
        except Exception as error:  # whatever it is, the requests go on without the file
            self._cannot_write(error)
        self._dequeue(name, record, written)
        return True

    def _dequeue(self, name: Name, record: Record, written: int) -> None:
        with self._lock:
            if self._queued.get(name) is record:
                del self._queued[name]
                self._count(queued_bytes=-_size(record), written_bytes=written)
                self._counts["writes" if written else "dropped_writes"] += 1

    def _take_uses(self) -> dict[Name, int]:
        with self._lock:
            uses = self._touched
            self._touched = {}
        return uses

    def _write_uses(self, progress: Progress) -> bool:
        for name, used_ns in self._take_uses().items():
            progress(FILE_WORK)
            with contextlib.suppress(OSError):  # evicted meanwhile, or on a read-only disk
                os.utime(self._tree.path(name), ns=(used_ns, used_ns))
        return True

    def _cannot_write(self, error: Exception) -> None:
        self._next_write = time.monotonic() + self._timeout
        reason = _reason(error)
        self._warn(reason, f"KV cannot be saved in {self._tree.root} ({reason}). Requests go on without saving it.")

    def _count(self, **counts: int) -> None:
        with self._lock:
            self._counts.update(counts)

    def _warn(self, subject: object, message: str) -> None:
        """Once for each subject."""
        with self._lock:
            known = subject in self._warned
            self._warned.add(subject)
        if not known:
            _log.warning(message)


class Records:
    """One model's records. No method waits for the disk, and any thread may call them."""

    def __init__(self, folder: DiskFolder, fingerprint: bytes, description: Mapping[str, Any]) -> None:
        self.folder = folder
        self._fingerprint = fingerprint
        self._description = dict(description)

    def contains(self, key: bytes) -> bool:
        """On disk or queued. False after a failed load, until it is saved again."""
        return self.folder.contains(self._name(key))

    def load(self, key: bytes) -> Future[Record | None]:
        """None for a miss. A hit counts as a use."""
        return self.folder.load(self._name(key))

    @property
    def failing(self) -> bool:
        """Whether saves are refused for a reason that waiting for the queue would not cure."""
        return self.folder.failing

    def has_room(self, nbytes: int) -> bool:
        """Whether the queue of writes takes this much now. An empty one takes any size."""
        return self.folder.has_room(nbytes)

    def save(
        self,
        key: bytes,
        arrays: Mapping[str, Any],
        *,
        kind: str,
        tokens: int = 0,
        parent: bytes | None = None,
        meta: Mapping[str, Any] | None = None,
    ) -> bool:
        """False if the queue is full, the disk is failing or the parent is absent.

        The arrays may be on a device. They are read later, so they must not change. `parent` is the record without
        which this one is useless, and is never evicted before it.
        """
        record = Record(dict(arrays), kind, int(tokens), parent, dict(meta or {}))
        return self.folder.save(self._name(key), record, self._description)

    def touch(self, keys: Iterable[bytes]) -> None:
        """Marks a use, which counts for the ancestors too."""
        self.folder.touch(map(self._name, keys))

    def _name(self, key: bytes) -> Name:
        name = Name(self._fingerprint, key)
        assert all(0 < len(part) <= MAX_NAME_BYTES for part in name), name
        return name


def _size(record: Record) -> int:
    return sum(array.nbytes for array in record.arrays.values())


def _on_host(record: Record) -> Record:
    return record._replace(arrays={label: np.asarray(array) for label, array in record.arrays.items()})


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
