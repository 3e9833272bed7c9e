"""Who holds which slot of recurrent state."""


class SlotAllocator:
    """A slot is handed out as it was left. A history of length 0 reads it as zeros."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._free = list(reversed(range(count)))

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def used(self) -> int:
        return self.count - self.free

    def take(self) -> int:
        return self._free.pop()

    def release(self, slot: int) -> None:
        self._free.append(slot)
