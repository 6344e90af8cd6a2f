"""Score the boxes and prices in the predictions.jsonl of `zeroloop evaluate`.

    python examples/leaflets/score.py after/predictions.jsonl --baseline before/predictions.jsonl --draw after/pages

The exit status is 1 below a minimum or on a regression against the baseline, and 2 for a mistake in the input.
"""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml
from PIL import Image, ImageDraw, ImageOps

Json = Any  # what a model wrote, so of any shape
Box = list[float]  # x1, y1, x2, y2
Size = tuple[int, int]  # width, height

SCALES = ("pixels", "resized", "thousandths")
QWEN_TOKEN_SIDE = 28  # Qwen2.5-VL resizes an image's sides to multiples of this
MAX_MAGNITUDE = 1e12  # rules out NaN, infinity and integers too large for a float
JSON_START = re.compile(r'\[\s*[{\]]|\{\s*"')  # a list of objects, an empty list or an object, but not "[two]" in prose
PRICE = re.compile(
    r"""
    (?P<whole> \d{1,3} (?:[.,]\d{3})+ | \d* )  # with thousands separators or without; empty in ".99"
    (?: [.,] (?P<fraction>\d{1,2}) )?
    (?<=\d) (?!\d)                             # at least one digit was read, and none is left over
    """,
    re.VERBOSE,
)


class InputError(Exception):
    """A file that was given cannot be used. A model's bad answer is no error: it only scores low."""


@dataclass
class MetricsConfig:
    """The keys of metrics.yaml. README.md explains them."""

    iou_thresholds: list[float] = field(default_factory=lambda: [0.5, 0.8])
    price_tolerance: float = 0.005
    prediction_scale: str = "thousandths"
    reference_scale: str = "thousandths"
    image_min_pixels: int = 32 * 32
    image_max_pixels: int = 768 * 768
    box_keys: list[str] = field(default_factory=lambda: ["box"])
    max_drop: float = 0.0
    minimum: dict[str, float] = field(default_factory=dict)


@dataclass
class Product:
    box: Box | None  # in the image file's pixels; None if it is malformed, so that it matches nothing
    price: float | None


@dataclass
class Page:
    image_path: str
    ground_truth: list[Product]
    predictions: list[Product]
    parsed: bool  # whether the model's answer could be parsed. If not, it has no predictions.


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("predictions", type=Path)
    parser.add_argument("--metrics", type=Path, default=Path(__file__).with_name("metrics.yaml"), help="the rules")
    parser.add_argument("--baseline", type=Path, help="another model's predictions for the same rows")
    parser.add_argument("--draw", type=Path, metavar="FOLDER", help="write each page with its boxes here")
    args = parser.parse_args(arguments)
    try:
        config = read_config(args.metrics)
        pages = read_pages(args.predictions, config)
        metrics = compute_metrics(pages, config)
        check_minimum_names(config, metrics)
        baseline = {}
        if args.baseline:
            baseline_pages = read_pages(args.baseline, config)
            if [page.ground_truth for page in baseline_pages] != [page.ground_truth for page in pages]:
                raise InputError(
                    f"{args.baseline} holds other pages than {args.predictions}. Evaluate both on the same rows."
                )
            baseline = compute_metrics(baseline_pages, config)
        if args.draw:
            draw_pages(pages, args.draw)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2

    for name, value in metrics.items():
        comparison = f"  (baseline {baseline[name]:.3f})" if baseline else ""
        print(f"{name:16}{value:.3f}{comparison}")
    failures = find_failures(metrics, baseline, config)
    for failure in failures:
        print(f"failed: {failure}", file=sys.stderr)
    return 1 if failures else 0


# Reading the files


