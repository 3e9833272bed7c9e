"""What the cache tells a tier below it."""

from offload.history import History
from offload.state.store import Snapshot


class Watcher:
    """This base class is for a cache with nothing below."""

    keeps_snapshots = False

    def planned(self, history: History, most_tokens: int) -> None:
        """It is to read a prompt, of which a repeat could reuse so many tokens."""

    def grew(self, history: History) -> None:
        """By a page or more, whether computed or reused."""

    def snapshot(self, history: History, snapshot: Snapshot) -> None:
        """At its length, just taken or just used."""

    def closing(self, history: History) -> None:
        """It still holds its KV."""

    def cleared(self) -> None:
        """All KV in memory is gone."""
