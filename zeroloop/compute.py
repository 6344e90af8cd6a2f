"""Released names, for copies of the 0.1.0 root files. New code imports from `zeroloop.model` and `zeroloop.fast`."""

from zeroloop.compat.compute import *  # noqa: F403
from zeroloop.compat.compute import __all__ as __all__
