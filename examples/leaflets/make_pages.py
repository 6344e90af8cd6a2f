"""Draw synthetic leaflet pages, and write rows that ask for each product's name, price and box.

python examples/leaflets/make_pages.py runs/leaflets/data
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

PRODUCTS = ["milk", "bread", "rice", "tea", "soap", "eggs", "jam", "pasta", "juice", "honey", "salt", "cheese"]
QUESTION = "<image>List the products as JSON, with name, price and box (x1, y1, x2, y2, from 0 to 1000)."


def draw_page(draw: random.Random, side: int, grid: int) -> tuple[Image.Image, list[dict[str, Any]]]:
    """Cards in about half the cells of a grid, listed in reading order."""
    page = Image.new("RGB", (side, side), tuple(draw.randint(225, 255) for _ in range(3)))
    pen, cell, products = ImageDraw.Draw(page), side / grid, []
    font = ImageFont.load_default(cell / 6)
    for place in sorted(draw.sample(range(grid**2), draw.randint(1, max(1, grid**2 // 2)))):
        left, top = place % grid * cell, place // grid * cell
        margins = [draw.uniform(0.03, 0.15) * cell for _ in range(4)]
        x1, y1, x2, y2 = left + margins[0], top + margins[1], left + cell - margins[2], top + cell - margins[3]
        name, price = draw.choice(PRODUCTS), f"{draw.randint(0, 9)}.{draw.randint(1, 9)}9"
        colour = tuple(draw.randint(120, 220) for _ in range(3))
        pen.rectangle((x1, y1, x2, y2), colour, "black", 2)
        pen.text(((x1 + x2) / 2, y1 + 0.3 * (y2 - y1)), name, "black", font, "mm")
        pen.text(((x1 + x2) / 2, y1 + 0.7 * (y2 - y1)), f"${price}", "darkred", font, "mm")
        products.append({"name": name, "price": price, "box": [round(1000 * at / side) for at in (x1, y1, x2, y2)]})
    return page, products


def write_split(folder: Path, split: str, count: int, side: int, grid: int, seed: int) -> None:
    (folder / "pages").mkdir(parents=True, exist_ok=True)
    with (folder / f"{split}.jsonl").open("w") as file:
        for number in range(count):
            page, products = draw_page(random.Random(f"{seed} {split} {number}"), side, grid)
            page.save(folder / (name := f"pages/{split}-{number}.png"))
            answer = json.dumps(products, separators=(",", ":"))
            messages = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": answer}]
            file.write(json.dumps({"messages": messages, "images": [name]}) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--train", type=int, default=64, help="pages to train on")
    parser.add_argument("--held_out", type=int, default=8, help="pages to score")
    parser.add_argument("--side", type=int, default=512, help="a page's width and height, in pixels")
    parser.add_argument("--grid", type=int, default=2, help="cells along each side")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if min(options.train, options.held_out, options.grid) < 1 or options.side < 48 * options.grid:
        parser.error("The counts must be at least 1, and --side at least 48 pixels for each cell of --grid.")
    for split in ("train", "held_out"):
        write_split(options.folder, split, getattr(options, split), options.side, options.grid, options.seed)
    print(f"Wrote {options.train} + {options.held_out} pages in {options.folder}")


if __name__ == "__main__":
    main()
