"""Finding out whether sequence packing and the chunked head are exact for a model.

There is no list of supported architectures. `unpackable_structure` looks at the model's modules, and `mismatch` then
compares a packed forward pass with the model's own. Each returns the reason why the model must be padded, or None.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedConfig, PreTrainedModel

from zeroloop.dataset.collation import Batch, collate
from zeroloop.dataset.store import IGNORE_INDEX
from zeroloop.ds_internals.parameters import is_sharded
from zeroloop.ds_internals.stage3 import local_shard
from zeroloop.model.attention import Packing
from zeroloop.model.head import Head
from zeroloop.model.loading import takes_images
from zeroloop.model.peft_setup import HeadWithTokenRows
from zeroloop.model.recurrent import recurrent_blocks
from zeroloop.model.vision import Vision

PackedForward = Callable[[Batch, Packing], Tensor]  # returns the final hidden states at the target positions

ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention"}
HYBRID_LAYER_TYPES = {"linear_attention", "conv", "mamba", "attention", "hybrid", "moe", "mlp"}  # in recurrent models

SEQUENCE_LENGTH = 16
RECURRENT_SEQUENCE_LENGTH = 80  # more than one of a scan's chunks
WINDOW = 6  # the sliding window during the probe
ADAPTER_GAIN = 0.25  # the size of a live adapter's output, relative to that of its A matrix
RAMP_LIMIT = 64  # the fake logits run from minus this to this, which is enough to reach any soft cap
BF16_EPSILON = 2**-7
SDPA_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # it starts slowly

# Relative errors, as `distance` measures them.
LOGITS_TOLERANCE = 0.01
LEAK_TOLERANCE_FP32 = 1e-5
LEAK_TOLERANCE_16BIT = 0.02
TOLERANCE_FP32 = 1e-3
HIDDEN_TOLERANCE_16BIT = 0.1  # or more, if the model's own rounding noise is larger
GRAD_TOLERANCE_16BIT = 0.3  # likewise


class FailedOnAnotherRank(Exception):
    """Its message is that rank's reason."""


def hooked(module: nn.Module) -> bool:
    """Whether the module has a hook or a patched `forward`, which would be skipped if we bypassed the module."""
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return any(hooks) or "forward" in vars(module)


def distance(result: Tensor, expected: Tensor) -> float:
    """The relative error in the L2 norm."""
    if result.shape != expected.shape:
        return math.inf
    error = (result.float() - expected.float()).norm()
    return (error / expected.float().norm()).item()


def differs(result: Tensor, expected: Tensor, tolerance: float) -> bool:
    return not distance(result, expected) <= tolerance  # written with `not`, so that NaN counts as different


def nudge(values: Tensor) -> Tensor:
    """Perturb floating-point values by about one bf16 rounding step."""
    return values * (1 + BF16_EPSILON) if values.is_floating_point() else values


def describe(error: Exception) -> str:
    """In one line. Triton puts the cause in the last line of its message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[-1].strip()}" if lines else type(error).__name__


def unpackable_structure(model: PreTrainedModel) -> str | None:
    """What in the model's structure rules out packing, if anything. Nothing is run."""
    config = model.config.get_text_config()
    decoder = model.get_decoder() if takes_images(model.config) else model
    convolutions = [module for module in decoder.modules() if isinstance(module, nn.Conv1d)]
    recurrent = recurrent_blocks(decoder)
    known_layer_types = ATTENTION_LAYER_TYPES | HYBRID_LAYER_TYPES if recurrent else ATTENTION_LAYER_TYPES
    layer_types = set(getattr(config, "layer_types", None) or ())
    if layer_types - known_layer_types or len(convolutions) > len(recurrent):
        return "some of its layers are not plain attention, and would mix packed sequences"

    # SDPA has no sinks, so Transformers gives such a model eager attention.
    has_sinks = any(hasattr(module, "sinks") for module in decoder.modules())
    is_standard = config._attn_implementation == "sdpa" or (config._attn_implementation == "eager" and has_sinks)
    # Recurrent models do not declare that their attention can be replaced, though it can.
    is_replaceable = model._can_set_attn_implementation() if recurrent else model._supports_attention_backend
    if not is_standard or not is_replaceable:
        return "its attention cannot be replaced"

    lm_head = model.get_output_embeddings()
    if getattr(lm_head, "modules_to_save", None):  # PEFT's wrapper, which holds the trained copy
        (lm_head,) = lm_head.modules_to_save.values()
    if isinstance(lm_head, HeadWithTokenRows):  # its `weight` has the trained rows of added tokens in place
        lm_head = lm_head.original_module
    if type(lm_head) is not nn.Linear or hooked(lm_head):
        return "its head is not a plain linear layer"
    return None


