"""The released names of `zeroloop.config` that have since been renamed."""

from zeroloop.config.messages import exit_on_user_error as plain_errors
from zeroloop.config.messages import print_rank0 as say

__all__ = ["plain_errors", "say"]
