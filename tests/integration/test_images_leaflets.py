"""The leaflet example's pages, recipes and scorer."""

import json
import random

import pytest
import yaml
from PIL import Image
from support.harness import ROOT
from support.images import write_jsonl

from examples.leaflets import make_pages, score
from zeroloop.config import Settings, read_settings

LEFT = {"price": "1.99", "box": [0, 0, 400, 500]}
RIGHT = {"price": "2.49", "box": [500, 500, 1000, 1000]}
PERFECT = json.dumps([LEFT, RIGHT])


@pytest.fixture
def predictions(tmp_path):
    """Writes a predictions.jsonl with a line for each answer. Every line's page holds LEFT and RIGHT."""
    Image.new("RGB", (2000, 1000), "white").save(tmp_path / "page.png")

    def write(*answers, name="after"):
        line = {"reference": PERFECT, "images": [str(tmp_path / "page.png")]}
        return write_jsonl(tmp_path / f"{name}.jsonl", [line | {"prediction": answer} for answer in answers])

    return write


def metrics_of(path, **keys):
    config = score.MetricsConfig(**keys)
    return score.compute_metrics(score.read_pages(path, config), config)


def test_pages_follow_the_seed_and_their_boxes_hold_their_cards(tmp_path):
    for folder, seed in (("a", 0), ("b", 0), ("c", 1)):
        make_pages.write_split(tmp_path / folder, "train", page_count=3, side=200, grid=2, seed=seed)
    for name in ("train.jsonl", "pages/train-2.png"):
        first, again, other = ((tmp_path / folder / name).read_bytes() for folder in "abc")
        assert first == again != other
    page, products = make_pages.draw_page(random.Random(0), side=1000, grid=3)  # so that boxes are in pixels
    assert products
    for x1, y1, x2, y2 in (product["box"] for product in products):
        assert page.getpixel((x1 + 5, y1 + 5)) == page.getpixel((x2 - 5, y2 - 5)) != page.getpixel((0, 0))
        assert page.getpixel((x1 - 3, y1 - 3)) == page.getpixel((x2 + 3, y2 + 3)) == page.getpixel((0, 0))


@pytest.mark.parametrize("name", ["cpu.yaml", "qwen_32b.yaml"])
def test_recipes_are_valid(name):
    assert read_settings(Settings, [str(ROOT / "examples" / "leaflets" / name)]).freeze_vision_tower


def test_metrics_equal_those_worked_out_by_hand(predictions):
    loose = {"price": "9.99", "box": [0, 0, 400, 300]}  # 0.6 of the left box, at a wrong price
    path = predictions(json.dumps([loose, RIGHT, RIGHT, {"box": [5, 5, 1, 1]}]), "I see milk.", PERFECT[:-9])
    assert metrics_of(path) == pytest.approx(
        {
            "precision@0.5": 2 / 4,
            "recall@0.5": 2 / 6,
            "precision@0.8": 1 / 4,
            "recall@0.8": 1 / 6,
            "price_accuracy": 1 / 2,
            "parsed": 1 / 3,
        }
    )


@pytest.mark.parametrize("wrapping", ["%s", "```json\n%s\n```", "I see [two] items: %s. Done {ok}", '{"items": %s}'])
def test_json_is_found_in_its_wrapping(predictions, wrapping):
    assert set(metrics_of(predictions(wrapping % PERFECT)).values()) == {1.0}


# Within 768 x 768 pixels, Qwen sees a page of 2000 x 1000 at 1064 x 532.
@pytest.mark.parametrize(("scale", "width", "height"), [("pixels", 2000, 1000), ("resized", 1064, 532)])
def test_box_scales(predictions, scale, width, height):
    boxes = [0, 0, 0.4 * width, height / 2], [width / 2, height / 2, width, height]
    path = predictions(json.dumps([{"box": box} for box in boxes]))
    assert metrics_of(path, prediction_scale=scale, iou_thresholds=[0.999])["recall@0.999"] == 1
    assert metrics_of(path)["recall@0.8"] == 0


@pytest.mark.parametrize(
    ("written", "price"),
    [(2, 2), ("$1.99", 1.99), ("1,99 €", 1.99), ("1,299.50", 1299.5), ("1.299", 1299), ("$.99", 0.99), ("free", None)],
)
def test_prices(written, price):
    assert score.parse_price(written) == price


def test_exit_status_and_drawing(tmp_path, predictions, capsys):
    half = str(predictions(json.dumps([LEFT]), name="half"))
    whole = str(predictions(PERFECT))
    assert score.main([whole, "--baseline", half]) == 0
    assert score.main([half, "--draw", str(tmp_path / "drawn")]) == 0
    drawn = Image.open(tmp_path / "drawn" / "scored-1.png")
    assert drawn.getpixel((799, 250)) == (255, 0, 0)  # the predicted box is red
    assert drawn.getpixel((1001, 750)) == (0, 128, 0)  # the missed one stays green
    assert score.main([half, "--baseline", whole]) == 1
    assert "recall@0.5 is more than 0.02 below the baseline" in capsys.readouterr().err
    assert score.main([str(predictions("nothing"))]) == 1
    assert "recall@0.5 is below its minimum" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rules", "line", "message"),
    [
        ({"iou": 0.5}, "", "its keys are iou_thresholds"),
        ({"iou_thresholds": []}, "", "at least one number"),
        ({"iou_thresholds": [50]}, "", "from 0 to 1"),
        ({"prediction_scale": "percent"}, "", "must be one of pixels"),
        ({"minimum": {"recall@0.6": 0.1}}, "", "a minimum for recall@0.6"),
        ({"box_keys": ["bbox"]}, "", "line 1: the reference is no JSON list of boxes"),
        ({}, '{"prediction": ""}', "after.jsonl, line 2"),
    ],
)
def test_bad_input_exits_with_status_2(tmp_path, predictions, capsys, rules, line, message):
    path = predictions(PERFECT)
    path.write_text(path.read_text() + line)
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    assert score.main([str(path), "--metrics", str(tmp_path / "rules.yaml")]) == 2
    assert message in capsys.readouterr().err
