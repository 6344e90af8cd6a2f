"""The two files that `zeroloop evaluate` writes, and the comparison with an earlier evaluation's."""

import json
from pathlib import Path
from typing import TypedDict, cast

from zeroloop.checkpointing import atomic
from zeroloop.config import UserError, print_rank0

PREDICTIONS = "predictions.jsonl"
METRICS = "metrics.json"


class Prediction(TypedDict, total=False):
    """One line of predictions.jsonl."""

    prompt: str
    reference: str
    prediction: str | None  # None if nothing was generated
    loss: float  # the mean over the row's targets
    images: list[str]  # only if the row has images
    scores: dict[str, float]  # only if it has a prediction


class Summary(TypedDict):
    """The content of metrics.json."""

    model: str
    rows: int
    tokens: str  # a digest of the rows
    metrics: dict[str, float]


def make_output_folder(name: str) -> Path:
    output = Path(name).expanduser()
    if (output / METRICS).exists():
        raise UserError(f"{output} holds an earlier evaluation, which is left as it is. Choose another --output.")
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make the folder {output}: {error.strerror}. Choose another --output.") from None
    return output


def write_predictions(output: Path, predictions: list[Prediction]) -> None:
    lines = [json.dumps(line, ensure_ascii=False) + "\n" for line in predictions]
    write_file(output / PREDICTIONS, "".join(lines))


def write_summary(output: Path, summary: Summary) -> None:
    write_file(output / METRICS, json.dumps(summary, indent=1) + "\n")


def write_file(path: Path, text: str) -> None:
    try:
        atomic.write_text(path, text)
    except OSError as error:
        raise UserError(
            f"Cannot write in {path.parent}: {error.strerror}. Free some disk space, or choose another --output."
        ) from None


def read_baseline(name: str) -> Summary:
    """`name` is an earlier --output, or its metrics.json."""
    path = Path(name).expanduser()
    baseline = atomic.read_json(path / METRICS if path.is_dir() else path) or {}
    metrics = baseline.get("metrics")
    all_numbers = isinstance(metrics, dict) and all(isinstance(value, int | float) for value in metrics.values())
    if "tokens" not in baseline or not metrics or not all_numbers:
        raise UserError(f"{name} holds no {METRICS} of an evaluation. Make one with zeroloop evaluate --output.")
    return cast(Summary, baseline)


def exit_if_worse(metrics: dict[str, float], baseline: dict[str, float], max_drop: float) -> None:
    """Exit with status 1 if the loss has risen, or a score has fallen, by more than `max_drop`."""
    missing = sorted(baseline.keys() - metrics.keys())
    if missing:
        raise UserError(
            f"The baseline has {', '.join(missing)}, and this evaluation has not. Give both the same flags."
        )

    regressions = []
    for name, baseline_value in baseline.items():
        if name == "perplexity":  # it only repeats the loss
            continue
        value = metrics[name]
        drop = value - baseline_value if name == "loss" else baseline_value - value
        if not drop <= max_drop:  # not `drop > max_drop`, which would let a NaN pass
            regressions.append(f"{name} {value:.4f} (was {baseline_value:.4f})")
    if regressions:
        print_rank0(f"Worse than the baseline: {', '.join(regressions)}.")
        raise SystemExit(1)
    print_rank0("No worse than the baseline.")
