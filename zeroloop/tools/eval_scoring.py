"""Scoring the predictions of `zeroloop evaluate`: exact match, and the user's own function."""

import math
import numbers
import runpy
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from zeroloop.config import UserError
from zeroloop.tools.eval_results import Prediction

# (prediction, reference) -> a number, or a dict of numbers. It is the user's code, so its result is validated.
ScoreFunction = Callable[[str, str], Any]

BUILT_IN_METRICS = ("loss", "perplexity", "exact_match")
MAX_QUOTED_CHARACTERS = 80


def load_score_function(spec: str) -> ScoreFunction:
    """`spec` is FILE.py:NAME."""
    file, _, function_name = spec.rpartition(":")
    if not Path(file).is_file():
        raise UserError(f"--score {spec} names no file. Write it like scoring.py:score.")
    try:
        function = runpy.run_path(file).get(function_name)
    except Exception as error:
        raise UserError(f"{file} fails to load: {type(error).__name__}: {error}. Fix it.") from None
    if not callable(function):
        raise UserError(f"{file} has no function {function_name}. Add `def {function_name}(prediction, reference):`.")
    return function


def score_predictions(predictions: list[Prediction], score_function: ScoreFunction | None) -> dict[str, float]:
    """Add `scores` to each line that has a prediction, and return the mean of each score."""
    values_by_name = defaultdict(list)
    for row_number, line in enumerate(predictions, start=1):
        if line["prediction"] is None:
            continue
        prediction = line["prediction"].strip()
        reference = line["reference"].strip()
        scores = {"exact_match": float(prediction == reference)}
        if score_function:
            scores |= call_score_function(score_function, prediction, reference, row_number)
        line["scores"] = scores
        for name, value in scores.items():
            values_by_name[name].append(value)
    return {name: statistics.fmean(values) for name, values in values_by_name.items()}


def call_score_function(function: ScoreFunction, prediction: str, reference: str, row_number: int) -> dict[str, float]:
    """The function's scores by name. A bare number is named `score`."""
    try:
        result = function(prediction, reference)
    except Exception as error:
        quoted = repr(prediction[:MAX_QUOTED_CHARACTERS])
        raise UserError(
            f"The scoring function fails on row {row_number}, whose prediction is {quoted}: "
            f"{type(error).__name__}: {error}. Let it return 0 for an answer that it cannot parse."
        ) from None

    named_results = result if isinstance(result, dict) else {"score": result}
    scores = {}
    for name, value in named_results.items():
        if getattr(value, "shape", None) == ():  # a scalar of numpy or torch
            value = value.item()
        valid_name = isinstance(name, str) and name not in BUILT_IN_METRICS
        valid_value = isinstance(value, numbers.Real) and math.isfinite(value)
        if not valid_name or not valid_value:
            raise UserError(
                f"The scoring function returns {result!r} for row {row_number}. Return a finite number, or a dict of "
                f"them under names other than {', '.join(BUILT_IN_METRICS)}."
            )
        scores[name] = float(value)
    return scores
