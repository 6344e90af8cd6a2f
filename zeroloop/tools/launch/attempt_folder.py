"""A private folder for one attempt on one node: the status that the ranks report, and the recipe that they read.

It is in memory where possible, and not in the job's folder. If a full disk froze the status, a healthy run would look
hung.
"""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from zeroloop.config import UserError

MEMORY_FOLDER = Path("/dev/shm")
MIN_FREE_BYTES = 2**16


def make_attempt_folder(job_folder: Path) -> Path:
    parents: list[Path | None] = [MEMORY_FOLDER, None, job_folder]  # None is the system's folder for temporary files
    for parent in parents:
        with suppress(OSError):
            folder = Path(tempfile.mkdtemp(prefix="zeroloop-", dir=parent))
            if not is_full(folder):
                return folder
            folder.rmdir()
    raise UserError(f"There is no room for a status file in {MEMORY_FOLDER}, /tmp or {job_folder}. Make some.")


def is_full(folder: Path) -> bool:
    try:
        return shutil.disk_usage(folder).free < MIN_FREE_BYTES
    except OSError:  # it was deleted, and the ranks make it again with their next status
        return False
