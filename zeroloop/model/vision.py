"""The image side of an image-text model's forward pass: pixel inputs, image features and position IDs.

In the shapes, T is the number of tokens in the micro-batch, and S the number of sequences.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from zeroloop.config import Settings
from zeroloop.config.messages import UserError
from zeroloop.dataset.collation import Batch
from zeroloop.model.loading import is_inside, load_processor, vision_parts

ModelInputs = dict[str, Tensor]  # keyword arguments of the model's forward pass, as its processor names them

TEXT_INPUTS = ("input_ids", "attention_mask")
IMAGE_TOKEN_MASKS = ("token_type_ids", "mm_token_type_ids")  # the inputs in which processors mark the image tokens
# Height and width. The image is small, but it is not square, and it spans more than one of Qwen's attention windows.
SAMPLE_IMAGE_SIZE = (168, 112)


class Vision:
    """Runs the vision tower and the projector of `model`, and builds the inputs that images add."""

    def __init__(self, model: PreTrainedModel, settings: Settings, device: torch.device) -> None:
        # If the language model cannot be told apart, all of it would be taken for the projector, and be frozen.
        if model.get_decoder() in (model, model.base_model) or not hasattr(model.config, "image_token_id"):
            raise UserError(
                f"{type(model).__name__} does not show which part is its language model, or which token stands for an "
                "image. Choose a model like Qwen2.5-VL or SmolVLM."
            )
        self.model = model
        self.settings = settings
        self.device = device
        self.image_token_id: int = model.config.image_token_id
        self.uses_mrope = hasattr(model.base_model, "get_rope_index")  # Qwen's RoPE over time, height and width

        parts = vision_parts(model)
        parameters = [parameter for name, parameter in model.named_parameters() if is_inside(name, parts)]
        self.trained = any(parameter.requires_grad for parameter in parameters)  # the tower or the projector

    # A sample input, for the probe and for ranks whose micro-batch has no image

    @cached_property
    def sample(self) -> ModelInputs:
        """The output of the model's own processor for a small random image and a few words."""
        from PIL import Image

        processor = load_processor(self.settings, least=1, most=max(SAMPLE_IMAGE_SIZE) ** 2)
        noise = np.random.default_rng(0).integers(256, size=(*SAMPLE_IMAGE_SIZE, 3), dtype=np.uint8)
        text = f"Look: {processor.image_token} What does it show?"
        inputs = dict(processor(text=[text], images=[[Image.fromarray(noise)]], return_tensors="pt"))
        self.refuse_other_per_token_inputs(inputs)
        return inputs

    def refuse_other_per_token_inputs(self, inputs: ModelInputs) -> None:
        """The dataset stores only token IDs, so any other per-token input must be a mask of the image tokens."""
        input_ids = inputs["input_ids"]  # [1, length]
        for name, tensor in inputs.items():
            if name in TEXT_INPUTS:
                continue
            is_per_token = tensor.shape[:2] == input_ids.shape
            is_mask = name in IMAGE_TOKEN_MASKS and torch.equal(tensor.bool(), input_ids == self.image_token_id)
            if is_per_token and not is_mask:
                raise UserError(
                    f"{type(self.model).__name__} needs {name} for each token, which zeroloop cannot build. "
                    "Choose a model that puts image features in place of image tokens, such as Qwen2.5-VL or SmolVLM."
                )

    @property
    def sample_pixels(self) -> ModelInputs:
        """The part of `sample` that describes the image, as `Batch.images` holds it."""
        per_token_inputs = (*TEXT_INPUTS, *IMAGE_TOKEN_MASKS)
        return {name: tensor for name, tensor in self.sample.items() if name not in per_token_inputs}

    @property
    def looks_ahead(self) -> bool:
        """Whether the tokens of an image see one another in both directions, as in Gemma."""
        text_config = self.model.config.get_text_config()
        return "token_type_ids" in self.sample or bool(getattr(text_config, "use_bidirectional_attention", None))

    def check_inputs(self) -> None:
        """Refuse a model whose inputs zeroloop cannot build, before its first step."""
        _ = self.sample

    def with_an_image(self, batch: Batch) -> Batch:
        """The batch with the sample appended as a sequence without targets, so that this rank runs the tower too."""
        sample_ids = self.sample["input_ids"][0].to(self.device)
        length = len(sample_ids)
        return replace(
            batch,
            input_ids=torch.cat((batch.input_ids, sample_ids)),
            position_ids=torch.cat((batch.position_ids, torch.arange(length, device=self.device))),
            cu_seqlens=torch.cat((batch.cu_seqlens, batch.cu_seqlens[-1:] + length)),
            lengths=[*batch.lengths, length],
            images=self.sample_pixels,
        )

    # The forward pass

    def to_device(self, inputs: ModelInputs) -> ModelInputs:
        """Move inputs to the device, and cast pixels to the model's dtype.

        Pixels stay on the host until their own forward pass, since those of a whole step can take gigabytes.
        """
        if self.device.type == "cuda":  # a copy from pageable memory would wait for the GPU
            inputs = {name: tensor.pin_memory() for name, tensor in inputs.items()}
        moved = {name: tensor.to(self.device, non_blocking=True) for name, tensor in inputs.items()}
        return {
            name: tensor.to(self.model.dtype) if tensor.is_floating_point() else tensor
            for name, tensor in moved.items()
        }

    def inputs(self, batch: Batch, input_ids: Tensor) -> ModelInputs:
        """What the model's own forward pass takes besides `input_ids`, which are the batch's, packed or padded."""
        if self.looks_ahead and not batch.images:  # without the masks, the model builds its plain causal one
            return {}
        masks = {name: (input_ids == self.image_token_id).long() for name in IMAGE_TOKEN_MASKS if name in self.sample}
        return self.to_device(batch.images) | masks

    def features(self, pixels: ModelInputs) -> Tensor:
        """Run the tower and the projector. The result has one vector of the hidden size for each image token."""
        with torch.set_grad_enabled(self.trained and torch.is_grad_enabled()):
            output = self.model.base_model.get_image_features(**self.to_device(pixels), return_dict=True)
            return torch.cat(tuple(output.pooler_output))

    def merge_image_features(self, embeddings: Tensor, batch: Batch) -> Tensor:
        """The token embeddings [T, hidden], with the image features in place of those of the image tokens."""
        is_image_token = (batch.input_ids == self.image_token_id)[:, None]  # [T, 1]
        return embeddings.masked_scatter(is_image_token, self.features(batch.images))

    def positions(self, batch: Batch) -> Tensor:
        """The position IDs: [1, T], or with M-RoPE [3, 1, T] for time, height and width."""
        if not self.uses_mrope:
            return batch.position_ids[None]
        if not batch.images:  # for text, all three are the same
            return batch.position_ids.expand(3, 1, -1)

        # Qwen's own code computes them. It takes a padded batch, and loops over it on the host.
        sequences = batch.input_ids.cpu().split(batch.lengths)
        padded_ids = pad_sequence(list(sequences), batch_first=True)  # [S, longest]
        attention_mask = torch.arange(padded_ids.shape[1]) < torch.tensor(batch.lengths)[:, None]  # [S, longest]
        position_ids, _ = self.model.base_model.get_rope_index(  # [3, S, longest]
            input_ids=padded_ids,
            mm_token_type_ids=(padded_ids == self.image_token_id).int(),
            image_grid_thw=batch.images["image_grid_thw"],
            attention_mask=attention_mask,
        )
        packed_position_ids = position_ids[:, attention_mask]  # [3, T]
        return packed_position_ids[:, None].to(self.device)
