"""A released attribute whose value now lives elsewhere."""

from operator import attrgetter
from typing import Any


def alias(path: str) -> Any:
    """A property that reads and writes the attribute at a dotted path from `self`."""
    owner, _, name = path.rpartition(".")

    def set_value(self: object, value: object) -> None:
        setattr(attrgetter(owner)(self) if owner else self, name, value)

    return property(attrgetter(path), set_value)
