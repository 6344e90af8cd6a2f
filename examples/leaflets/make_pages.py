"""Draw synthetic leaflet pages, and write rows that ask for each product's name, price and box.

python examples/leaflets/make_pages.py runs/leaflets/data
"""

import argparse
import json
import random
from pathlib import Path
from typing import TypedDict

from PIL import Image, ImageDraw, ImageFont

PRODUCT_NAMES = ["milk", "bread", "rice", "tea", "soap", "eggs", "jam", "pasta", "juice", "honey", "salt", "cheese"]
BOX_SCALE = 1000  # a box is given in thousandths of the page's side
QUESTION = f"<image>List the products as JSON, with name, price and box (x1, y1, x2, y2, from 0 to {BOX_SCALE})."
MIN_CELL_PIXELS = 48


class Product(TypedDict):
    name: str
    price: str
    box: list[int]  # x1, y1, x2, y2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--train", type=int, default=64, help="pages to train on")
    parser.add_argument("--held_out", type=int, default=8, help="pages to evaluate on")
    parser.add_argument("--side", type=int, default=512, help="a page's width and height, in pixels")
    parser.add_argument("--grid", type=int, default=2, help="cells along each side")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if min(args.train, args.held_out, args.grid) < 1 or args.side < MIN_CELL_PIXELS * args.grid:
        parser.error(
            f"The counts must be at least 1, and --side at least {MIN_CELL_PIXELS} pixels for each cell of --grid."
        )
    write_split(args.folder, "train", args.train, args.side, args.grid, args.seed)
    write_split(args.folder, "held_out", args.held_out, args.side, args.grid, args.seed)
    print(f"Wrote {args.train} + {args.held_out} pages in {args.folder}")


def write_split(folder: Path, split: str, page_count: int, side: int, grid: int, seed: int) -> None:
    """Write the images to pages/, and a conversation about each to `split`.jsonl."""
    (folder / "pages").mkdir(parents=True, exist_ok=True)
    with (folder / f"{split}.jsonl").open("w") as file:
        for index in range(page_count):
            rng = random.Random(f"{seed} {split} {index}")  # so a page does not depend on how many there are
            page, products = draw_page(rng, side, grid)
            image_path = f"pages/{split}-{index}.png"  # relative to the data file
            page.save(folder / image_path)
            answer = json.dumps(products, separators=(",", ":"))
            messages = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": answer}]
            file.write(json.dumps({"messages": messages, "images": [image_path]}) + "\n")


def draw_page(rng: random.Random, side: int, grid: int) -> tuple[Image.Image, list[Product]]:
    """A page with product cards in up to half the cells of a grid, and its products in reading order."""
    page = Image.new("RGB", (side, side), random_colour(rng, 225, 255))
    canvas = ImageDraw.Draw(page)
    cell_side = side / grid
    font = ImageFont.load_default(cell_side / 6)
    cell_count = grid**2
    card_count = rng.randint(1, max(1, cell_count // 2))

    products = []
    for cell in sorted(rng.sample(range(cell_count), card_count)):
        row, column = divmod(cell, grid)
        x1, y1, x2, y2 = random_box(rng, column * cell_side, row * cell_side, cell_side)
        name = rng.choice(PRODUCT_NAMES)
        price = f"{rng.randint(0, 9)}.{rng.randint(1, 9)}9"
        canvas.rectangle((x1, y1, x2, y2), fill=random_colour(rng, 120, 220), outline="black", width=2)
        centre_x = (x1 + x2) / 2
        canvas.text((centre_x, y1 + 0.3 * (y2 - y1)), name, fill="black", font=font, anchor="mm")
        canvas.text((centre_x, y1 + 0.7 * (y2 - y1)), f"${price}", fill="darkred", font=font, anchor="mm")
        box = [round(BOX_SCALE * coordinate / side) for coordinate in (x1, y1, x2, y2)]
        products.append(Product(name=name, price=price, box=box))
    return page, products


def random_box(rng: random.Random, left: float, top: float, cell_side: float) -> tuple[float, float, float, float]:
    """A box inside a cell, with a random margin on each side."""

    def margin() -> float:
        return rng.uniform(0.03, 0.15) * cell_side

    return left + margin(), top + margin(), left + cell_side - margin(), top + cell_side - margin()


def random_colour(rng: random.Random, darkest: int, lightest: int) -> tuple[int, ...]:
    return tuple(rng.randint(darkest, lightest) for _ in range(3))


if __name__ == "__main__":
    main()