def mismatch(
    model: PreTrainedModel,
    head: Head,
    packed_forward: PackedForward,
    device: torch.device,
    vision: Vision | None = None,
    backward: bool = False,
) -> str | None:
    """How `packed_forward` and `head` differ from the model's own forward pass on one sequence, if they do.

    That sequence is packed twice, each time behind a different neighbour. With `vision`, it contains an image.
    With `backward`, the adapters are live and the embeddings' gradients are compared too; no parameter gets a gradient.
    """
    config = model.config.get_text_config()
    length = RECURRENT_SEQUENCE_LENGTH if recurrent_blocks(model.get_decoder()) else SEQUENCE_LENGTH
    # Tokens from this part of the vocabulary are unlikely to be special ones.
    random_ids = np.random.default_rng(0).integers(config.vocab_size // 4, config.vocab_size // 2, (3, length))
    input_ids, *neighbours = random_ids
    inputs = {"input_ids": torch.from_numpy(input_ids)[None].to(device)}
    pixels = {}
    if vision:
        if vision.looks_ahead and getattr(config, "attention_dropout", None):
            return "the tokens of an image see one another in both directions, with dropout"
        inputs = vision.to_device(vision.sample)
        input_ids = vision.sample["input_ids"][0].numpy()
        pixels = vision.sample_pixels
        neighbours = [np.where(ids == vision.image_token_id, 0, ids) for ids in neighbours]

    with torch.set_grad_enabled(backward), live_adapters(model) if backward else nullcontext():
        with short_window(config) as window_reduction:
            reference = run_reference(model, inputs, device)
        if reference is None or head_differs(head, reference):
            return "it changes its logits in a way that the chunked head does not"

        # A mask that the model describes has its window from the config, where the others have it from the packing.
        uses_model_mask = vision is not None and vision.looks_ahead
        if uses_model_mask:
            window_reduction = 0
        packed_passes = []
        for neighbour in neighbours:
            sequences = [
                {"input_ids": neighbour, "labels": np.full(length, IGNORE_INDEX)},
                {"input_ids": input_ids, "labels": input_ids},
            ]
            batch = replace(collate(sequences), images=pixels).to(device)
            packing = Packing(batch.cu_seqlens, max(batch.lengths), batch.lengths, window_reduction=window_reduction)
            with short_window(config) if uses_model_mask else nullcontext():
                packed_passes.append(run_pass(model, partial(packed_forward, batch, packing), len(input_ids)))
            if packing.unsupported:
                return f"its attention needs {' and '.join(sorted(packing.unsupported))}"

        # This waits for the GPU, which may still be reading the live adapters from offloaded shards.
        is_fp32 = reference.logits.dtype == torch.float32 and model.dtype == torch.float32
        return compare(packed_passes, reference.passes, is_fp32)


@dataclass
class Pass:
    """One run of the sequence under test."""

    hidden: Tensor  # [length - 1, hidden]: the head's input, without the last token, which predicts nothing
    grad_embeddings: Tensor | None  # [length, hidden]; None without a backward pass


def compare(packed_passes: list[Pass], reference_passes: list[Pass], is_fp32: bool) -> str | None:
    packed, behind_other_neighbour = packed_passes
    reference, nudged = reference_passes
    # Both packed runs have the same shapes, and so the same rounding. Comparing them with each other therefore finds
    # a far smaller leak between sequences than comparing with the reference could.
    if differs(packed.hidden, behind_other_neighbour.hidden, LEAK_TOLERANCE_FP32 if is_fp32 else LEAK_TOLERANCE_16BIT):
        return "one row would see another"

    tolerance = max(HIDDEN_TOLERANCE_16BIT, 2 * distance(nudged.hidden, reference.hidden))
    if differs(packed.hidden, reference.hidden, TOLERANCE_FP32 if is_fp32 else tolerance):
        return "its layers give a different result on packed sequences"

    if packed.grad_embeddings is None or reference.grad_embeddings is None or nudged.grad_embeddings is None:
        return None
    tolerance = max(GRAD_TOLERANCE_16BIT, 3 * distance(nudged.grad_embeddings, reference.grad_embeddings))
    if differs(packed.grad_embeddings, reference.grad_embeddings, TOLERANCE_FP32 if is_fp32 else tolerance):
        return "its layers give different gradients on packed sequences"
    return None


def run_pass(model: PreTrainedModel, forward: Callable[[], Tensor], length: int) -> Pass:
    """`forward` returns `Pass.hidden` for the last `length` tokens that it embeds. Grad mode adds a backward pass."""
    if not torch.is_grad_enabled():
        return Pass(forward(), None)
    leaves = []

    def start_graph(module: nn.Module, args: tuple[Tensor], embeddings: Tensor) -> Tensor:
        leaves.append(embeddings.detach().requires_grad_())
        return leaves[-1].clone()  # some models scale their embeddings in place

    with model.get_input_embeddings().register_forward_hook(start_graph):
        hidden = forward()
    grad_hidden = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0)).to(hidden)
    (grad_embeddings,) = torch.autograd.grad(hidden, leaves[0], grad_hidden)
    return Pass(hidden.detach(), grad_embeddings.flatten(0, -2)[-length:])