def read_config(path: Path) -> MetricsConfig:
    try:
        config = MetricsConfig(**yaml.safe_load(path.read_text(encoding="utf-8")))
        fractions = [*config.iou_thresholds, *config.minimum.values(), config.max_drop]
    except (OSError, ValueError, yaml.YAMLError, TypeError, AttributeError) as error:
        keys = ", ".join(key.name for key in fields(MetricsConfig))
        raise InputError(f"Cannot use {path}: {error}. Model it on the example's; its keys are {keys}.") from None
    if not isinstance(config.iou_thresholds, list) or not config.iou_thresholds:
        raise InputError(f"{path}: iou_thresholds takes a list of at least one number, such as [0.5, 0.8].")
    if not all(is_number(value) and 0 <= value <= 1 for value in fractions):
        raise InputError(f"{path}: iou_thresholds, minimum and max_drop take numbers from 0 to 1.")
    if not all(map(is_number, (config.price_tolerance, config.image_min_pixels, config.image_max_pixels))):
        raise InputError(f"{path}: price_tolerance and the pixel limits take numbers, written like 0.005 and 589824.")
    if config.prediction_scale not in SCALES or config.reference_scale not in SCALES:
        raise InputError(f"{path}: a scale must be one of {', '.join(SCALES)}.")
    return config


def read_pages(path: Path, config: MetricsConfig) -> list[Page]:
    try:
        # Not splitlines(), which would also split at Unicode line separators inside an answer.
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}. Name the predictions.jsonl of `zeroloop evaluate`.") from None

    pages = []
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        where = f"{path}, line {line_number}"
        try:
            row = json.loads(line)
            (image_path,) = row["images"]
            size = open_image(image_path).size
            ground_truth = parse_products(row["reference"], config.reference_scale, size, config)
            predictions = parse_products(row["prediction"] or "", config.prediction_scale, size, config)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{where}: {error!r}. Each line needs prediction, reference and one path in images."
            ) from None
        if ground_truth is None or not all(product.box for product in ground_truth):
            raise InputError(f"{where}: the reference is no JSON list of boxes. Fix it, or box_keys.")
        pages.append(Page(image_path, ground_truth, predictions or [], parsed=predictions is not None))
    if not pages:
        raise InputError(f"{path} is empty. Run `zeroloop evaluate` again.")
    return pages


def open_image(path: str) -> Image.Image:
    with Image.open(path) as image:
        return ImageOps.exif_transpose(image).convert("RGB")  # upright, as the model saw it


# Parsing an answer


def parse_products(text: str, scale: str, image_size: Size, config: MetricsConfig) -> list[Product] | None:
    """Returns None if the text cannot be parsed."""
    objects = find_json_objects(text, config.box_keys)
    if objects is None:
        return None
    width, height = image_size
    width_in_units, height_in_units = size_in_units(scale, image_size, config)
    x_factor = width / width_in_units
    y_factor = height / height_in_units

    products = []
    for product in objects:
        written_box: Json = next((product[key] for key in config.box_keys if key in product), None)
        box = None
        if is_box(written_box):
            x1, y1, x2, y2 = written_box
            box = [x1 * x_factor, y1 * y_factor, x2 * x_factor, y2 * y_factor]
        products.append(Product(box, parse_price(product.get("price"))))
    return products


def find_json_objects(text: str, box_keys: Sequence[str]) -> list[dict[str, Json]] | None:
    """The first list of objects in the text, whether bare, fenced, amid prose or under a key; or a lone product."""
    decoder = json.JSONDecoder()
    position = 0
    while start := JSON_START.search(text, position):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            return None  # it is cut short or broken, and the objects inside must not pass for the whole answer
        if isinstance(value, dict) and any(key in value for key in box_keys):
            return [value]
        candidates = value.values() if isinstance(value, dict) else [value]
        for candidate in candidates:
            if isinstance(candidate, list) and all(isinstance(item, dict) for item in candidate):
                return candidate
    return None


def size_in_units(scale: str, image_size: Size, config: MetricsConfig) -> Size:
    """The page's width and height, in the units that a box of this scale is written in."""
    if scale == "pixels":
        return image_size
    if scale == "thousandths":
        return 1000, 1000
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize  # slow to import

    width, height = image_size
    height, width = smart_resize(height, width, QWEN_TOKEN_SIDE, config.image_min_pixels, config.image_max_pixels)
    return width, height


def parse_price(value: Json) -> float | None:
    """From 1.99, "$1.99", "1,99 €" or "1,299.00"."""
    if is_number(value):
        return value
    match = PRICE.search(str(value))
    if not match:
        return None
    whole = re.sub("[.,]", "", match["whole"]) or "0"
    fraction = match["fraction"] or "0"
    return float(f"{whole}.{fraction}")


def is_number(value: Json) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < MAX_MAGNITUDE


