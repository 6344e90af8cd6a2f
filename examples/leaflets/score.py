"""Score the boxes and prices in the predictions.jsonl of `zeroloop evaluate`.

    python examples/leaflets/score.py after/predictions.jsonl --baseline before/predictions.jsonl --draw after/pages

The exit status is 1 below a minimum or on a regression against the baseline, and 2 for a mistake in the input.
"""

import argparse
import json
import math
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml
from PIL import Image, ImageDraw, ImageOps

SCALES = ("pixels", "resized", "thousandths")


class Mistake(Exception):
    """Something is wrong with a file that was given, as opposed to a model's answer."""


@dataclass
class Rules:
    """The keys of metrics.yaml."""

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
    box: list[float] | None  # in the file's pixels; None if it is malformed, so that it matches nothing
    price: float | None


@dataclass
class Page:
    image: str
    truth: list[Product]
    predicted: list[Product] | None  # None if the answer cannot be parsed


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e12


def read_rules(path: Path) -> Rules:
    try:
        rules = Rules(**yaml.safe_load(path.read_text(encoding="utf-8")))
        numbers = [rules.iou_thresholds[0], *rules.iou_thresholds, *rules.minimum.values(), rules.max_drop]
    except (OSError, ValueError, yaml.YAMLError, TypeError, AttributeError, LookupError) as error:
        keys = ", ".join(each.name for each in fields(Rules))
        raise Mistake(f"Cannot use {path}: {error}. Model it on the example's; its keys are {keys}.") from None
    if not all(is_number(each) and 0 <= each <= 1 for each in numbers):
        raise Mistake(f"{path}: iou_thresholds, minimum and max_drop take numbers from 0 to 1.")
    if not all(map(is_number, (rules.price_tolerance, rules.image_min_pixels, rules.image_max_pixels))):
        raise Mistake(f"{path}: price_tolerance and the pixel limits take numbers, written like 0.005 and 589824.")
    if rules.prediction_scale not in SCALES or rules.reference_scale not in SCALES:
        raise Mistake(f"{path}: a scale must be one of {', '.join(SCALES)}.")
    return rules


def find_items(text: str, box_keys: Sequence[str]) -> list[dict[str, Any]] | None:
    """The first list of objects in the text, be it bare, fenced, amid prose or under a key; or a lone product."""
    decoder, at = json.JSONDecoder(), 0
    while opening := re.compile(r'\[\s*[{\]]|\{\s*"').search(text, at):
        try:
            value, at = decoder.raw_decode(text, opening.start())
        except (ValueError, RecursionError):
            return None  # it is cut short or broken, and the objects inside must not pass for the whole answer
        if isinstance(value, dict) and any(key in value for key in box_keys):
            return [value]
        for each in value.values() if isinstance(value, dict) else [value]:
            if isinstance(each, list) and all(isinstance(item, dict) for item in each):
                return each
    return None


def read_price(written: Any) -> float | None:
    """From 1.99, "$1.99", "1,99 €" or "1,299.00"."""
    if is_number(written):
        return written
    found = re.search(r"(\d{1,3}(?:[.,]\d{3})+|\d*)(?:[.,](\d{1,2}))?(?<=\d)(?!\d)", str(written))
    return float(f"{re.sub('[.,]', '', found[1]) or 0}.{found[2] or 0}") if found else None


def extent(scale: str, size: tuple[int, int], rules: Rules) -> tuple[int, int]:
    """The page's width and height in a scale's units."""
    if scale == "resized":
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        return smart_resize(size[1], size[0], 28, rules.image_min_pixels, rules.image_max_pixels)[::-1]
    return size if scale == "pixels" else (1000, 1000)


def read_products(text: str, scale: str, size: tuple[int, int], rules: Rules) -> list[Product] | None:
    if (items := find_items(text, rules.box_keys)) is None:
        return None
    factors = [own / units for own, units in zip(size, extent(scale, size, rules), strict=True)] * 2
    products = []
    for item in items:
        box: Any = next((item[key] for key in rules.box_keys if key in item), None)
        good = isinstance(box, list) and len(box) == 4 and all(map(is_number, box))
        good = good and box[0] < box[2] and box[1] < box[3]
        scaled = [at * factor for at, factor in zip(box, factors, strict=True)] if good else None
        products.append(Product(scaled, read_price(item.get("price"))))
    return products


def open_page(path: str) -> Image.Image:
    with Image.open(path) as image:
        return ImageOps.exif_transpose(image).convert("RGB")  # upright, as the model saw it


