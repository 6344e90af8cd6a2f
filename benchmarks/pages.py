"""What the image workloads need: synthetic pages, and Qwen2.5-VL's processor built around any ChatML tokenizer.

The libraries are imported where they are used, because workloads.py reads the constants here and must import quickly.
"""

import random
from pathlib import Path

PAGE_WIDTH = 1120
PAGE_HEIGHT = 1568
PAGE_PIXELS = PAGE_WIDTH * PAGE_HEIGHT
TOKEN_SIDE = 28  # Qwen2.5-VL makes one token of each square of this many pixels a side
PAGE_TOKENS = (PAGE_WIDTH // TOKEN_SIDE) * (PAGE_HEIGHT // TOKEN_SIDE)
MIN_PIXELS = (2 * TOKEN_SIDE) ** 2
PRICE_TAGS = 300  # on each page
SPECIAL_TOKENS = {  # by their key in the model's config
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_processor(tokenizer_folder: Path, model_folder: Path) -> dict[str, int]:
    """Returns the special tokens' ids, for the model's config."""
    from transformers import AutoTokenizer, Qwen2_5_VLProcessor, Qwen2VLImageProcessor, Qwen2VLVideoProcessor

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    tokenizer.add_tokens(list(SPECIAL_TOKENS.values()), special_tokens=True)
    # Despite their names, these two limit an image's area.
    image_processor = Qwen2VLImageProcessor(size={"shortest_edge": MIN_PIXELS, "longest_edge": PAGE_PIXELS})
    processor = Qwen2_5_VLProcessor(image_processor, tokenizer, Qwen2VLVideoProcessor(), chat_template=CHAT_TEMPLATE)
    processor.save_pretrained(model_folder)
    return {key: tokenizer.convert_tokens_to_ids(token) for key, token in SPECIAL_TOKENS.items()}


def write_page(path: Path, seed: int) -> None:
    from PIL import Image, ImageDraw

    rng = random.Random(seed)
    image = Image.new("RGB", (PAGE_WIDTH, PAGE_HEIGHT), "white")
    canvas = ImageDraw.Draw(image)
    for _ in range(PRICE_TAGS):
        x = rng.randrange(PAGE_WIDTH)
        y = rng.randrange(PAGE_HEIGHT)
        colour = tuple(rng.choices(range(256), k=3))
        canvas.rectangle((x, y, x + 120, y + 80), colour)
        canvas.text((x + 10, y + 10), f"{rng.uniform(0, 20):.2f}", "black")
    image.save(path, quality=90)
