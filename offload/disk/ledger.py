"""How processes learn of each other's files, and of the folder's size, without listing it for each write.

The ledger holds the size at the last count, and then an entry for each file that was written. A count starts it anew,
under a new random generation. It is only a hint: without it, the folder is counted again.
"""

import contextlib
import fcntl
import os
import struct
import threading
from collections.abc import Collection, Iterator

from offload.disk.format import Name, Progress
from offload.disk.tree import MAX_NAME_BYTES, Entry, Tree, open_private

_MAGIC = b"SPECSL01"  # ends with the version
_START = struct.Struct("<8s16sq")  # magic, generation, bytes at the count
_CHANGE = struct.Struct(f"<q{MAX_NAME_BYTES + 1}p{MAX_NAME_BYTES + 1}p")  # bytes gained, fingerprint, key
_SPARE_CHANGES = 10_000


class Ledger:
    """`in` and `forget` never wait. `restart` and `note` are for the holder of `locked`."""

    def __init__(self, tree: Tree) -> None:
        self.used_bytes = 0
        self._tree = tree
        self._path = str(tree.root / "ledger")
        self._names: set[Name] = set()
        self._unusable: set[Name] = set()  # until they are written again
        self._start: bytes | None = None
        self._changes = 0
        self._reading = threading.Lock()
        self._descriptor = -1

    def __contains__(self, name: Name) -> bool:
        return name in self._names and name not in self._unusable

    def forget(self, name: Name) -> None:
        self._unusable.add(name)

    @property
    def needs_count(self) -> bool:
        """It is missing or damaged, or mostly tells of files that were written again."""
        return not self._start or self._changes > 2 * len(self._names) + _SPARE_CHANGES

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Every change to the folder is made under this lock, which the kernel frees when its holder dies."""
        self._tree.make()
        descriptor = open_private(self._path, os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            self._descriptor = descriptor
            yield
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # or a child that was forked meanwhile would keep it
            os.close(descriptor)

    def catch_up(self, progress: Progress) -> None:
        with self._reading:
            start, changes = self._read()
            if start != self._start:
                self._begin(start, list(self._tree.scan(progress)))
            for gained, fingerprint, key in _CHANGE.iter_unpack(changes):
                self._apply(Name(fingerprint, key), gained)

    def restart(self, entries: Collection[Entry]) -> None:
        start = _START.pack(_MAGIC, os.urandom(16), sum(entry.size for entry in entries))
        with self._reading:
            self._begin(start, entries)
            os.ftruncate(self._descriptor, _START.size)  # keeps its block, which a full disk would not give back
            os.pwrite(self._descriptor, start, 0)

    def note(self, name: Name, gained: int) -> None:
        """A written file. Only after `catch_up`. It overwrites an entry that a killed writer left half done."""
        with self._reading:
            change = _CHANGE.pack(gained, *name)
            os.pwrite(self._descriptor, change, _START.size + self._changes * _CHANGE.size)
            self._apply(name, gained)

    def _read(self) -> tuple[bytes, bytes]:
        """The start, which is empty if it is not sound, and the whole entries that are news."""
        try:
            with open(self._path, "rb", buffering=0) as file:
                start = file.read(_START.size)
                if start == self._start:
                    file.seek(self._changes * _CHANGE.size, os.SEEK_CUR)
                changes = file.read()
        except OSError:
            return b"", b""
        if len(start) < _START.size or not start.startswith(_MAGIC):
            return b"", b""
        return start, changes[: len(changes) - len(changes) % _CHANGE.size]

    def _begin(self, start: bytes, entries: Collection[Entry]) -> None:
        self._start = start
        self._changes = 0
        self._names = {entry.name for entry in entries}
        self._unusable.intersection_update(self._names)
        self.used_bytes = _START.unpack(start)[2] if start else sum(entry.size for entry in entries)

    def _apply(self, name: Name, gained: int) -> None:
        self._changes += 1
        self.used_bytes += gained
        self._names.add(name)
        self._unusable.discard(name)
