"""A wrapper around a vision-language model's Hugging Face processor: an image's tokens, and its pixel tensors."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from zeroloop.config import UserError
from zeroloop.dataset.images import DECODE_THREADS, ImageRef
from zeroloop.dataset.record import BadRow

if TYPE_CHECKING:
    from PIL.Image import Image as PILImage
    from torch import Tensor
    from transformers import BatchFeature, ProcessorMixin

# The model inputs that are 1 at image tokens and 0 elsewhere.
TOKEN_TYPE_INPUTS = {"token_type_ids", "mm_token_type_ids"}


class Expansion(NamedTuple):
    """What the processor writes in place of the chat template's single image token."""

    text: str
    num_image_tokens: int


def feature_token_id(processor: ProcessorMixin) -> int:
    """The token whose places the model fills with an image's features.

    Gemma 3's processor gives <start_of_image> as its `image_token_id`, and has the right one in `image_token_ids`.
    """
    token_ids = processor.image_token_ids
    return token_ids[0] if len(token_ids) == 1 else processor.image_token_id  # a longer list has delimiters too


class Processor:
    def __init__(self, processor: ProcessorMixin) -> None:
        self.hf_processor = processor
        self.token: str = processor.image_token
        self.token_id = feature_token_id(processor)
        # Qwen's processors keep the aspect ratio, and spend one token on each square of pixels.
        self.resizes_by_area = hasattr(processor.image_processor, "merge_size")
        self.expansions: dict[int | tuple[int, int], Expansion] = {}  # cached by number of patches, or by size

    def process(self, images: list[PILImage]) -> BatchFeature:
        """Run the processor on a text that holds only these images."""
        text = self.token * len(images)
        return self.hf_processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")

    def expand(self, image: ImageRef) -> Expansion:
        """The image's tokens. They depend only on its size, so a blank image stands in and nothing is decoded."""
        from PIL import Image

        width, height = image.size
        count_patches = getattr(self.hf_processor.image_processor, "get_number_of_image_patches", None)
        try:
            key = count_patches(height, width, {}) if self.resizes_by_area and count_patches else (width, height)
            if key not in self.expansions:
                blank = Image.new("RGB", (width, height))
                input_ids = self.process([blank])["input_ids"][0].tolist()
                text = self.hf_processor.tokenizer.decode(input_ids, clean_up_tokenization_spaces=False)
                self.expansions[key] = Expansion(text, input_ids.count(self.token_id))
        except ValueError as error:
            raise BadRow(f"the model cannot take {image.name}, of {width} x {height}: {error}. Crop it.") from None
        return self.expansions[key]

    def within(self, sequence: Mapping[str, Any]) -> list[ImageRef]:
        """The images whose tokens are still in a truncated sequence. Raises if the cut goes through an image."""
        remaining_tokens = np.count_nonzero(sequence["input_ids"] == self.token_id)
        kept_images = []
        for image in sequence["images"]:
            if not remaining_tokens:
                break
            if remaining_tokens < image.tokens:
                raise BadRow(
                    f"cutoff_len {len(sequence['input_ids'])} would cut through {image.name}, which takes "
                    f"{image.tokens:,} tokens. Raise cutoff_len, or lower image_max_pixels."
                )
            remaining_tokens -= image.tokens
            kept_images.append(image)
        return kept_images

    def check_image_tokens(self, sequences: Iterable[Mapping[str, Any]]) -> None:
        """The model fills image tokens with image features in order, so a wrong count would shift all later images."""
        for sequence in sequences:
            actual = np.count_nonzero(np.asarray(sequence["input_ids"]) == self.token_id)
            expected = sum(image.tokens for image in sequence.get("images", ()))
            if actual != expected:
                raise BadRow(
                    f"the row has {actual:,} image tokens where its images take {expected:,}. Remove any {self.token} "
                    "that is typed in an answer or in plain text; an edited data.py must keep a sequence's `images`."
                )

    def pixels(self, images: Sequence[ImageRef], input_ids: Tensor | None = None) -> dict[str, Tensor]:
        """Decode the images, and return the model's image inputs, such as pixel_values, as if one row held them all.

        Given `input_ids` [B, T], the result also has the token type ids [B, T] of a model that takes them.
        """
        with ThreadPoolExecutor(DECODE_THREADS) as pool:
            inputs = self.process(list(pool.map(ImageRef.decode, images)))

        num_image_tokens = (inputs["input_ids"] == self.token_id).sum()
        if num_image_tokens != sum(image.tokens for image in images):
            raise UserError(
                f"{type(self.hf_processor).__name__} gives {images[0].name} another length than its size implies. "
                "Set micro_batch_tokens to 1, and turn off any cropping by content in the processor's config."
            )

        text_inputs = {"input_ids", "attention_mask", *TOKEN_TYPE_INPUTS}
        image_inputs = {name: value for name, value in inputs.items() if name not in text_inputs}
        if input_ids is not None:
            for name in inputs.keys() & TOKEN_TYPE_INPUTS:
                image_inputs[name] = (input_ids == self.token_id).long()
        return image_inputs

    def limits(self) -> dict[str, int]:
        """The image_min_pixels and image_max_pixels that match this processor's sizes, as far as they apply to it."""
        size = self.hf_processor.image_processor.size or {}  # Gemma 4's has a number of tokens instead
        shortest_edge = size.get("shortest_edge")
        longest_edge = size.get("longest_edge")
        if self.resizes_by_area and shortest_edge and longest_edge:  # Qwen stores areas under these names
            return {"image_min_pixels": shortest_edge, "image_max_pixels": longest_edge}
        if longest_edge and not shortest_edge:
            return {"image_max_pixels": longest_edge**2}
        return {}

    def describe_resizing(self) -> str:
        """The end of the dataset report's sentence "Images are ..."."""
        limits = self.limits()
        if "image_min_pixels" in limits:
            return f"resized to between {limits['image_min_pixels']:,} and {limits['image_max_pixels']:,} pixels"
        if limits:
            return f"resized to {math.isqrt(limits['image_max_pixels']):,} pixels along the longer side"
        return "resized as the model's processor sees fit; image_max_pixels and image_min_pixels do not apply to it"
