"""What the image workloads need beside a config: Qwen2.5-VL's processor round any ChatML tokenizer, and pages."""

import random
from pathlib import Path
from typing import Any

PAGE = (1120, 1568)
PAGE_TOKENS = (PAGE[0] // 28) * (PAGE[1] // 28)
MARKERS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_processor(tokenizer_folder: Path, folder: Path) -> dict[str, int]:
    """Returns the markers' ids, for the model's config."""
    from transformers import AutoTokenizer, Qwen2_5_VLProcessor, Qwen2VLImageProcessor, Qwen2VLVideoProcessor

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    tokenizer.add_tokens(list(MARKERS.values()), special_tokens=True)
    images = Qwen2VLImageProcessor(size={"shortest_edge": 56 * 56, "longest_edge": PAGE[0] * PAGE[1]})
    Qwen2_5_VLProcessor(images, tokenizer, Qwen2VLVideoProcessor(), chat_template=TEMPLATE).save_pretrained(folder)
    return {name: tokenizer.convert_tokens_to_ids(token) for name, token in MARKERS.items()}


def write_page(path: Path, seed: int) -> None:
    from PIL import Image, ImageDraw

    image, draw = Image.new("RGB", PAGE, "white"), random.Random(seed)
    pen = ImageDraw.Draw(image)
    for _ in range(300):
        x, y = draw.randrange(PAGE[0]), draw.randrange(PAGE[1])
        pen.rectangle((x, y, x + 120, y + 80), tuple(draw.choices(range(256), k=3)))
        pen.text((x + 10, y + 10), f"{draw.uniform(0, 20):.2f}", "black")
    image.save(path, quality=90)


def with_pixels(rows: list[dict[str, Any]], model: str) -> list[dict[str, Any]]:
    """The Trainer's micro-batches of one row. They are decoded beforehand, which zeroloop's are not."""
    import torch
    from PIL import Image
    from transformers import AutoProcessor

    processor, pixels, batches = AutoProcessor.from_pretrained(model), {}, []
    for row in rows:
        (path,), ids = row["images"], torch.tensor([row["input_ids"]])
        if path not in pixels:
            pixels[path] = processor.image_processor(Image.open(path), return_tensors="pt")
        marks = (ids == processor.image_token_id).int()
        batches.append(
            {"input_ids": ids, "labels": torch.tensor([row["labels"]]), "mm_token_type_ids": marks, **pixels[path]}
        )
    return batches
