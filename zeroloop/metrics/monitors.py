"""Other views of the training log: TensorBoard, Weights & Biases and the loss plot. Rank 0 feeds them."""

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zeroloop.checkpointing.atomic import atomic_file
from zeroloop.config import Settings, UserError, notice, require
from zeroloop.metrics import PLOT, TENSORBOARD
from zeroloop.metrics.fields import EVAL_PREFIX
from zeroloop.metrics.reading import LogLine, read_log

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter
    from wandb import Run as WandbRun

NOT_CHARTED = ("current_steps", "total_steps", "percentage")
MAX_POINTS_WITH_MARKERS = 60


def chart_tag(field: str) -> str:
    """The Trainer's tag for a field of the log, so that its runs and ours can share a chart."""
    if field.startswith(EVAL_PREFIX):
        return f"eval/{field.removeprefix(EVAL_PREFIX)}"
    return "train/learning_rate" if field == "lr" else f"train/{field}"


def enabled_monitors(settings: Settings) -> set[str]:
    """Those that `report_to` or the DeepSpeed config asks for."""
    return {name for name in ("tensorboard", "wandb") if name in settings.report_to or name in settings.sections}


def check_monitor_packages(settings: Settings) -> None:
    """A missing monitor is a user error. The plot can be drawn from the log later, so it only gets a notice."""
    for name in enabled_monitors(settings):
        require(name, "monitors", f"Reporting to {name}")
    if settings.plot_loss and (reason := why_no_plot()):
        notice(f"There will be no plot. {reason}")


def why_no_plot() -> str | None:
    try:
        require("matplotlib", "plots", "plot_loss")
    except UserError as error:
        return str(error)
    return None


class Monitors:
    """They do nothing until they are opened."""

    def __init__(self, folder: Path, wandb_id: str | None) -> None:
        """Checkpoints carry the `wandb_id`, so that a resumed run continues its charts."""
        self.folder = folder
        self.wandb_id = wandb_id
        self.tensorboard: SummaryWriter | None = None
        self.wandb: WandbRun | None = None
        self.first_wandb_step = 0
        self.plot_loss = False

    def open(self, settings: Settings, start_step: int, wandb_config: Mapping[str, Any]) -> None:
        self.plot_loss = settings.plot_loss and not why_no_plot()
        if "tensorboard" in enabled_monitors(settings):
            self.open_tensorboard(settings, start_step)
        if "wandb" in enabled_monitors(settings):
            self.open_wandb(settings, start_step, wandb_config)

    def open_tensorboard(self, settings: Settings, start_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        log_dir = Path(settings.logging_dir or self.folder / TENSORBOARD).expanduser()
        try:
            log_dir.mkdir(parents=True, exist_ok=True)
            # purge_step hides the steps that are about to be trained again.
            self.tensorboard = SummaryWriter(str(log_dir), purge_step=start_step + 1, flush_secs=10)
        except OSError as error:
            raise UserError(f"Cannot write to {log_dir}: {error.strerror}. Choose another logging_dir.") from None

    def open_wandb(self, settings: Settings, start_step: int, config: Mapping[str, Any]) -> None:
        import wandb

        section = settings.sections.get("wandb", {})
        self.wandb_id = self.wandb_id or uuid.uuid4().hex[:12]
        try:
            self.wandb = wandb.init(
                id=self.wandb_id,
                resume="allow",
                project=section.get("project") or os.environ.get("WANDB_PROJECT") or "zeroloop",
                entity=section.get("team"),
                group=section.get("group"),
                name=settings.run_name or self.folder.resolve().name,
                dir=os.environ.get("WANDB_DIR") or self.folder,
                config=dict(config),
                settings=wandb.Settings(console="off", quiet=True),
            )
        except (wandb.Error, ValueError) as error:
            reason = str(error).strip().splitlines()[0].rstrip(".")
            problem = f"Weights & Biases did not start: {reason}."
            if start_step == 0:
                raise UserError(f"{problem} Run `wandb login`, or set WANDB_MODE=offline.") from None
            notice(f"{problem} The run goes on without it.")  # an outage there must not end a restarted run
            return
        self.first_wandb_step = self.wandb.step  # its server keeps the earlier steps, and accepts none of them again

    def write(self, line: LogLine) -> None:
        step = line["current_steps"]
        points = {
            chart_tag(name): value
            for name, value in line.items()
            if isinstance(value, int | float) and name not in NOT_CHARTED
        }
        if self.tensorboard:
            with self.dropping_tensorboard_if_it_fails():
                for tag, value in points.items():
                    self.tensorboard.add_scalar(tag, value, step)
        if self.wandb and step >= self.first_wandb_step:
            self.wandb.log(points, step=step)

    @contextmanager
    def dropping_tensorboard_if_it_fails(self) -> Iterator[None]:
        """Its writer does not recover from a full disk, and that must not end the run."""
        try:
            yield
        except OSError as error:
            self.tensorboard = None
            notice(f"TensorBoard cannot write its file: {error.strerror}. The run goes on without it.")

    def flush(self) -> None:
        """Call it at each save, since a resume does not write the saved steps again."""
        if self.tensorboard:
            with self.dropping_tensorboard_if_it_fails():
                self.tensorboard.flush()
        if self.wandb:
            self.wandb.log({}, commit=True)
        if self.plot_loss:
            try:
                draw_loss_plot(self.folder)
            except OSError as error:
                notice(f"Cannot write {PLOT}: {error.strerror}.")

    def close(self, failed: bool) -> None:
        if not failed:
            self.flush()
        if self.tensorboard:
            with self.dropping_tensorboard_if_it_fails():
                self.tensorboard.close()
        if self.wandb:
            self.wandb.finish(exit_code=int(failed))


def draw_loss_plot(folder: Path) -> None:
    from matplotlib.figure import Figure  # pyplot would look for a display
    from matplotlib.ticker import MaxNLocator

    lines = read_log(folder)
    figure = Figure(figsize=(8, 4.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    for field, label in {"loss": "training", "eval_loss": "evaluation"}.items():
        logged = [line for line in lines if line.get(field) is not None]
        if logged:
            steps = [line["current_steps"] for line in logged]
            losses = [line[field] for line in logged]
            style = "o-" if len(logged) < MAX_POINTS_WITH_MARKERS else "-"
            axes.plot(steps, losses, style, markersize=4, label=label)
    if not axes.lines:
        return
    axes.set(xlabel="step", ylabel="loss per target token")
    axes.set_title(folder.resolve().name, parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    axes.grid(alpha=0.3)
    axes.legend()
    with atomic_file(folder / PLOT, durable=False) as file:
        figure.savefig(file, format="png")
