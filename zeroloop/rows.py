"""From files to rows of tokens: readers, row shapes, images, masks, the token cache, and dealing rows to ranks."""

from zeroloop.dataset.cache import prepare
from zeroloop.dataset.chat.tokenizer import Encoder
from zeroloop.dataset.formats import Conversation, recognise
from zeroloop.dataset.packing import ahead, deal, shuffled
from zeroloop.dataset.record import BadRow, Record
from zeroloop.dataset.report import preview_rows, report
from zeroloop.dataset.store import UNTRAINED, Rows
from zeroloop.run.damaged_images import stopping_at_damage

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
