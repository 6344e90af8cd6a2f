"""Ending all ranks early, with one message and one exit status, whichever rank met the cause.

A launcher kills the other ranks as soon as one exits, and a rank that waits in a collective hears nothing. So the
cause goes to the rendezvous store as an alarm, a thread in each rank watches for it, and none leaves before all know.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from zeroloop.config import UserError, messages
from zeroloop.distributed.context import Ranks
from zeroloop.run.status import EXIT_STATUS, OUT_OF_MEMORY, REFUSED, RUNNING, STOPPED, Status

WAIT_SECONDS = 10.0
NO_MEMORY = ("CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "DefaultCPUAllocator: can't allocate memory")
MEMORY_CURE = (
    "Memory is bounded by micro_batch_tokens, not by the per-device batch size. Lower micro_batch_tokens or "
    "cutoff_len, set max_memory_gib below what is free so that `auto` leaves more room, set gradient_checkpointing "
    "to true or quantization_bit to 4, or choose a higher ZeRO stage, such as --deepspeed ds_configs/zero3.json."
)
NON_FINITE_CURE = (
    "The checkpoints are as they were. Go on from an earlier one with resume_from_checkpoint and a lower "
    "learning_rate, or with bf16 or fp32 in the place of fp16."
)


class Interrupted(BaseException):
    """A stop signal came while there was nothing to save."""


def explain(error: BaseException) -> tuple[str, str] | None:
    """The state and message that an exception ends the run with, or None for a crash."""
    text = str(error)
    if isinstance(error, UserError):
        return REFUSED, text
    if isinstance(error, Interrupted):
        return STOPPED, "Stopped before the first step."
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in text for sign in NO_MEMORY):
        wanted = "".join(f" ({part})" for part in text.split(". ") if part.startswith("Tried to allocate"))
        return OUT_OF_MEMORY, f"Out of memory{wanted}. {MEMORY_CURE}"
    if "loss scale already at minimum" in text:  # DeepSpeed raises a bare Exception
        return REFUSED, f"The gradients are not finite even at fp16's lowest loss scale. {NON_FINITE_CURE}"
    return None


class Ending:
    def __init__(self, ranks: Ranks, record: Callable[[str, str], None]) -> None:
        self.ranks, self.record = ranks, record
        self.leaving = threading.Lock()  # taken for good, by the main thread or the watcher, whichever is first
        self.dismissed = threading.Event()
        self.watcher = threading.Thread(target=self.watch, daemon=True)

    def watch(self) -> None:
        with suppress(dist.DistError):  # the first rank has died, which is the supervisor's business
            while not self.dismissed.wait(1):
                # The second wait lets the main thread come by itself, and unwind in good order.
                if self.ranks.store.check(["alarm"]) and not self.dismissed.wait(1):
                    os._exit(self.leave(RUNNING, ""))

    def dismiss(self) -> None:
        self.dismissed.set()
        if self.watcher.is_alive():
            self.watcher.join(2 * WAIT_SECONDS)

    def leave(self, state: str, message: str) -> int:
        """Say why, once a node, record it, wait for the others to do the same, and return the exit status."""
        self.leaving.acquire()
        ranks, speak, everyone = self.ranks, True, self.ranks.count == 1
        if ranks.store is not None:
            with suppress(dist.DistError):
                state, message = ranks.raise_alarm(state, message)
                speak = ranks.store.add(f"spoke/{ranks.node}", 1) == 1
                everyone = state == STOPPED and self.wait_for_all("heard")
        if state == STOPPED and not everyone:  # a launcher signals the survivors of a crash, which is no stop
            self.record(RUNNING, "Another rank has died.")
            return 1
        if state == STOPPED:
            messages.print_rank0(message)
        elif speak:
            messages.print_error(message)
        self.record(state, message)
        if ranks.store is not None:
            with suppress(dist.DistError):
                if self.wait_for_all("told"):
                    self.wait_for_all("gone", wait=ranks.rank == 0)  # the store lives in the first rank
        return EXIT_STATUS[state]

    def wait_for_all(self, key: str, wait: bool = True) -> bool:
        deadline, arrived = time.monotonic() + WAIT_SECONDS, self.ranks.store.add(key, 1)
        while wait and arrived < self.ranks.count and time.monotonic() < deadline:
            time.sleep(0.01)
            arrived = self.ranks.store.add(key, 0)
        return arrived == self.ranks.count


def refuse_before_joining(message: str) -> None:
    """Report a mistake in the settings, which the ranks of another node may not have met."""
    ranks = Ranks()
    status, first = Status(ranks.local_rank == 0), ranks.local_rank == 0
    if first:  # at once, since the other nodes may not even have been started
        messages.print_error(message)
        status.end(REFUSED, message)
    with suppress(UserError, dist.DistError):
        ranks.meet(message, timedelta(minutes=2), spoke=first)
    if ranks.store is not None:
        named = message if all(member["problem"] for member in ranks.members) else None
        Ending(ranks, status.end).leave(REFUSED, named or f"On {ranks.name(ranks.rank)}: {message}")
