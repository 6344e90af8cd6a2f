"""Settings, DeepSpeed configs, the memory formula and errors. Nothing here imports torch."""

from zeroloop.config.messages import UserError, notice, plain_errors, require, say
from zeroloop.config.parse import read_settings
from zeroloop.config.settings import Settings, setting

__all__ = ["Settings", "UserError", "notice", "plain_errors", "read_settings", "require", "say", "setting"]
