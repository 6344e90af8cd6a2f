"""Reading trainer_log.jsonl back. Nothing here imports torch."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from zeroloop.metrics import LOG

LogLine = dict[str, Any]


def read_log(folder: Path) -> list[LogLine]:
    """The lines of a run's log, without any that a crash has torn."""
    try:
        text = (folder / LOG).read_text(errors="replace")
    except FileNotFoundError:
        return []
    lines = []
    for text_line in text.splitlines():
        with suppress(ValueError):
            line = json.loads(text_line)
            if isinstance(line, dict) and isinstance(line.get("current_steps"), int):
                lines.append(line)
    return lines
