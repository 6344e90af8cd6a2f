"""Counting the steps that were skipped because their gradient was not finite."""

from torch import Tensor


class SkippedSteps:
    """Whether a step was applied may be a tensor on the GPU. Reading it is a host sync, so that is put off."""

    def __init__(self, total: int = 0, consecutive: int = 0) -> None:
        self._total = total
        self._consecutive = consecutive
        self._unread: list[Tensor | bool] = []

    def add(self, was_applied: Tensor | bool) -> None:
        self._unread.append(was_applied)

    @property
    def total(self) -> int:
        self._read()
        return self._total

    @property
    def consecutive(self) -> int:
        """How many of the latest steps were skipped in a row."""
        self._read()
        return self._consecutive

    def consecutive_at_least(self, limit: int) -> bool:
        """It causes a host sync only if the unread steps could reach the limit."""
        return self._consecutive + len(self._unread) >= limit and self.consecutive >= limit

    def _read(self) -> None:
        for was_applied in self._unread:
            if was_applied:
                self._consecutive = 0
            else:
                self._total += 1
                self._consecutive += 1
        self._unread.clear()
