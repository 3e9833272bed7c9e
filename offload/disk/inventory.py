"""What a folder holds for each model, and clearing it. Engines may be using the folder meanwhile."""

import collections
import os
from collections.abc import Collection
from typing import Any, NamedTuple

from offload.disk.format import read_header
from offload.disk.ledger import Ledger
from offload.disk.tree import Entry, Tree, unwatched


class Stored(NamedTuple):
    fingerprint: bytes
    description: dict[str, Any]
    tokens: int
    files: int
    size: int
    last_use: float  # seconds since the epoch


class Cleared(NamedTuple):
    files: int
    size: int
    failures: list[OSError]


def list_models(path: str | os.PathLike[str]) -> list[Stored]:
    """The last used comes first. Nothing is changed."""
    tree = Tree(path)
    tree.check()
    by_model = collections.defaultdict(list)
    for entry in tree.scan(unwatched):
        by_model[entry.name.fingerprint].append(entry)
    models = [_sum_up(tree, entries) for entries in by_model.values()]
    return sorted(models, key=lambda model: model.last_use, reverse=True)


def clear(path: str | os.PathLike[str], fingerprints: Collection[bytes] | None = None) -> Cleared:
    """Deletes these models' files, or all models'."""
    tree = Tree(path)
    if not tree.root.exists():
        return Cleared(0, 0, [])
    ledger = Ledger(tree)
    deleted, failures = [], []
    with ledger.locked():
        tree.clear_unfinished()
        entries = set(tree.scan(unwatched))
        for entry in entries:
            if fingerprints is None or entry.name.fingerprint in fingerprints:
                try:
                    tree.delete(entry.name)
                    deleted.append(entry)
                except OSError as error:
                    failures.append(error)
        ledger.restart(entries.difference(deleted))
    return Cleared(len(deleted), sum(entry.size for entry in deleted), failures)


def _sum_up(tree: Tree, entries: list[Entry]) -> Stored:
    entries = sorted(entries, key=lambda entry: entry.used_ns, reverse=True)
    headers = [read_header(tree.path(entry.name)) for entry in entries]
    return Stored(
        fingerprint=entries[0].name.fingerprint,
        description=next((header.description for header in headers if header.description), {}),
        tokens=sum(header.tokens for header in headers),
        files=len(entries),
        size=sum(entry.size for entry in entries),
        last_use=entries[0].used_ns / 1e9,
    )