def is_box(value: Json) -> bool:
    if not isinstance(value, list) or len(value) != 4 or not all(map(is_number, value)):
        return False
    x1, y1, x2, y2 = value
    return x1 < x2 and y1 < y2


# Metrics


def compute_metrics(pages: list[Page], config: MetricsConfig) -> dict[str, float]:
    """Micro-averaged over all products. A page whose answer cannot be parsed has missed all of its own."""
    true_count = sum(len(page.ground_truth) for page in pages)
    predicted_count = sum(len(page.predictions) for page in pages)
    metrics = {}
    matches = {}
    for threshold in config.iou_thresholds:
        matches[threshold] = [pair for page in pages for pair in match_boxes(page, threshold)]
        metrics[f"precision@{threshold}"] = len(matches[threshold]) / max(1, predicted_count)
        metrics[f"recall@{threshold}"] = len(matches[threshold]) / max(1, true_count)
    metrics["price_accuracy"] = price_accuracy(matches[config.iou_thresholds[0]], config.price_tolerance)
    metrics["parsed"] = sum(page.parsed for page in pages) / len(pages)
    return metrics


def match_boxes(page: Page, threshold: float) -> list[tuple[Product, Product]]:
    """Greedy matching by IoU, as (true, predicted) pairs. Each box is used once, so a duplicate is a false positive."""
    candidates = [
        (iou(true.box, predicted.box), true_index, predicted_index)
        for true_index, true in enumerate(page.ground_truth)
        for predicted_index, predicted in enumerate(page.predictions)
        if true.box and predicted.box
    ]
    matched: dict[int, int] = {}  # from a true box's index to its prediction's
    for overlap, true_index, predicted_index in sorted(candidates, reverse=True):
        if overlap >= threshold and true_index not in matched and predicted_index not in matched.values():
            matched[true_index] = predicted_index
    return [(page.ground_truth[true], page.predictions[predicted]) for true, predicted in matched.items()]


def iou(a: Box, b: Box) -> float:
    """Intersection over union."""
    intersection = area([max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])])
    return intersection / (area(a) + area(b) - intersection)


def area(box: Box) -> float:
    x1, y1, x2, y2 = box
    return max(0, x2 - x1) * max(0, y2 - y1)


def price_accuracy(matches: list[tuple[Product, Product]], tolerance: float) -> float:
    """Over the matched boxes that have a true price."""
    prices = [(true.price, predicted.price) for true, predicted in matches if true.price is not None]
    correct = sum(predicted is not None and abs(true - predicted) <= tolerance for true, predicted in prices)
    return correct / max(1, len(prices))


def check_minimum_names(config: MetricsConfig, metrics: dict[str, float]) -> None:
    if unknown := config.minimum.keys() - metrics.keys():
        raise InputError(f"There is a minimum for {min(unknown)}, but the metrics are {', '.join(metrics)}. Rename it.")


def find_failures(metrics: dict[str, float], baseline: dict[str, float], config: MetricsConfig) -> list[str]:
    failures = []
    for name, minimum in config.minimum.items():
        if metrics[name] < minimum:
            failures.append(f"{name} is below its minimum, {minimum}")
    for name in baseline:
        drop = round(baseline[name] - metrics[name], 9)  # so that a drop of exactly max_drop passes
        if drop > config.max_drop:
            failures.append(f"{name} is more than {config.max_drop} below the baseline")
    return failures


# Drawing


def draw_pages(pages: list[Page], folder: Path) -> None:
    """The ground truth in green, and the predictions with their prices in red."""
    for number, page in enumerate(pages, 1):
        image = open_image(page.image_path)
        canvas = ImageDraw.Draw(image)
        for product in page.ground_truth:
            canvas.rectangle(product.box, outline="green", width=3)
        for product in page.predictions:
            if not product.box:
                continue
            canvas.rectangle(product.box, outline="red", width=3)
            if product.price is not None:
                left, top, _, _ = product.box
                canvas.text((left + 6, top + 4), f"{product.price:.2f}", "red")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            image.save(folder / f"scored-{number}.png")
        except OSError as error:
            raise InputError(f"Cannot draw in {folder}: {error}. Name another folder.") from None


if __name__ == "__main__":
    sys.exit(main())
