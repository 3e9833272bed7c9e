"""Keeps the folder under its cap, by deleting what was used least recently."""

import errno
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from offload.disk.format import Name, Progress, read_header
from offload.disk.ledger import Ledger
from offload.disk.tree import FILE_WORK, Entry, Tree

_MAX_MARGIN_BYTES = 16 << 30
_EVICT_TO = 0.9  # of the cap, so that the folder is listed once for each tenth that is written


class TooLong(Exception):
    """The record and its ancestors exceed the cap by themselves."""


class Space:
    """All changes to the folder. They wait for the disk and for other processes, and come from one thread."""

    def __init__(self, tree: Tree, ledger: Ledger, max_bytes: int | None, warn: Callable[[str, str], None]) -> None:
        self.cap = max_bytes or 0
        self.evictions = 0
        self._tree = tree
        self._ledger = ledger
        self._max_bytes = max_bytes
        self._warn = warn

    def enforce(self, progress: Progress) -> None:
        with self._ledger.locked():
            self._make_room(0, None, progress)

    def write(self, name: Name, parent: Name | None, pieces: Sequence[np.ndarray], progress: Progress) -> int:
        """Returns the file's size, or 0 if its parent has gone."""
        size = sum(piece.nbytes for piece in pieces)
        with self._ledger.locked():
            self._ledger.catch_up(progress)
            if parent and parent not in self._ledger:
                return 0
            self.cap = _cap(self._tree, self._max_bytes, self._ledger.used_bytes)
            if size > self.cap:
                if self._ledger.used_bytes > self.cap:
                    self._make_room(0, None, progress)
                raise TooLong
            if self._ledger.needs_count or self._ledger.used_bytes + size > self.cap:
                self._make_room(size - self._tree.size(name), parent, progress)
            replaced = self._tree.size(name)
            self._tree.publish(name, pieces, progress)
            self._ledger.note(name, size - replaced)
        return size

    def _make_room(self, size: int, parent: Name | None, progress: Progress) -> None:
        """Counts the folder, and evicts if `size` more bytes do not fit. `parent` and its ancestors stay."""
        self._tree.clear_unfinished()
        entries = {entry.name: entry for entry in self._tree.scan(progress)}
        used = sum(entry.size for entry in entries.values())
        self.cap = _cap(self._tree, self._max_bytes, used)
        if used + size > self.cap:
            parents = self._parents(entries, progress)
            needed = set(_ancestors_first([parent], parents)) if parent else set()
            if size + sum(entries[name].size for name in needed) > self.cap:
                raise TooLong
            newest_first = sorted(entries, key=lambda name: entries[name].used_ns, reverse=True)
            for name in reversed(_ancestors_first(newest_first, parents)):
                if used + size <= self.cap * _EVICT_TO:
                    break
                if name not in needed and self._evict(name):
                    used -= entries.pop(name).size
                progress(FILE_WORK)
        self._ledger.restart(entries.values())
        if used + size > self.cap:
            raise OSError(errno.EDQUOT, "files that cannot be deleted fill disk_kv_bytes")

    def _parents(self, entries: Mapping[Name, Entry], progress: Progress) -> dict[Name, Name | None]:
        parents = {}
        for name in entries:
            key = read_header(self._tree.path(name)).parent
            parents[name] = Name(name.fingerprint, key) if key else None
            progress(FILE_WORK)
        return parents

    def _evict(self, name: Name) -> bool:
        try:
            self._tree.delete(name)
        except OSError as error:
            self._warn("undeletable", f"{self._tree.path(name)} cannot be evicted ({error.strerror}), so it stays.")
            return False
        self.evictions += 1
        return True


def _ancestors_first(names: Iterable[Name], parents: Mapping[Name, Name | None]) -> list[Name]:
    """The names in their order, with each one's ancestors moved ahead of it."""
    ordered: dict[Name, None] = {}
    for name in names:
        chain: dict[Name, None] = {}
        link: Name | None = name
        while link and link in parents and link not in ordered and link not in chain:  # damage could make a loop
            chain[link] = None
            link = parents[link]
        ordered.update(dict.fromkeys(reversed(chain)))
    return list(ordered)


def _cap(tree: Tree, max_bytes: int | None, used: int) -> int:
    """It follows the free space, so the folder gives way as others fill the disk."""
    disk = shutil.disk_usage(next(folder for folder in (tree.root, *tree.root.parents) if folder.exists()))
    room = disk.free + used
    if max_bytes is not None:
        return min(max_bytes, room)
    margin = min(disk.total // 10, _MAX_MARGIN_BYTES)
    return max(0, min(room // 2, room - margin))
