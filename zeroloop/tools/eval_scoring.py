"""What `evaluate` makes of the answers: scores, files, and the gate against a baseline."""

import json
import math
import numbers
import runpy
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from zeroloop.checkpointing import atomic
from zeroloop.config import UserError, print_rank0

PREDICTIONS, METRICS = "predictions.jsonl", "metrics.json"
RESERVED = ("loss", "perplexity", "exact_match")
Score = Callable[[str, str], Any]


def check_output(name: str | None) -> Path | None:
    """Before the work, not after it."""
    if not name:
        return None
    output = Path(name).expanduser()
    if (output / METRICS).exists():
        raise UserError(f"{output} holds an earlier evaluation, which is left as it is. Choose another --output.")
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make the folder {output}: {error.strerror}. Choose another --output.") from None
    return output


def load_function(name: str | None) -> Score | None:
    if not name:
        return None
    path, _, function = name.rpartition(":")
    if not Path(path).is_file():
        raise UserError(f"--score {name} names no file. Write it like scoring.py:score.")
    try:
        found = runpy.run_path(path).get(function)
    except Exception as error:
        raise UserError(f"{path} fails as it loads: {type(error).__name__}: {error}. Mend it.") from None
    if not callable(found):
        raise UserError(f"{path} has no function {function}. Add `def {function}(prediction, reference):`.")
    return found


def apply(score: Score | None, lines: list[dict[str, Any]]) -> dict[str, float]:
    """Give each answered line its `scores`, and return their means."""
    values: dict[str, list[float]] = {}
    for number, line in enumerate(lines, start=1):
        if line["prediction"] is not None:
            pair = line["prediction"].strip(), line["reference"].strip()
            line["scores"] = {"exact_match": float(pair[0] == pair[1])} | (own(score, pair, number) if score else {})
            for name, value in line["scores"].items():
                values.setdefault(name, []).append(value)
    return {name: statistics.fmean(each) for name, each in values.items()}


def own(score: Score, pair: tuple[str, str], number: int) -> dict[str, float]:
    try:
        result = score(*pair)
    except Exception as error:
        raise UserError(
            f"The scoring function fails on row {number}, whose prediction is {pair[0][:80]!r}: "
            f"{type(error).__name__}: {error}. Let it return 0 for an answer that it cannot read."
        ) from None
    named = result if isinstance(result, dict) else {"score": result}
    for name, value in named.items():
        value = value.item() if getattr(value, "shape", None) == () else value  # from numpy or torch
        if (
            not isinstance(name, str)
            or name in RESERVED
            or not (isinstance(value, numbers.Real) and math.isfinite(value))
        ):
            raise UserError(
                f"The scoring function returns {result!r} for row {number}. Return a finite number, or a dict of them "
                f"under other names than {', '.join(RESERVED)}."
            )
    return {name: float(value) for name, value in named.items()}


def write(output: Path, lines: list[dict[str, Any]], result: dict[str, Any] | None) -> None:
    try:
        atomic.write_text(output / PREDICTIONS, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))
        if result:
            atomic.write_text(output / METRICS, json.dumps(result, indent=1) + "\n")
    except OSError as error:
        raise UserError(f"Cannot write in {output}: {error.strerror}. Make room, or choose another --output.") from None


def read_baseline(name: str) -> dict[str, Any]:
    path = Path(name).expanduser()
    baseline = atomic.read_json(path / METRICS if path.is_dir() else path) or {}
    metrics = baseline.get("metrics")
    numeric = isinstance(metrics, dict) and all(isinstance(value, int | float) for value in metrics.values())
    if "tokens" not in baseline or not metrics or not numeric:
        raise UserError(f"{name} holds no {METRICS} of an evaluation. Make one with zeroloop evaluate --output.")
    return baseline


def gate(metrics: dict[str, float], baseline: dict[str, float], max_drop: float) -> None:
    if missing := sorted(baseline.keys() - metrics.keys()):
        raise UserError(f"The baseline has {', '.join(missing)}, and this has not. Give the flags that it was given.")
    worse = [
        f"{name} {metrics[name]:.4f} (was {was:.4f})"
        for name, was in baseline.items()
        # Written so that a loss that is not a number fails. Perplexity only repeats the loss.
        if name != "perplexity" and not (metrics[name] - was if name == "loss" else was - metrics[name]) <= max_drop
    ]
    print_rank0(f"Worse than the baseline: {', '.join(worse)}." if worse else "No worse than the baseline.")
    if worse:
        raise SystemExit(1)
