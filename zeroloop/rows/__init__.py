"""From files to rows of tokens: readers, row shapes, masks, the token cache, and dealing rows to ranks."""

from zeroloop.rows.deal import ahead, deal, shuffled
from zeroloop.rows.store import Rows

__all__ = ["Rows", "ahead", "deal", "shuffled"]
