"""Limits on a recipe and on a DeepSpeed config. A real one is a thousand times smaller; past them, parsers stall."""

from zeroloop.config.messages import UserError

MAX_CONFIG_BYTES = 2**20
MAX_DEPTH = 20  # of lists and mappings inside one another
MAX_VALUES = 10_000  # keys and values of a recipe. A YAML alias counts as all that it stands for.


def too_deep(label: str) -> UserError:
    return UserError(f"{label} is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it.")


def check_depth(content: object, label: str) -> None:
    """For parsed JSON. The walk is breadth first, so that deep nesting cannot overflow the stack."""
    level = [content]
    for _ in range(MAX_DEPTH + 1):
        containers = [item.values() for item in level if isinstance(item, dict)]
        lists = [item for item in level if isinstance(item, list)]
        if not containers and not lists:
            return
        level = [item for container in (*containers, *lists) for item in container]
    raise too_deep(label)
