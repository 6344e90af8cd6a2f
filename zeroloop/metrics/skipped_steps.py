"""The count of steps whose gradient was not finite, and which therefore changed no weight."""

from typing import Any


class Skips:
    """Whether a step was applied may be a tensor on the GPU, which is waited for only when the count is needed."""

    def __init__(self, total: int = 0, in_a_row: int = 0) -> None:
        self.total, self.in_a_row = total, in_a_row
        self.unread: list[Any] = []

    def counts(self) -> tuple[int, int]:
        """In all, and in a row up to the latest step."""
        for applied in map(bool, self.unread):
            self.total += not applied
            self.in_a_row = 0 if applied else self.in_a_row + 1
        self.unread.clear()
        return self.total, self.in_a_row

    def reach(self, in_a_row: int) -> bool:
        return self.in_a_row + len(self.unread) >= in_a_row and self.counts()[1] >= in_a_row