def read_pages(path: Path, rules: Rules) -> list[Page]:
    pages = []
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, ValueError) as error:
        raise Mistake(f"Cannot read {path}: {error}. Name the predictions.jsonl of `zeroloop evaluate`.") from None
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            (image,) = row["images"]
            size = open_page(image).size
            truth = read_products(row["reference"], rules.reference_scale, size, rules)
            predicted = read_products(row["prediction"] or "", rules.prediction_scale, size, rules)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Mistake(
                f"{path}, line {number}: {error!r}. Each line needs prediction, reference and one path in images."
            ) from None
        if truth is None or not all(product.box for product in truth):
            raise Mistake(f"{path}, line {number}: the reference is no JSON list of boxes. Mend it, or box_keys.")
        pages.append(Page(image, truth, predicted))
    if not pages:
        raise Mistake(f"{path} is empty. Run `zeroloop evaluate` again.")
    return pages


def iou(one: Sequence[float], other: Sequence[float]) -> float:
    shared = math.prod(max(0, min(one[axis + 2], other[axis + 2]) - max(one[axis], other[axis])) for axis in (0, 1))
    return shared / (sum((box[2] - box[0]) * (box[3] - box[1]) for box in (one, other)) - shared)


def matches(page: Page, threshold: float) -> list[tuple[Product, Product]]:
    """Pairs of a true and a predicted product, best overlap first. Each is used once, so a repeat is a false one."""
    predicted = page.predicted or []
    overlaps = [
        (iou(true.box, guess.box), first, second)
        for first, true in enumerate(page.truth)
        for second, guess in enumerate(predicted)
        if true.box and guess.box
    ]
    taken: dict[int, int] = {}
    for overlap, first, second in sorted(overlaps, reverse=True):
        if overlap >= threshold and first not in taken and second not in taken.values():
            taken[first] = second
    return [(page.truth[first], predicted[second]) for first, second in taken.items()]


def score(pages: list[Page], rules: Rules) -> dict[str, float]:
    """Over all products together. A page whose answer cannot be parsed has missed every one of its own."""
    true, predicted = sum(len(page.truth) for page in pages), sum(len(page.predicted or ()) for page in pages)
    pairs = {each: [pair for page in pages for pair in matches(page, each)] for each in rules.iou_thresholds}
    metrics = {}
    for threshold, found in pairs.items():
        metrics[f"precision@{threshold}"] = len(found) / max(1, predicted)
        metrics[f"recall@{threshold}"] = len(found) / max(1, true)
    priced = [(one.price, other.price) for one, other in pairs[rules.iou_thresholds[0]] if one.price is not None]
    right = sum(guess is not None and abs(price - guess) <= rules.price_tolerance for price, guess in priced)
    metrics["price_accuracy"] = right / max(1, len(priced))
    metrics["parsed"] = sum(page.predicted is not None for page in pages) / len(pages)
    return metrics


def draw(pages: list[Page], folder: Path) -> None:
    """The truth in green, and the predictions with their prices in red."""
    for number, page in enumerate(pages, 1):
        image = open_page(page.image)
        pen = ImageDraw.Draw(image)
        for products, colour in ((page.truth, "green"), (page.predicted or [], "red")):
            for product in products:
                if product.box:
                    pen.rectangle(product.box, outline=colour, width=3)
                    if colour == "red" and product.price is not None:
                        pen.text((product.box[0] + 6, product.box[1] + 4), f"{product.price:.2f}", colour)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            image.save(folder / f"scored-{number}.png")
        except OSError as error:
            raise Mistake(f"Cannot draw in {folder}: {error}. Name another folder.") from None


def judge(predictions: Path, rules: Rules, baseline: Path | None, drawings: Path | None) -> list[str]:
    """Print the metrics, and return what is wrong with them."""
    pages = read_pages(predictions, rules)
    metrics, before = score(pages, rules), dict[str, float]()
    if unknown := rules.minimum.keys() - metrics.keys():
        raise Mistake(f"There is a minimum for {min(unknown)}, but the metrics are {', '.join(metrics)}. Rename it.")
    if baseline:
        earlier = read_pages(baseline, rules)
        if [page.truth for page in earlier] != [page.truth for page in pages]:
            raise Mistake(f"{baseline} holds other pages than {predictions}. Evaluate both on the same rows.")
        before = score(earlier, rules)
    if drawings:
        draw(pages, drawings)
    for name, value in metrics.items():
        print(f"{name:16}{value:.3f}" + (f"  (baseline {before[name]:.3f})" if before else ""))
    low = [f"{name} is below its minimum, {least}" for name, least in rules.minimum.items() if metrics[name] < least]
    fallen = [name for name in before if round(before[name] - metrics[name], 9) > rules.max_drop]
    return low + [f"{name} is more than {rules.max_drop} below the baseline" for name in fallen]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("predictions", type=Path)
    parser.add_argument("--metrics", type=Path, default=Path(__file__).with_name("metrics.yaml"), help="the rules")
    parser.add_argument("--baseline", type=Path, help="another model's predictions for the same rows")
    parser.add_argument("--draw", type=Path, metavar="FOLDER", help="write each page with its boxes here")
    options = parser.parse_args(arguments)
    try:
        failures = judge(options.predictions, read_rules(options.metrics), options.baseline, options.draw)
    except Mistake as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    for failure in failures:
        print(f"failed: {failure}", file=sys.stderr)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