@contextmanager
def live_adapters(model: PreTrainedModel) -> Iterator[None]:
    """Give LoRA's B matrices random values for a while. They start at zero, which would hide any mistake in LoRA."""
    generator = torch.Generator().manual_seed(0)
    originals = []
    for module in model.modules():
        if not isinstance(module, LoraLayer):
            continue
        for name, lora_b in module.lora_B.items():
            weight = (local_shard(lora_b.weight) if is_sharded(lora_b.weight) else lora_b.weight).data
            originals.append((weight, weight.clone()))
            std = ADAPTER_GAIN / (module.scaling[name] * module.r[name] ** 0.5)
            weight.copy_(std * torch.randn(weight.shape, generator=generator))
    try:
        yield
    finally:
        for weight, original in originals:
            weight.copy_(original)


@contextmanager
def short_window(config: PreTrainedConfig) -> Iterator[int]:
    """Make the sliding window shorter than the probe's sequences. Yields by how many tokens it was shortened."""
    window = getattr(config, "sliding_window", None)
    if not isinstance(window, int) or window <= WINDOW:
        yield 0
        return
    config.sliding_window = WINDOW  # Transformers reads it whenever it builds a mask
    try:
        yield window - WINDOW
    finally:
        config.sliding_window = window


class HeadNotCalled(Exception):
    pass


@dataclass
class Reference:
    """What the model's own forward pass gave."""

    passes: list[Pass]  # on the inputs as they are, and then on nudged ones
    ramp: Tensor  # [vocab]: the fake logits that replaced the head's output
    logits: Tensor  # [vocab]: what the model made of them


def run_reference(model: PreTrainedModel, inputs: dict[str, Tensor], device: torch.device) -> Reference | None:
    """None if the model computes its logits without calling its head."""
    length = inputs["input_ids"].shape[1]
    head_inputs: list[Tensor] = []
    ramps: list[Tensor] = []
    final_logits: list[Tensor] = []

    def replace_logits_by_ramp(module: nn.Module, args: tuple[Tensor], logits: Tensor) -> Tensor:
        # A ramp reveals any scale or cap that the model applies after its head, however small the real logits are.
        ramp = torch.linspace(-RAMP_LIMIT, RAMP_LIMIT, logits.shape[-1], device=device).to(logits.dtype)
        head_inputs.append(args[0])
        ramps.append(ramp)
        return ramp.expand_as(logits).clone()

    def nudge_embeddings(module: nn.Module, args: tuple[Tensor], embeddings: Tensor) -> Tensor:
        return nudge(embeddings)

    def forward(inputs: dict[str, Tensor]) -> Tensor:
        final_logits.append(model(**inputs, use_cache=False).logits[0, 0])
        if not head_inputs:
            raise HeadNotCalled
        return head_inputs.pop().reshape(length, -1)[:-1]

    with model.get_output_embeddings().register_forward_hook(replace_logits_by_ramp), sdpa_kernel(SDPA_WITHOUT_CUDNN):
        try:
            plain = run_pass(model, partial(forward, inputs), length)
        except HeadNotCalled:
            return None
        # The second pass measures the model's rounding noise. Once the first layer rounds differently, all later ones
        # do, and in 16 bits the difference grows with depth to 10% or more.
        with model.get_input_embeddings().register_forward_hook(nudge_embeddings):
            nudged_inputs = {name: nudge(tensor) for name, tensor in inputs.items()}
            nudged = run_pass(model, partial(forward, nudged_inputs), length)
    return Reference([plain, nudged], ramps[0], final_logits[0])


def head_differs(head: Head, reference: Reference) -> bool:
    """Whether the model scales or caps its logits in another way than `head` guessed from the config."""
    logits = reference.ramp.float() * head.logit_scale
    if head.softcap:
        logits = head.softcap * torch.tanh(logits / head.softcap)
    return differs(logits, reference.logits, LOGITS_TOLERANCE)
