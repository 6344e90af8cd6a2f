"""A model's own processor: the tokens that stand for an image, and the tensors of its pixels."""

import math
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from zeroloop.config import UserError
from zeroloop.dataset.images import DECODERS, ImageRef
from zeroloop.dataset.record import BadRow


class Processor:
    def __init__(self, processor: Any) -> None:
        self.own, self.token, self.token_id = processor, processor.image_token, processor.image_token_id
        self.by_area = hasattr(processor.image_processor, "merge_size")  # Qwen's kind: a token for each square
        self.texts: dict[Any, tuple[str, int]] = {}

    def call(self, images: list[Any]) -> Any:
        text = self.token * len(images)
        return self.own(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")

    def text_of(self, picture: ImageRef) -> str:
        """What the processor writes for the picture, learnt from a blank of its size. It notes its `tokens`."""
        from PIL import Image

        width, height = picture.size
        try:
            patches = getattr(self.own.image_processor, "get_number_of_image_patches", None)
            key = patches(height, width, {}) if self.by_area and patches else (width, height)
            if key not in self.texts:
                ids = self.call([Image.new("RGB", (width, height))])["input_ids"][0].tolist()
                text = self.own.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
                self.texts[key] = text, ids.count(self.token_id)
        except ValueError as error:
            raise BadRow(f"the model cannot take {picture.name}, of {width} x {height}: {error}. Crop it.") from None
        (text, picture.tokens), picture.processor = self.texts[key], self
        return text

    def within(self, sequence: Mapping[str, Any]) -> list[ImageRef]:
        """The images of a sequence that was cut short, without those that it has lost whole."""
        left = np.count_nonzero(sequence["input_ids"] == self.token_id)
        for count, picture in enumerate(sequence["images"]):
            if not left:
                return list(sequence["images"][:count])
            if left < picture.tokens:
                raise BadRow(
                    f"cutoff_len {len(sequence['input_ids'])} would cut through {picture.name}, which takes "
                    f"{picture.tokens:,} tokens. Raise cutoff_len, or lower image_max_pixels."
                )
            left -= picture.tokens
        return list(sequence["images"])

    def check(self, row: Iterable[Mapping[str, Any]]) -> None:
        """The model fills every image token, so one too many or too few would shift all the images after it."""
        for sequence in row:
            found = np.count_nonzero(np.asarray(sequence["input_ids"]) == self.token_id)
            if found != (wanted := sum(picture.tokens for picture in sequence.get("images", ()))):
                raise BadRow(
                    f"the row has {found:,} image tokens where its images take {wanted:,}. Remove any {self.token} "
                    "that is typed in an answer or in plain text; an edited data.py must keep a sequence's `images`."
                )

    def pixels(self, pictures: Sequence[ImageRef], input_ids: Any = None) -> dict[str, Any]:
        """The model's inputs as if one row held all the pictures. Given `input_ids`, also their marks in those."""
        with ThreadPoolExecutor(DECODERS) as pool:
            inputs = self.call(list(pool.map(ImageRef.decode, pictures)))
        if (inputs["input_ids"] == self.token_id).sum() != sum(picture.tokens for picture in pictures):
            raise UserError(
                f"{type(self.own).__name__} gives {pictures[0].name} another length than its size implies. "
                "Set micro_batch_tokens to 1, and turn off any cropping by content in the processor's config."
            )
        marks = inputs.keys() & {"token_type_ids", "mm_token_type_ids"}
        pixels = {name: value for name, value in inputs.items() if name not in {"input_ids", "attention_mask", *marks}}
        return pixels if input_ids is None else pixels | dict.fromkeys(marks, (input_ids == self.token_id).long())

    def limits(self) -> dict[str, int]:
        """The settings that would give this processor its sizes, where any would."""
        size = self.own.image_processor.size
        least, most = size.get("shortest_edge"), size.get("longest_edge")
        if self.by_area and least and most:
            return {"image_min_pixels": least, "image_max_pixels": most}
        return {"image_max_pixels": most**2} if most and not least else {}

    def resizing(self) -> str:
        limits = self.limits()
        if "image_min_pixels" in limits:
            return "resized to between {image_min_pixels:,} and {image_max_pixels:,} pixels".format(**limits)
        if limits:
            return f"resized to {math.isqrt(limits['image_max_pixels']):,} pixels along the longer side"
        return "resized as the model's processor sees fit; image_max_pixels and image_min_pixels do not apply to it"
