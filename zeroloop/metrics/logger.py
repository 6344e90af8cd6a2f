"""trainer_log.jsonl, the printed log lines and the progress bar."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from deepspeed import DeepSpeedEngine
from torch import Tensor
from tqdm import tqdm

from zeroloop.checkpointing.atomic import write_text
from zeroloop.checkpointing.output_folder import OutputFolder
from zeroloop.config import print_rank0
from zeroloop.dataset.collation import Batch
from zeroloop.metrics import LOG
from zeroloop.metrics.fields import Scalar
from zeroloop.metrics.monitors import Monitors
from zeroloop.metrics.reading import LogLine, read_log
from zeroloop.metrics.skipped_steps import SkippedSteps
from zeroloop.metrics.throughput import ThroughputMeter, format_duration, over_all_ranks, peak_memory_bytes


class MetricsLogger:
    """A metric is summed over the ranks, and averaged over the steps of a log line. Every rank calls every method."""

    def __init__(
        self,
        folder: OutputFolder,
        throughput: ThroughputMeter,
        monitors: Monitors,
        *,
        start_step: int,
        total_steps: int,
        steps_per_epoch: int,
        logging_steps: int,
        show_bar: bool,
        saved_state: Mapping[str, Any],
    ) -> None:
        """`saved_state` is the `state_dict()` in the checkpoint of `start_step`, or empty."""
        self.folder = folder
        self.dist = folder.dist
        self.path = folder.path / LOG
        self.throughput = throughput
        self.monitors = monitors
        self.total_steps = total_steps
        self.steps_per_epoch = steps_per_epoch
        self.logging_steps = logging_steps
        self.skipped = SkippedSteps(*saved_state.get("skipped", ()))
        self.non_finite_losses = SkippedSteps(*saved_state.get("non_finite_losses", ()))  # up to `reduce_pending`
        # For each metric: its sum since the last log line, and the number of steps in that sum.
        self.sums: dict[str, list[float]] = saved_state.get("sums", {})
        # This rank's values that are not in `sums` yet, by metric and step. They stay on the device until then.
        self.pending: dict[str, dict[int, Scalar]] = defaultdict(dict)
        # All ranks' tokens. None in a run that was saved without this count, which cannot be made up for.
        self.tokens_seen: int | None = saved_state.get("tokens_seen", None if start_step else 0)
        self.pending_tokens = 0
        self.loss: float | None = None  # of the last log line
        self.tokens_per_second: float | None = None
        self.lr: float | None = saved_state.get("lr")  # of the last step
        self.unwritten: list[str] = []  # the lines that a full disk has not taken yet
        self.has_evaluation = False
        self.read_grad_norm: Callable[[], Scalar | None] = lambda: None  # of the last step; it may be a host sync

        self.truncate_after(start_step)
        disable = None if show_bar and self.dist.rank == 0 else True  # None: unless the output is a terminal
        self.bar = tqdm(total=total_steps, initial=start_step, unit="step", disable=disable, dynamic_ncols=True)
        throughput.skip_pause()

    def truncate_after(self, step: int) -> None:
        """Drop the lines of later steps, which are about to be trained again."""
        lines = read_log(self.folder.path) if self.folder.is_writer and step else []
        own_lines = [line for line in lines if line["current_steps"] <= step]
        kept = max(self.dist.all_gather_object(own_lines), key=len)  # a node that was replaced has no log of its own
        self.has_evaluation = any("eval_loss" in line for line in kept)
        self.folder.on_writers(write_text, self.path, "".join(json.dumps(line) + "\n" for line in kept))

    def log_step(
        self, step: int, engine: DeepSpeedEngine, micro_batches: Sequence[Batch], metrics: Mapping[str, Scalar]
    ) -> None:
        """It causes a host sync only on a step that gets a log line."""
        self.skipped.add(engine.was_step_applied())
        self.read_grad_norm = engine.get_global_grad_norm
        group = engine.optimizer.param_groups[0]
        self.lr = float(group["lr"]) / (group.get("lr_scale") or 1.0)
        for name, value in metrics.items():
            # A copy, since the next step may overwrite the tensor.
            self.pending[name][step] = value.detach().clone() if isinstance(value, Tensor) else value
        self.throughput.add_step(micro_batches)
        self.pending_tokens += self.throughput.last_step.tokens
        if step % self.logging_steps == 0 or step == self.total_steps:
            self.reduce_pending()  # the host sync comes first, so that the line's time covers all its steps
            self.throughput.end_step()
            self.write_step_line(step, steps_left=self.total_steps - step)
        else:
            self.throughput.end_step()
        self.bar.update()

    def end_early(self, step: int) -> None:
        """Give the last step a line, unless it has one."""
        self.reduce_pending()
        if self.sums:
            self.write_step_line(step, steps_left=0)

    def log_evaluation(self, step: int, shares: Mapping[str, Scalar]) -> dict[str, float]:
        """Returns each field's sum over the ranks."""
        totals: dict[str, float] = {}
        for rank_shares in self.dist.all_gather_object({name: float(share) for name, share in shares.items()}):
            for name, share in rank_shares.items():
                totals[name] = totals.get(name, 0.0) + share
        self.write_line({"current_steps": step, **totals})
        self.has_evaluation = True
        parts = [f"{name} {value:.4f}" for name, value in totals.items()]
        print_rank0("  ".join([f"step {step}/{self.total_steps}", *parts]))
        return totals

    def reduce_pending(self) -> None:
        """Add the pending steps to `sums` in their order, so that a save in mid-line changes no digit."""
        own_values = {
            name: {step: float(value) for step, value in values.items()} for name, values in self.pending.items()
        }
        gathered = self.dist.all_gather_object((own_values, self.pending_tokens))
        self.pending.clear()
        self.pending_tokens = 0
        totals: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        for rank_values, rank_tokens in gathered:
            if self.tokens_seen is not None:
                self.tokens_seen += rank_tokens
            for name, values in rank_values.items():
                for step, value in values.items():
                    totals[name][step] += value
        for name, values in totals.items():
            for step in sorted(values):
                total, steps = self.sums.get(name, (0.0, 0))
                self.sums[name] = [total + values[step], steps + 1]
                if name == "loss":
                    self.non_finite_losses.add(math.isfinite(values[step]))

    def write_step_line(self, step: int, steps_left: int) -> None:
        means = {name: total / steps for name, (total, steps) in self.sums.items()}
        self.sums = {}
        own_figures = (self.throughput.take_window(), self.throughput.peak_flops, peak_memory_bytes(self.dist.device))
        windows, peak_flops, peak_memory = zip(*self.dist.all_gather_object(own_figures), strict=True)
        work = over_all_ranks(windows)
        grad_norm = self.read_grad_norm()

        line: LogLine = {
            "current_steps": step,
            "total_steps": self.total_steps,
            "loss": means["loss"],
            "lr": self.lr,
            "epoch": round(step / self.steps_per_epoch, 4),
            "percentage": round(100 * step / self.total_steps, 2),
            "elapsed_time": format_duration(self.throughput.elapsed_seconds),
            "remaining_time": format_duration(work.seconds / work.steps * steps_left),
            "grad_norm": None if grad_norm is None else float(grad_norm),
            "tokens_per_second": round(work.tokens / work.seconds, 1),
            "num_input_tokens_seen": self.tokens_seen,
            "mfu": round(work.flops / work.seconds / sum(peak_flops), 4) if all(peak_flops) else None,
            "peak_memory_gib": round(max(peak_memory) / 2**30, 3),
            **means,
        }
        if self.skipped.total:
            line["skipped_steps"] = self.skipped.total
        line = self.write_line(line)
        self.loss = line["loss"]
        self.tokens_per_second = line["tokens_per_second"]

        parts = [f"step {step}/{self.total_steps}"]
        parts += [f"{name} {value:.4f}" for name, value in means.items()]
        parts += [
            f"lr {line['lr']:.2e}",
            f"{line['tokens_per_second']:,.0f} tokens/s",
            f"{line['remaining_time']} left",
        ]
        if self.skipped.total:
            parts.append(f"{self.skipped.total} non-finite steps skipped")
        print_rank0("  ".join(parts))

    def write_line(self, line: LogLine) -> LogLine:
        """Returns the line as it was written. JSON has no NaN or infinity, so those become null."""
        line = dict(line)
        for name, value in line.items():
            if isinstance(value, float) and not math.isfinite(value):
                line[name] = None
        if self.folder.is_writer:
            self.unwritten.append(json.dumps(line) + "\n")
            with suppress(OSError):  # training goes on, and the next save waits for space
                self.flush()
        self.monitors.write(line)
        return line

    def flush(self) -> None:
        """Append the unwritten lines, all or none. It is not a collective."""
        if not self.unwritten:
            return
        size = self.path.stat().st_size if self.path.exists() else 0
        try:
            with self.path.open("a") as file:
                file.writelines(self.unwritten)
        except OSError:
            os.truncate(self.path, size)
            raise
        self.unwritten.clear()

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint needs in order to continue the log."""
        self.reduce_pending()
        return {
            "sums": self.sums,
            "tokens_seen": self.tokens_seen,
            "elapsed": round(self.throughput.elapsed_seconds, 1),
            "wandb_id": self.monitors.wandb_id,
            "skipped": [self.skipped.total, self.skipped.consecutive],
            "non_finite_losses": [self.non_finite_losses.total, self.non_finite_losses.consecutive],
            "lr": self.lr,
        }

    def close(self, failed: bool = False) -> None:
        with suppress(OSError):
            self.flush()
        self.bar.close()
        self.monitors.close(failed)
