"""Who holds which page of the pool."""

from collections import OrderedDict
from collections.abc import Iterable


class PageAllocator:
    """Counts references to pages. A full page that nobody holds can still be found by its key until it is reused."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.references = [0] * count
        self._free = OrderedDict.fromkeys(range(count))  # in the order of reuse
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def used(self) -> int:
        return self.count - self.free

    def take(self, count: int) -> list[int]:
        pages = [self._free.popitem(last=False)[0] for _ in range(count)]
        for page in pages:
            self.references[page] = 1
            if page in self._key_of:
                del self._page_of[self._key_of.pop(page)]
        return pages

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._free.pop(page, None)
            self.references[page] += 1

    def release(self, pages: list[int]) -> None:
        # Last page first: a prefix is of use without its end, but not without its start.
        for page in reversed(pages):
            self.references[page] -= 1
            if not self.references[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._key_of)

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._page_of and page not in self._key_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)
