"""One start of train.py, from its first line to its exit status: stop signals, status.json and an orderly exit."""

import json
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from datetime import timedelta
from pathlib import Path
from types import TracebackType
from typing import IO, Any

import torch

from zeroloop.checkpointing.atomic import write_text
from zeroloop.checkpointing.output_folder import OutputFolder
from zeroloop.config import Settings, UserError, exit_on_user_error, print_rank0
from zeroloop.config.exit_states import FINISHED, REFUSED, RUNNING, STOPPED
from zeroloop.config.messages import print_error
from zeroloop.config.parse import split_arguments
from zeroloop.config.verbosity import silence_libraries
from zeroloop.distributed.context import DistContext
from zeroloop.distributed.shutdown import Shutdown
from zeroloop.distributed.signals import StopSignal
from zeroloop.metrics.logger import MetricsLogger
from zeroloop.run import errors
from zeroloop.run.folder import RECORD, lock, restore_recipe
from zeroloop.run.record import Invocation
from zeroloop.run.status import STATUS, STOP, Status
from zeroloop.run.trial import Trial

EARLY_RENDEZVOUS_TIMEOUT = timedelta(minutes=2)


class Lifecycle:
    """Leaving its `with` block ends all ranks alike.

    A user error or running out of memory gives one message and an exit status. Any other exception keeps its traceback.
    """

    def __init__(self, settings: Settings, root: Path, dist: DistContext) -> None:
        """`root` is the folder of train.py."""
        self.dist = dist
        self.invocation = Invocation.capture(settings, root)
        self.folder = OutputFolder(Path(str(settings.output_dir)).expanduser(), dist)
        self.output_dir_was_given = "output_dir" in settings.given
        self.trial = Trial(settings, dist) if settings.dry_run or settings.profile else None
        self.stop_signal = StopSignal()
        self.folder.stop_requested = lambda: self.stop_requested
        self.shutdown = Shutdown(dist, self.record_end)

        # What the exit has to clean up or report. They are set as the run gets under way.
        self.lock: IO[str] | None = None
        self.owns_folder = False
        self.status_to_restore: dict[str, Any] | None = None  # written back if this start is refused
        self.metrics: MetricsLogger | None = None
        self.finished = False
        self.closing_message = ""  # of a run that has finished

    def __enter__(self) -> "Lifecycle":
        self.status = Status(self.dist.local_rank == 0, str(self.folder.path.absolute()))
        self.dist.heartbeat = self.status.update
        silence_libraries()
        return self

    def watch_for_stops(self) -> None:
        """Catch SIGTERM and SIGINT, and other ranks' errors. Call it once the ranks have joined."""
        dist = self.dist
        self.stop_signal.install()
        self.shutdown.start_watcher()
        # The supervisor learns from status.json which processes to signal.
        nodes = {
            node: {
                "host": dist.rank_infos[node]["host"],
                "pids": [dist.rank_infos[rank]["pid"] for rank in dist.ranks_on(node)],
            }
            for node in dist.nodes
        }
        self.status.update(**nodes[dist.node], nodes=list(nodes.values()))

    def take_folder(self) -> None:
        """Make output_dir and lock it, once on each disk, until this process exits."""

        def take_lock() -> None:
            self.lock = lock(self.folder.path)
            (self.folder.path / STOP).unlink(missing_ok=True)

        self.folder.create()
        self.folder.on_writers(take_lock)

    @property
    def stop_requested(self) -> bool:
        """Whether this rank has seen a signal, or the `stop` file. Other ranks may not have."""
        if self.stop_signal.received:
            return True
        return self.dist.local_rank == 0 and (self.folder.path / STOP).exists()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.stop_signal.defer()
        self.shutdown.stop_watcher()
        if self.metrics:
            self.metrics.close(failed=error is not None)
        try:
            if error is None:
                self.exit_normally()
            elif cause := errors.classify(error):
                exit_status = self.shutdown.abort(*cause)
                # With several ranks, this could wait for one that has already gone.
                if self.dist.world_size == 1 and torch.distributed.is_initialized():
                    torch.distributed.destroy_process_group()
                raise SystemExit(exit_status) from None
            elif self.dist.world_size > 1 and isinstance(error, Exception):
                raise SystemExit(self.shutdown.crash(error)) from None
            else:
                self.record_end(RUNNING, f"{type(error).__name__}: {error}")
        finally:
            if self.lock:
                self.lock.close()
            self.stop_signal.uninstall()

    def exit_normally(self) -> None:
        if self.trial:
            message = self.trial.verdict or "Stopped. Nothing was kept."
        elif self.finished:
            message = self.closing_message
        else:
            step = self.status.fields["step"] or 0
            message = f"Stopped at step {step}. To continue, start it again, or: bash launch.sh resume"
        self.record_end(FINISHED if self.finished else STOPPED, message)
        self.dist.barrier()  # every node's status is written before the first rank exits
        if message:
            print_rank0(message)
        torch.distributed.destroy_process_group()

    def record_end(self, state: str, message: str) -> None:
        path = self.folder.path
        with suppress(OSError, UserError):
            if self.trial:
                self.trial.delete_scratch_folder()
            elif self.owns_folder:
                (path / STOP).unlink(missing_ok=True)
            elif state == REFUSED and self.dist.local_rank == 0 and self.output_dir_was_given:
                path.mkdir(parents=True, exist_ok=True)
                if not (path / RECORD).exists():  # so no other run's status is overwritten
                    self.lock = self.lock or lock(path)
                    self.status.paths.append(path / STATUS)
        self.status.end(state, message)
        if state == REFUSED and self.status_to_restore and self.folder.is_writer:
            with suppress(OSError):
                write_text(path / STATUS, json.dumps(self.status_to_restore, indent=1) + "\n")


def restore_saved_recipe(arguments: Sequence[str] | None) -> None:
    """If the command line names a run's own recipe.yaml, and that is damaged, write it again from run.json."""
    recipe, _ = split_arguments(sys.argv[1:] if arguments is None else arguments)
    if recipe:
        restore_recipe(Path(recipe))


def exit_ranks_on_user_error() -> AbstractContextManager[None]:
    """For code that runs before the ranks have joined. A user error gives one message, and exit status 2 on all."""
    return exit_on_user_error(report=report_before_joining)


def report_before_joining(message: str) -> None:
    """The other nodes may not have met this error, and would wait for this one at the rendezvous."""
    dist = DistContext.from_environment()
    first_on_node = dist.local_rank == 0
    status = Status(first_on_node)
    if first_on_node:  # at once, since the other nodes may not even have been started
        print_error(message)
        status.end(REFUSED, message)
    with suppress(UserError, torch.distributed.DistError):
        dist.exchange_rank_infos(message, EARLY_RENDEZVOUS_TIMEOUT, error_printed=first_on_node)
    if dist.store is not None:
        if not all(info["error"] for info in dist.rank_infos):
            message = f"On {dist.node_name(dist.rank)}: {message}"
        Shutdown(dist, status.end).abort(REFUSED, message)
