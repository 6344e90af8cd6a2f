"""What an image-text model adds to a micro-batch: pixels, features in the place of image tokens, and positions."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from zeroloop.config import Settings
from zeroloop.config.messages import UserError
from zeroloop.dataset.collation import Batch
from zeroloop.model.loading import load_processor, vision_parts

TYPE_IDS = ("token_type_ids", "mm_token_type_ids")  # how processors mark the image tokens for their models
SAMPLE_SIZE = (168, 112)  # small, yet more than one of Qwen's windows, and not square


class Vision:
    def __init__(self, model: Any, settings: Settings, device: torch.device) -> None:
        # Without a known language model, all of it would count as the projector, and be frozen.
        if model.get_decoder() in (model, model.base_model) or not hasattr(model.config, "image_token_id"):
            raise UserError(
                f"{type(model).__name__} does not show which part is its language model, or which token an image's. "
                "Choose a model like Qwen2.5-VL or SmolVLM."
            )
        self.model, self.settings, self.device = model, settings, device
        self.token_id, parts = model.config.image_token_id, tuple(f"{name}." for name in vision_parts(model))
        self.trained = any(
            each.requires_grad for name, each in model.named_parameters() if f"{name}.".startswith(parts)
        )
        self.three_axes = hasattr(model.base_model, "get_rope_index")

    @cached_property
    def sample(self) -> dict[str, Tensor]:
        """All that the model's own processor makes of a small image and a few words."""
        from PIL import Image

        processor = load_processor(self.settings, 1, max(SAMPLE_SIZE) ** 2)
        noise = np.random.default_rng(0).integers(256, size=(*SAMPLE_SIZE, 3), dtype=np.uint8)
        text = f"Look: {processor.image_token} What does it show?"
        inputs = dict(processor(text=[text], images=[[Image.fromarray(noise)]], return_tensors="pt"))
        ids = inputs["input_ids"]
        for name in inputs.keys() - {"input_ids", "attention_mask"}:
            marks = name in TYPE_IDS and torch.equal(inputs[name].bool(), ids == self.token_id)
            if inputs[name].shape[:2] == ids.shape and not marks:
                raise UserError(
                    f"{type(self.model).__name__} needs {name} for each token, which zeroloop cannot make. "
                    "Choose a model that takes its images in the place of tokens, such as Qwen2.5-VL or SmolVLM."
                )
        return inputs

    @property
    def sample_pixels(self) -> dict[str, Tensor]:
        others = ("input_ids", "attention_mask", *TYPE_IDS)
        return {name: value for name, value in self.sample.items() if name not in others}

    def check_inputs(self) -> None:
        """Refuse a model whose inputs zeroloop cannot make, before its first step."""
        _ = self.sample

    def on_device(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Pixels wait on the host until their own pass, since a whole step's can take gigabytes."""
        pinned = {name: value.pin_memory() if self.device.type == "cuda" else value for name, value in inputs.items()}
        moved = {name: value.to(self.device, non_blocking=True) for name, value in pinned.items()}
        return {name: each.to(self.model.dtype) if each.is_floating_point() else each for name, each in moved.items()}

    def with_an_image(self, batch: Batch) -> Batch:
        """The batch and one more sequence, in which nothing is trained, so that this rank runs the tower too."""
        ids = self.sample["input_ids"][0].to(self.device)
        return replace(
            batch,
            input_ids=torch.cat((batch.input_ids, ids)),
            position_ids=torch.cat((batch.position_ids, torch.arange(len(ids), device=self.device))),
            cu_seqlens=torch.cat((batch.cu_seqlens, batch.cu_seqlens[-1:] + len(ids))),
            lengths=[*batch.lengths, len(ids)],
            images=self.sample_pixels,
        )

    def inputs(self, batch: Batch, input_ids: Tensor) -> dict[str, Tensor]:
        """What the model's own forward pass takes beside `input_ids`, which are the batch's, padded or not."""
        marks = {name: (input_ids == self.token_id).long() for name in TYPE_IDS if name in self.sample}
        return self.on_device(batch.images) | marks

    def features(self, pixels: dict[str, Tensor]) -> Tensor:
        with torch.set_grad_enabled(self.trained and torch.is_grad_enabled()):
            output = self.model.base_model.get_image_features(**self.on_device(pixels), return_dict=True)
            return torch.cat(tuple(output.pooler_output))

    def fill(self, embeddings: Tensor, batch: Batch) -> Tensor:
        """The embeddings, with the images' features in the place of their tokens."""
        return embeddings.masked_scatter((batch.input_ids == self.token_id)[:, None], self.features(batch.images))

    def positions(self, batch: Batch) -> Tensor:
        """[1, T], or for Qwen [3, 1, T]: time, height and width, which its own code works out for each sequence."""
        if not self.three_axes:
            return batch.position_ids[None]
        if not batch.images:
            return batch.position_ids.expand(3, 1, -1)
        sequences = batch.input_ids.cpu().split(batch.lengths)  # that code reads them one by one
        ids = pad_sequence(list(sequences), batch_first=True)
        real = torch.arange(ids.shape[1]) < torch.tensor(batch.lengths)[:, None]
        positions, _ = self.model.base_model.get_rope_index(
            input_ids=ids,
            mm_token_type_ids=(ids == self.token_id).int(),
            image_grid_thw=batch.images["image_grid_thw"],
            attention_mask=real,
        )
        return positions[:, real][:, None].to(self.device)
