"""The released `Run`, as a facade of the classes that now do its jobs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any, TypeVar

import deepspeed
import torch

from zeroloop.compat.aliases import alias
from zeroloop.compat.run_parts import Ending, Peers, Skips
from zeroloop.config import UserError
from zeroloop.distributed.context import DistContext
from zeroloop.ds_internals import startup
from zeroloop.memory.device import measure_all_ranks
from zeroloop.metrics.logger import MetricsLogger
from zeroloop.run.lifecycle import Lifecycle
from zeroloop.run.opening import check_before_loading, open_run
from zeroloop.run.step_actions import StepActions
from zeroloop.run.training_run import TrainingRun

T = TypeVar("T")


class Run:
    current: TrainingRun  # set by `open`
    model: Any  # set by `compute.Model`

    rank = alias("dist.rank")
    ranks = alias("dist.world_size")
    device = alias("dist.device")
    folder = alias("lifecycle.folder.path")
    keepers = alias("lifecycle.folder.writer_ranks")
    keeps_folder = alias("lifecycle.folder.is_writer")
    finished = alias("lifecycle.finished")
    opened = alias("lifecycle.owns_folder")
    signalled = alias("lifecycle.stop_signal.received_at")
    status = alias("lifecycle.status")
    trial = alias("lifecycle.trial")
    journal = alias("lifecycle.metrics")
    asked = alias("lifecycle.invocation.values")
    code = alias("lifecycle.invocation.root_files")
    lock = alias("lifecycle.lock")
    earlier_status = alias("lifecycle.status_to_restore")
    pid = alias("lifecycle.stop_signal.pid")
    handlers = alias("lifecycle.stop_signal.original_handlers")
    saved_at = alias("current.policy.last_save_time")
    record = alias("current.record")
    source = alias("current.source")
    evaluates = alias("current.policy.has_eval_dataset")
    total_steps = alias("current.schedule.total_steps")
    steps_per_epoch = alias("current.schedule.steps_per_epoch")
    total_tokens = alias("current.schedule.total_tokens")
    skipped = alias("skips.total")
    skipped_in_a_row = alias("skips.in_a_row")

    def __init__(self, settings: Any, root: Path) -> None:
        if settings.reference_mode:
            raise UserError("reference_mode needs a later train.py than this one. `zeroloop init` copies it out.")
        self.settings = settings
        self.root = Path(root)
        self.dist = DistContext.from_environment(settings.ddp_timeout)
        self.lifecycle = Lifecycle(settings, self.root, self.dist)
        self.peers = Peers(self.dist)
        self.ending = Ending(self.lifecycle.shutdown)
        self.skips = Skips(self.lifecycle)
        self.ds_config: dict[str, Any] = {}
        self.state: dict[str, Any] = {}
        self.scheduler: SimpleNamespace | None = None
        self.padded = False

    def __enter__(self) -> "Run":
        self.lifecycle.__enter__()
        try:
            self.join_ranks()
            self.lifecycle.watch_for_stops()
            self.look_around()
            self.together(check_before_loading, self.settings, self.rank)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.lifecycle.__exit__(kind, error, traceback)

    def join_ranks(self) -> None:
        """What `init_distributed` in today's train.py does."""
        store = self.dist.rendezvous()
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        device_id = self.device if backend == "nccl" and self.ranks > 1 else None
        torch.distributed.init_process_group(
            backend, store=store, rank=self.rank, world_size=self.ranks, timeout=self.dist.timeout, device_id=device_id
        )
        self.dist.create_host_group()
        startup.skip_shared_memory_op()
        startup.silence_memory_reports()
        deepspeed.init_distributed(backend, auto_mpi_discovery=False)
        startup.pass_device_to_barriers(self.device)

    def look_around(self) -> None:
        self.local_ranks = len(self.dist.ranks_on(self.dist.node))
        self.hardware, self.memory = measure_all_ranks(self.dist)

    def record_end(self, state: str, message: str) -> None:
        self.lifecycle.record_end(state, message)

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        self.lifecycle.stop_signal.handle(number, frame)

    @property
    def interruptible(self) -> bool:
        return not self.lifecycle.stop_signal.deferred

    @interruptible.setter
    def interruptible(self, value: bool) -> None:
        self.lifecycle.stop_signal.deferred = not value

    @property
    def step(self) -> int:
        return self.current.step if self.opened else 0

    @property
    def best(self) -> dict[str, Any]:
        return dict(self.current.best or {}) if self.opened else {}

    def gather(self, value: T) -> list[T]:
        return self.dist.all_gather_object(value)

    def first(self, value: T) -> T:
        return self.dist.broadcast_object(value)

    def together(self, function: Callable[..., T], *arguments: Any) -> T:
        return self.dist.raise_on_all_ranks(function, *arguments)

    def on_each_node(self, function: Callable[..., T], *arguments: Any) -> T:
        return self.dist.local_rank0_first(function, *arguments)

    def in_folder(self, function: Callable[..., T], *arguments: Any) -> T | None:
        return self.lifecycle.folder.on_writers(function, *arguments)

    def writing(self) -> AbstractContextManager[None]:
        return self.lifecycle.folder.explain_write_errors()

    def open(self, rows: Any, held_out: Any) -> None:
        self.current = open_run(self.lifecycle, self.settings, rows, held_out)
        self.settings.global_batch_size = self.current.schedule.global_batch_size
        self.memory = self.record["memory"]
        self.held_out = self.record["held_out"]
        if self.current.scheduler:
            self.scheduler = SimpleNamespace(share=self.current.scheduler.lr_multiplier)

    def begin(self, manifest: dict[str, Any] | None = None) -> int:
        if self.journal:  # a dry run begins twice
            self.journal.close()
        return self.current.start(self.model, self.ds_config, self.settings.micro_batch_tokens, manifest)

    def write_record(self) -> None:
        self.current.write_record(self.ds_config)

    def log_in_use(self) -> MetricsLogger:
        return self.current.metrics

    def progress(self) -> dict[str, Any]:
        return self.current.metrics.state_dict() | {"best": self.best}

    def saving(self, name: str) -> AbstractContextManager[Path]:
        return self.current.saving(name)

    def timed(self, steps: Any, engine: Any) -> Iterator[Any]:
        return self.current.timed(steps, engine)

    def stopping_at_damage(self, steps: Iterator[Any]) -> Iterator[Any]:
        return self.current.stop_before_damaged_image(steps)

    def log(self, step: int, loss: torch.Tensor, engine: Any, batches: Any, **metrics: Any) -> None:
        metrics.pop("num_input_tokens_seen", None)  # a released train.py may count it, which the log does itself
        self.current.log(step, loss, engine, batches, **metrics)

    def log_evaluation(self, step: int, loss: float, **metrics: Any) -> None:
        """A released train.py has summed the loss over the ranks already."""
        self.current.log_evaluation(step, loss if self.rank == 0 else 0.0, **metrics)

    def agree(self, step: int) -> StepActions:
        return self.current.step_actions(step)

    def on_schedule(self, step: int, strategy: str, every: int) -> bool:
        return self.current.policy.is_scheduled(step, strategy, every)
