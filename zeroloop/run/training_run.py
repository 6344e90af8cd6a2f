"""One start of a run, as the root files see it."""

import json
import math
import os
import shutil
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from zeroloop.checkpointing.atomic import fsync, read_json, write_text
from zeroloop.config import UserError, messages, print_rank0
from zeroloop.distributed.context import Ranks, measure_memory, silence_libraries
from zeroloop.distributed.shutdown import NON_FINITE_CURE, Ending, Interrupted, explain, refuse_before_joining
from zeroloop.metrics import monitors
from zeroloop.metrics.logger import Log
from zeroloop.metrics.phases import Phases
from zeroloop.metrics.skipped_steps import Skips
from zeroloop.run import folder, identity
from zeroloop.run.ds_scheduler import Scheduler, check_ds_config
from zeroloop.run.resume_policy import open_folder
from zeroloop.run.status import FIGURES, FINISHED, REFUSED, RUNNING, STATUS, STOP, STOPPED, Status
from zeroloop.run.trial import Trial

T = TypeVar("T")
GO_ON = "To go on, start it again, or: bash launch.sh resume"

# A program that has ranks must tell them of a mistake in its settings, and `config` knows nothing of ranks.
messages.refuse = refuse_before_joining


class Due(NamedTuple):
    evaluate: bool
    save: bool
    stop: bool


