"""Ending all ranks early, with one message and one exit status, whichever rank met the cause.

A launcher kills the other ranks as soon as one exits, and a rank that is blocked in a collective cannot be told
anything. So the cause is written to the rendezvous store, a thread in each rank watches for it, and no rank exits
before all have recorded it.
"""

import ctypes
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from torch.distributed import DistError, Store

from zeroloop.config.exit_states import EXIT_STATUS, RUNNING, STOPPED
from zeroloop.config.messages import print_error, print_rank0
from zeroloop.config.redaction import redact
from zeroloop.distributed.context import ABORT_KEY, DistContext
from zeroloop.distributed.lost_rank import CPP_DEBUG_VARIABLES, LOST_RANK, is_lost_rank_error

WAIT_SECONDS = 10.0  # for the other ranks, which may be dead
CPP_LOG_LEVEL_ERROR = 2


class Shutdown:
    def __init__(self, dist: DistContext, record_state: Callable[[str, str], None]) -> None:
        """`record_state(state, message)` is called once, just before the rank exits."""
        self.dist = dist
        self.record_state = record_state
        self.aborting = threading.Lock()  # never released: either the main thread aborts or the watcher does
        self.watcher_stopped = threading.Event()
        self.watcher = threading.Thread(target=self.watch, daemon=True)

    def start_watcher(self) -> None:
        if self.dist.world_size > 1:
            silence_cpp_warnings()
            self.watcher.start()

    def stop_watcher(self) -> None:
        self.watcher_stopped.set()
        if self.watcher.is_alive():
            self.watcher.join(2 * WAIT_SECONDS)

    def watch(self) -> None:
        assert self.dist.store is not None
        with suppress(DistError):  # rank 0, which hosts the store, has died; the supervisor deals with that
            while not self.watcher_stopped.wait(1):
                # The second wait gives the main thread time to raise the error itself and unwind normally.
                if self.dist.store.check([ABORT_KEY]) and not self.watcher_stopped.wait(1):
                    os._exit(self.abort(RUNNING, ""))

    def crash(self, error: BaseException) -> int:
        """End all ranks after an exception that is no user error. Only the first rank to meet one prints its traceback.

        Returns the exit status.
        """
        if is_lost_rank_error(error):
            return self.abort(RUNNING, LOST_RANK, wait=False)
        summary = redact(f"{type(error).__name__}: {error}").strip().partition("\n")[0]
        message = f"{summary} (rank {self.dist.rank}, on {socket.gethostname()})"
        is_first = True
        if self.dist.store is not None:
            with suppress(DistError):
                is_first = self.dist.request_abort(RUNNING, message) == (RUNNING, message)
        if is_first:
            print(redact("".join(traceback.format_exception(error))), end="", file=sys.stderr, flush=True)
        return self.abort(RUNNING, message)

    def abort(self, state: str, message: str, wait: bool = True) -> int:
        """Print the cause once on each node, record it, and `wait` for the other ranks. Returns the exit status."""
        self.aborting.acquire()
        store = self.dist.store
        first_on_node = True
        all_alive = self.dist.world_size == 1
        if store is not None:
            with suppress(DistError):
                state, message = self.dist.request_abort(state, message)
                first_on_node = store.add(f"printed/{self.dist.node}", 1) == 1
                all_alive = state == STOPPED and self.store_barrier(store, "alive")

        if state == STOPPED and not all_alive:  # after a crash, launchers signal the surviving ranks: that is no stop
            self.record_state(RUNNING, LOST_RANK)
            return 1
        if state == STOPPED:
            print_rank0(message)
        elif first_on_node:
            print_error(message)
        self.record_state(state, message)

        if self.dist.world_size > 1:
            silence_cpp_output()
        if store is not None and wait:
            with suppress(DistError):
                if self.store_barrier(store, "recorded"):
                    self.store_barrier(store, "leaving", wait=self.dist.rank == 0)  # the store's host leaves last
        return EXIT_STATUS.get(state, 1)

    def store_barrier(self, store: Store, key: str, wait: bool = True) -> bool:
        """Returns whether all ranks arrived in time."""
        deadline = time.monotonic() + WAIT_SECONDS
        arrived = store.add(key, 1)
        while wait and arrived < self.dist.world_size and time.monotonic() < deadline:
            time.sleep(0.01)
            arrived = store.add(key, 0)
        return arrived == self.dist.world_size


def silence_cpp_warnings() -> None:
    """If rank 0 dies, every call to its store warns with a page of C++ frames.

    TORCH_CPP_LOG_LEVEL=ERROR does the same, but torch reads that only as it is imported.
    """
    if os.environ.keys() & CPP_DEBUG_VARIABLES:
        return
    with suppress(OSError, ValueError):  # another build of torch may not export it
        ctypes.c_int.in_dll(ctypes.CDLL("libc10.so"), "FLAGS_caffe2_log_level").value = CPP_LOG_LEVEL_ERROR


def silence_cpp_output() -> None:
    """As the ranks leave one by one, NCCL's and the store's threads would bury the message under their stack traces."""
    if "NCCL_DEBUG" in os.environ:
        return
    sys.stderr.flush()
    python_stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    sys.stderr = python_stderr  # Python's own errors stay visible
