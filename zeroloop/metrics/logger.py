"""trainer_log.jsonl, the progress bar, and the figures in the status."""

import json
import math
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
from tqdm import tqdm

from zeroloop.checkpointing.atomic import write_text
from zeroloop.config import print_rank0
from zeroloop.metrics.monitors import Monitors
from zeroloop.run.folder import LOG

if TYPE_CHECKING:
    from zeroloop.run.training_run import Run


class Log:
    def __init__(self, run: "Run", done: int, progress: dict[str, Any]) -> None:
        """Start after step `done`, dropping the lines of later steps, which are about to be taken again."""
        self.run, self.path = run, run.folder / LOG
        self.sums: dict[str, list[float]] = progress.get("sums", {})  # total and steps, since the last line
        self.pending: dict[str, dict[int, Any]] = defaultdict(dict)  # this rank's shares, still on the device
        self.tokens, self.flops, self.steps = 0, 0.0, 0
        self.seconds_per_step = 0.0
        # A node that was replaced has no log, and takes another's.
        lines = max(run.gather(self.lines_up_to(done) if run.keeps_folder else []), key=len)
        run.in_folder(write_text, self.path, "".join(lines))
        self.monitors = run.together(Monitors, run, done, progress.get("wandb_id"))
        hidden = None if run.rank == 0 and not run.trial else True  # None: unless it is a terminal
        self.bar = tqdm(total=run.total_steps, initial=done, unit="step", disable=hidden, dynamic_ncols=True)
        self.last_event = self.window_start = time.monotonic()
        self.start = self.window_start - progress.get("elapsed", 0.0)

    def lines_up_to(self, step: int) -> list[str]:
        kept = []
        for line in self.path.read_text(errors="replace").splitlines() if self.path.exists() else []:
            try:
                if json.loads(line)["current_steps"] <= step:
                    kept.append(line + "\n")
            except (ValueError, KeyError, TypeError):
                continue  # torn by a crash
        return kept

    def step(self, step: int, engine: Any, batches: Sequence[Any], metrics: dict[str, Any]) -> None:
        run = self.run
        for name, value in metrics.items():
            # Copied, since the next step may overwrite the tensor.
            self.pending[name][step] = value.detach().clone() if isinstance(value, torch.Tensor) else value
        for batch in batches:
            if not batch.filler:
                self.tokens += sum(batch.lengths)
                self.flops += engine.module.flops(batch)
        self.steps += 1
        if step % run.settings.logging_steps == 0 or step == run.total_steps or run.trial:
            self.write_step(step, engine)
        now = time.monotonic()
        took, self.last_event = now - self.last_event, now
        self.seconds_per_step += (took - self.seconds_per_step) * (0.3 if self.seconds_per_step else 1)
        left = self.seconds_per_step * (run.total_steps - step)
        progress = {} if run.trial else {"step": step, "seconds_left": left}
        run.status.update(phase="training", seconds_per_step=self.seconds_per_step, **progress)
        self.bar.update()

    def collect(self) -> None:
        """Add the pending steps to the sums, in their order, so that a save in between changes no digit."""
        mine = {name: {step: float(v) for step, v in values.items()} for name, values in self.pending.items()}
        self.pending.clear()
        shares = self.run.gather(mine)
        for name in dict.fromkeys(name for share in shares for name in share):
            for step in sorted({step for share in shares for step in share.get(name, ())}):
                total, steps = self.sums.get(name, (0.0, 0))
                self.sums[name] = [total + sum(share.get(name, {}).get(step, 0.0) for share in shares), steps + 1]

    def write_step(self, step: int, engine: Any) -> None:
        run = self.run
        self.collect()
        shares = run.gather((self.tokens, self.flops, engine.module.peak_flops or 0, peak_memory(run.device)))
        tokens, flops, peak_flops, memory = zip(*shares, strict=True)
        now, group, norm = time.monotonic(), engine.optimizer.param_groups[0], engine.get_global_grad_norm()
        seconds = now - self.window_start
        means = {name: total / steps for name, (total, steps) in self.sums.items()}
        line = {
            "current_steps": step,
            "total_steps": run.total_steps,
            "loss": means["loss"],
            "lr": float(group["lr"]) / (group.get("lr_scale") or 1.0),
            "epoch": round(step / run.steps_per_epoch, 4),
            "percentage": round(100 * step / run.total_steps, 2),
            "elapsed_time": clock(now - self.start),
            "remaining_time": clock(seconds / self.steps * (run.total_steps - step)),
            "grad_norm": None if norm is None else float(norm),
            "tokens_per_second": round(sum(tokens) / seconds, 1),
            "mfu": round(sum(flops) / seconds / sum(peak_flops), 4) if all(peak_flops) else None,
            "peak_memory_gib": round(max(memory) / 2**30, 3),
        }
        line = self.write(line | means | ({"skipped_steps": run.skipped} if run.skipped else {}))
        shown = "  ".join(f"{name} {value:.4f}" for name, value in means.items())
        print_rank0(
            f"step {step}/{run.total_steps}  {shown}  lr {line['lr']:.2e}  {line['tokens_per_second']:,.0f} tokens/s  "
            f"{line['remaining_time']} left" + (f"  {run.skipped} non-finite steps skipped" if run.skipped else "")
        )
        run.status.update(loss=line["loss"], tokens_per_second=line["tokens_per_second"])
        self.sums, self.tokens, self.flops, self.steps, self.window_start = {}, 0, 0.0, 0, now

    def evaluation(self, step: int, loss: float) -> None:
        self.write({"current_steps": step, "eval_loss": float(loss)})
        print_rank0(f"step {step}/{self.run.total_steps}  eval_loss {loss:.4f}")
        self.back_to_training()

    def back_to_training(self) -> None:
        """Leave the time since the last step out of the speed."""
        now = time.monotonic()
        self.window_start += now - self.last_event
        self.last_event = now
        self.run.status.update(phase="training")

    def write(self, line: dict[str, Any]) -> dict[str, Any]:
        # JSON has no NaN.
        line = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in line.items()}
        if self.run.keeps_folder:
            with self.run.writing(), self.path.open("a") as file:
                file.write(json.dumps(line) + "\n")
        self.monitors.write(line)
        return line

    def progress(self) -> dict[str, Any]:
        """What a checkpoint needs to continue the log."""
        self.collect()
        elapsed = round(time.monotonic() - self.start, 1)
        return {"sums": self.sums, "elapsed": elapsed, "wandb_id": self.monitors.wandb_id}

    def close(self, failed: bool = False) -> None:
        self.bar.close()
        self.monitors.close(failed)


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
