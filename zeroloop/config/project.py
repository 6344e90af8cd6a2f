"""Where the root files, ds_configs/ and recipes/ that ship with zeroloop are."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
SHIPPED_PROJECT = PACKAGE / "project" if (PACKAGE / "project").is_dir() else PACKAGE.parent  # a wheel, or a checkout


def has_fast_package() -> bool:
    """zeroloop/fast/ is optional: everything trains without it."""
    return (PACKAGE / "fast" / "__init__.py").is_file()
