"""Released names, for copies of the 0.1.0 root files. New code imports from `zeroloop.dataset`."""

from zeroloop.compat.rows import *  # noqa: F403
from zeroloop.compat.rows import __all__ as __all__
