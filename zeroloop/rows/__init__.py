"""From files to rows of tokens: readers, row shapes, images, masks, the token cache, and dealing rows to ranks."""

from zeroloop.rows.cache import prepare
from zeroloop.rows.deal import ahead, deal, shuffled
from zeroloop.rows.encoder import Encoder
from zeroloop.rows.mishap import stopping_at_damage
from zeroloop.rows.record import BadRow, Record
from zeroloop.rows.report import preview_rows, report
from zeroloop.rows.shapes import Conversation, recognise
from zeroloop.rows.store import UNTRAINED, Rows

__all__ = [
    "UNTRAINED",
    "BadRow",
    "Conversation",
    "Encoder",
    "Record",
    "Rows",
    "ahead",
    "deal",
    "prepare",
    "preview_rows",
    "recognise",
    "report",
    "shuffled",
    "stopping_at_damage",
]
