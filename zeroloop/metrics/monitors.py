"""Other views of trainer_log.jsonl: TensorBoard, Weights & Biases and the plot. The first rank feeds them."""

import json
import os
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zeroloop.checkpointing.atomic import atomic_file
from zeroloop.config import UserError, notice, require
from zeroloop.run import folder

if TYPE_CHECKING:
    from zeroloop.run.training_run import Run

# The Trainer's names, so that its runs and ours share a chart. Any other number goes under train/.
TAGS = {"eval_loss": "eval/loss", "lr": "train/learning_rate"}
NO_CURVES = ("current_steps", "total_steps", "percentage")


def wanted(run: "Run") -> set[str]:
    return {name for name in ("tensorboard", "wandb") if name in (*run.settings.report_to, *run.settings.sections)}


def check_packages(run: "Run") -> None:
    """Before anything loads. The plot can be drawn from the log later, so its absence stops nothing."""
    if run.rank:
        return
    for name in wanted(run):
        require(name, "monitors", f"Reporting to {name}")
    if run.settings.plot_loss:
        try:
            require("matplotlib", "plots", "plot_loss")
        except UserError as error:
            notice(f"There will be no plot. {error}")
            run.settings.plot_loss = False


class Monitors:
    def __init__(self, run: "Run", done: int, wandb_id: str | None) -> None:
        """Continue the curves after step `done`. A checkpoint carries the `wandb_id`."""
        self.run, self.wandb_id, active = run, wandb_id, run.rank == 0 and not run.trial
        self.plots = active and run.settings.plot_loss
        self.board = self.open_board(done) if active and "tensorboard" in wanted(run) else None
        self.wandb = self.open_wandb(done) if active and "wandb" in wanted(run) else None
        self.wandb_from = self.wandb.step if self.wandb else 0  # its server has the earlier steps, and keeps them

    def open_board(self, done: int) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        place = Path(self.run.settings.logging_dir or self.run.folder / folder.BOARD).expanduser()
        try:
            place.mkdir(parents=True, exist_ok=True)
            return SummaryWriter(str(place), purge_step=done + 1, flush_secs=10)  # hides what is about to be redone
        except OSError as error:
            raise UserError(f"Cannot write to {place}: {error.strerror}. Choose another logging_dir.") from None

    def open_wandb(self, done: int) -> Any:
        import wandb

        run, section = self.run, self.run.settings.sections.get("wandb", {})
        self.wandb_id = self.wandb_id or uuid.uuid4().hex[:12]
        try:
            return wandb.init(
                id=self.wandb_id,
                resume="allow",
                project=section.get("project") or os.environ.get("WANDB_PROJECT") or "zeroloop",
                entity=section.get("team"),
                group=section.get("group"),
                name=run.settings.run_name or run.folder.resolve().name,
                dir=os.environ.get("WANDB_DIR") or run.folder,
                config=run.record["settings"],
                settings=wandb.Settings(console="off", quiet=True),
            )
        except (wandb.Error, ValueError) as error:
            problem = f"Weights & Biases did not start: {str(error).strip().splitlines()[0].rstrip('.')}."
            if not done:
                raise UserError(f"{problem} Run `wandb login`, or set WANDB_MODE=offline.") from None
            notice(f"{problem} The run goes on without it.")  # an outage there must not end a restart
            return None

    def write(self, line: dict[str, Any]) -> None:
        if not self.board and not self.wandb:
            return
        step = line["current_steps"]
        numbers = {name: v for name, v in line.items() if isinstance(v, int | float) and name not in NO_CURVES}
        points = {TAGS.get(name, f"train/{name}"): value for name, value in numbers.items()}
        if self.board:
            for tag, value in points.items():
                self.board.add_scalar(tag, value, step)
        if self.wandb and step >= self.wandb_from:
            self.wandb.log(points, step=step)

    def flush(self) -> None:
        """At a save, since a resume will not write these steps again."""
        if self.board:
            self.board.flush()
        if self.wandb:
            self.wandb.log({}, commit=True)
        if self.plots:
            try:
                draw(self.run.folder)
            except OSError as error:
                notice(f"Cannot write {folder.PLOT}: {error.strerror}.")

    def close(self, failed: bool) -> None:
        if not failed:
            self.flush()
        if self.board:
            self.board.close()
        if self.wandb:
            self.wandb.finish(exit_code=int(failed))


def draw(place: Path) -> None:
    from matplotlib.figure import Figure  # pyplot would look for a display
    from matplotlib.ticker import MaxNLocator

    lines = [json.loads(line) for line in (place / folder.LOG).read_text().splitlines()]
    figure = Figure(figsize=(8, 4.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    for field, label in {"loss": "training", "eval_loss": "evaluation"}.items():
        if points := [(line["current_steps"], line[field]) for line in lines if line.get(field) is not None]:
            axes.plot(*zip(*points, strict=True), "o-" if len(points) < 60 else "-", markersize=4, label=label)
    if not axes.lines:
        return
    axes.set(xlabel="step", ylabel="loss of a trained token")
    axes.set_title(place.resolve().name, parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    axes.grid(alpha=0.3)
    axes.legend()
    with atomic_file(place / folder.PLOT, durable=False) as file:
        figure.savefig(file, format="png")