class Run:
    """The ranks, the folder, the log and the clock. Every rank calls every method, in the same order."""

    device: torch.device
    local_ranks: int  # on this node
    memory: int  # bytes that one rank may use; the same on all ranks, and after a restart on the same hardware
    total_steps: int
    steps_per_epoch: int
    padded = False  # whether the model pads a micro-batch's rows, which then take more room than their tokens
    total_tokens: int  # roughly, if the last epoch is not whole

    def __init__(self, settings: Any, root: Path) -> None:
        self.settings, self.root, self.folder = settings, Path(root), Path(settings.output_dir).expanduser()
        self.peers = Ranks()
        self.rank, self.ranks = self.peers.rank, self.peers.count
        self.ds_config: dict[str, Any] = {}
        self.state: dict[str, Any] = {}  # yours: the first rank's is saved, and restored on all
        self.finished = False
        self.source: Path | None = None  # resume_from_checkpoint, until the run has a checkpoint of its own
        self.scheduler: Scheduler | None = None  # the DeepSpeed config's, once the run is open
        self.best: dict[str, Any] = {}  # under load_best_model_at_end, the `step` with the lowest eval `loss`
        self.trial = Trial(self) if settings.dry_run or settings.profile else None
        self.step, self.skips = 0, Skips()

        self.asked = identity.values_of(settings)  # before anything is resolved
        self.code = identity.root_files(self.root)  # now, before they can be edited
        self.record: dict[str, Any] = {}
        self.earlier_status: dict[str, Any] | None = None  # put back if this start is refused
        self.keepers: list[int] = []  # for each rank, the rank that looks after the folder on its disk
        self.lock: IO[str] | None = None
        self.journal: Log | None = None
        self.opened = self.evaluates = False
        self.interruptible = True
        self.signalled: float | None = None

    def __enter__(self) -> "Run":
        self.status = Status(self.peers.local_rank == 0, str(self.folder.absolute()))
        self.ending, self.handlers = Ending(self.peers, self.record_end), {}
        try:
            silence_libraries()
            self.device = self.peers.connect()
            self.pid = os.getpid()
            self.handlers = {each: signal.signal(each, self.on_signal) for each in (signal.SIGTERM, signal.SIGINT)}
            if self.ranks > 1:
                self.ending.watcher.start()
            self.look_around()
            self.together(check_ds_config, self.settings)
            self.together(monitors.check_packages, self)
            if self.trial:
                self.folder = self.trial.scratch_folder()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def look_around(self) -> None:
        peers = self.peers
        self.local_ranks = len(peers.on_node(peers.node))
        hardware, free = zip(*self.gather(measure_memory(self.device, self.local_ranks)), strict=True)
        self.hardware, self.memory = list(hardware), min(free)
        nodes = {
            node: {"host": peers.members[node]["host"], "pids": [peers.members[r]["pid"] for r in peers.on_node(node)]}
            for node in peers.nodes()
        }
        self.status.update(**nodes[peers.node], nodes=list(nodes.values()))

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.interruptible = False
        self.ending.dismiss()
        if self.journal:
            self.journal.close(failed=error is not None)
        try:
            if error is None:
                message = "" if self.finished else f"Stopped at step {self.step}. {GO_ON}"
                if self.trial:
                    message = self.trial.verdict or "Stopped. Nothing was kept."
                self.record_end(FINISHED if self.finished else STOPPED, message)
                self.gather(None)  # every node's status is written before the first rank exits
                if message:
                    print_rank0(message)
                dist.destroy_process_group()
            elif cause := explain(error):
                exit_status = self.ending.leave(*cause)
                if self.ranks == 1 and dist.is_initialized():  # with more, it could wait for a rank that has gone
                    dist.destroy_process_group()
                raise SystemExit(exit_status) from None
            else:
                self.record_end(RUNNING, f"{kind.__name__}: {error}")
        finally:
            if self.lock:
                self.lock.close()
            for number, handler in self.handlers.items():
                signal.signal(number, handler)

    def record_end(self, state: str, message: str) -> None:
        with suppress(OSError, UserError):
            if self.trial:
                self.trial.tidy()
            elif self.opened:
                (self.folder / STOP).unlink(missing_ok=True)
            elif state == REFUSED and self.peers.local_rank == 0 and "output_dir" in self.settings.given:
                self.folder.mkdir(parents=True, exist_ok=True)
                if not (self.folder / folder.RECORD).exists():  # no run lives here whose status could be lost
                    self.lock = self.lock or folder.lock(self.folder)
                    self.status.paths.append(self.folder / STATUS)
        self.status.end(state, message)
        if state == REFUSED and self.earlier_status and self.keeps_folder:
            with suppress(OSError):
                write_text(self.folder / STATUS, json.dumps(self.earlier_status, indent=1) + "\n")

    def on_signal(self, number: int, frame: Any) -> None:
        if os.getpid() != self.pid:  # a forked worker, which its pool must be able to end
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        # Terminal and launcher may each pass on one Ctrl-C, so only a later one means "at once".
        if number == signal.SIGINT and self.signalled is not None and time.monotonic() > self.signalled + 2:
            raise KeyboardInterrupt
        self.signalled = self.signalled or time.monotonic()
        if self.interruptible:
            self.interruptible = False
            raise Interrupted

    # Agreement

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return self.peers.gather(value)

    def first(self, value: T) -> T:
        """The first rank's value, on every rank."""
        return self.gather(value)[0]

    def together(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function on every rank. A UserError on any rank is raised on all."""
        result = self.peers.together(function, *arguments)
        self.status.update()
        return result

    def on_each_node(self, function: Callable[..., T], *arguments: Any) -> T:
        """The same, but each node's first rank goes first, so that the others find its downloads and caches."""
        first = self.peers.local_rank == 0
        early = self.together(lambda: [function(*arguments)] if first else [])
        return self.together(lambda: early[0] if first else function(*arguments))

    def in_folder(self, function: Callable[..., T], *arguments: Any) -> T | None:
        """Call a function that writes to the run folder, on one rank for each disk that the folder lies on."""
        return self.together(self.writing()(lambda: function(*arguments) if self.keeps_folder else None))

    @property
    def keeps_folder(self) -> bool:
        return self.keepers[self.rank] == self.rank

    # The folder

    def open(self, rows: Any, held_out: Any) -> None:
        """Take the folder, and settle the global batch, the number of steps and whether the run is finished."""
        open_folder(self, rows, held_out)
        self.opened, self.evaluates = True, bool(held_out)
        self.total_tokens = int(rows.lengths.sum() * self.total_steps / self.steps_per_epoch)
        self.held_out = self.record["held_out"]
        if "scheduler" in self.settings.sections and not self.finished:
            self.scheduler = Scheduler(self.settings, self.total_steps)
        if self.trial:  # it is nobody's latest run, and without total_steps a supervisor takes it for none
            self.status.update(phase="loading")
            return
        self.status.update(phase="loading", total_steps=self.total_steps)
        if self.finished:
            last = read_json(self.folder / STATUS) or {}
            self.status.update(**{name: last.get(name) for name in FIGURES} | {"step": self.total_steps})
        if self.keeps_folder:
            self.status.paths.append(self.folder / STATUS)
            self.status.write()
        if self.peers.local_rank == 0:
            folder.remember_as_latest(self.folder)

    def begin(self, manifest: dict[str, Any] | None = None) -> int:
        """Start the log and the clock, at step 0 or where a checkpoint left off. Returns the steps done."""
        self.interruptible = False
        progress = manifest["progress"] if manifest else {}
        if manifest and identity.differences(manifest["identity"], self.record["identity"], self.settings):
            progress = {"elapsed": progress["elapsed"]}  # its half-made log line and its skips are another run's
        self.step = manifest["step"] if manifest else 0
        self.skips = Skips(*progress.get("skipped", ()))
        best = progress.get("best") or {}
        # Losses on other held-out rows do not compare, and a run that went on elsewhere has left its best behind.
        kept = any(self.gather((self.folder / f"checkpoint-{best.get('step')}").is_dir()))
        self.best = best if kept and self.settings.load_best_model_at_end and best["rows"] == self.held_out else {}
        self.earlier_status = None
        self.write_record()
        if self.journal:  # a dry run begins twice
            self.journal.close()
        self.journal, self.saved_at = Log(self, self.step, progress), time.monotonic()
        own = (self.folder / f"checkpoint-{self.step}").is_dir()
        self.status.update(phase="training", step=self.step, last_checkpoint=f"checkpoint-{self.step}" if own else None)
        if self.trial:
            self.trial.begin()
        return self.step

    def write_record(self) -> None:
        self.record |= {"settings": identity.values_of(self.settings), "ds_config": self.ds_config}
        self.in_folder(folder.keep_code, self.folder, self.code, self.step > 0)
        self.in_folder(folder.write_record, self.folder, self.record)

    def progress(self) -> dict[str, Any]:
        return self.log_in_use().progress() | {"skipped": self.skips.counts(), "best": self.best}

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turn a failed write into a message."""
        try:
            yield
        except Exception as error:
            # torch.save and safetensors wrap the system's error in their own.
            wrapped = ("PytorchStreamWriter", "unexpected pos", "iostream error", "(os error", "cannot be opened")
            if not isinstance(error, OSError) and not any(sign in str(error) for sign in wrapped):
                raise
            reason = getattr(error, "strerror", None) or "the write failed, as it does on a full disk"
            raise UserError(
                f"Cannot write to {self.folder}: {reason}. Earlier checkpoints are intact. "
                "Free some space, or move the folder to where it can be written, and start again."
            ) from None

    @contextmanager
    def saving(self, name: str) -> Iterator[Path]:
        """A hidden folder to fill. It becomes `name` by one rename, once it is on the disk of every node."""
        draft = self.folder / folder.PARTIAL / name

        def flush() -> None:
            for path in (*draft.rglob("*"), draft, draft.parent, self.folder / folder.LOG, self.folder):
                fsync(path)

        self.status.update(phase="saving")
        self.in_folder(lambda: draft.mkdir(parents=True))
        try:
            with self.writing():
                yield draft
            self.gather(None)
            self.in_folder(flush)
        except UserError:
            shutil.rmtree(draft, ignore_errors=True)  # on a full disk, this makes room for the status
            raise
        self.in_folder(folder.commit, self.folder, name)
        self.in_folder(shutil.rmtree, draft.parent)  # DeepSpeed leaves its converters there
        self.log_in_use().monitors.flush()
        self.saved_at = time.monotonic()
        self.status.update(**{} if name == folder.FINAL else {"last_checkpoint": name})
        self.log_in_use().back_to_training()

    # The loop

    def log_in_use(self) -> Log:
        if self.journal is None:
            raise RuntimeError("The log starts with checkpoint.load. Call that before the first step.")
        return self.journal

    def timed(self, steps: Iterable[T], engine: Any) -> Iterator[T]:
        """The same steps, with their phases marked for profilers. After the first few it says where the time goes."""
        return Phases(self, engine).over(steps)

    def log(self, step: int, loss: torch.Tensor, engine: Any, batches: Sequence[Any], **metrics: Any) -> None:
        """Count a step. The loss and each metric are this rank's share: a line holds their sums' means."""
        self.step = step
        self.skips.unread.append(engine.was_step_applied())
        self.log_in_use().step(step, engine, batches, {"loss": loss, **metrics})

    @property
    def skipped(self) -> int:
        return self.skips.counts()[0]

    @property
    def skipped_in_a_row(self) -> int:
        return self.skips.counts()[1]

    def log_evaluation(self, step: int, loss: float) -> None:
        self.log_in_use().evaluation(step, loss)
        if self.settings.load_best_model_at_end and loss < self.best.get("loss", math.inf):
            self.best = {"step": step, "loss": loss, "rows": self.held_out}

    def agree(self, step: int) -> Due:
        """What is due after this step. Every rank gets the same answer, whichever saw a signal or the time."""
        settings, last = self.settings, step == self.total_steps
        if self.trial:
            save, over = self.trial.after_step(*self.peers.any(self.signalled is not None))
            return Due(False, save, over)
        if self.skips.reach(settings.max_skipped_steps) or (last and self.skipped == step):
            raise UserError(
                f"The gradients of {self.skipped_in_a_row} steps in a row, up to step {step}, were not finite, "
                f"so nothing was learnt from them. {NON_FINITE_CURE}"
            )
        timed = settings.save_minutes and (settings.save_strategy != "no" or "save_minutes" in settings.given)
        stop, late = self.peers.any(
            self.signalled is not None or (self.peers.local_rank == 0 and (self.folder / STOP).exists()),
            bool(timed) and time.monotonic() - self.saved_at >= 60 * settings.save_minutes,
        )
        evaluate = self.evaluates and settings.eval_strategy != "no"
        evaluate = evaluate and (last or self.on_schedule(step, settings.eval_strategy, settings.eval_steps))
        if evaluate:
            self.status.update(phase="evaluating")
        save = self.on_schedule(step, settings.save_strategy, settings.save_steps) or ((stop or late) and not last)
        save = save or (evaluate and settings.load_best_model_at_end)  # any evaluated step may turn out the best
        return Due(evaluate, save and not settings.save_nothing, stop and not last)

    def on_schedule(self, step: int, strategy: str, every: int) -> bool:
        return strategy != "no" and step % (self.steps_per_epoch if strategy == "epoch" else every) == 0
