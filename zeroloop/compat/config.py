"""The released names of `zeroloop.config` that have since been renamed."""

import sys
from contextlib import AbstractContextManager

from zeroloop.config.messages import exit_on_user_error, print_error_on_local_rank0
from zeroloop.config.messages import print_rank0 as say

__all__ = ["plain_errors", "say"]


def plain_errors() -> AbstractContextManager[None]:
    return exit_on_user_error(report)


def report(message: str) -> None:
    """A program that has imported `Run` has ranks, which must be told."""
    if "zeroloop.compat.run" in sys.modules:
        from zeroloop.run.lifecycle import report_before_joining

        report_before_joining(message)
    else:
        print_error_on_local_rank0(message)
