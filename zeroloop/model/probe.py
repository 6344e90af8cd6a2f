"""Finding out whether sequence packing and the chunked head are exact for a model.

There is no list of supported architectures. `unpackable_structure` looks at the model's modules, and `mismatch` then
compares a packed forward pass with the model's own. Each returns the reason why the model must be padded, or None.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedModel

from zeroloop.dataset.collation import Batch, collate
from zeroloop.dataset.store import IGNORE_INDEX
from zeroloop.model.attention import Packing
from zeroloop.model.head import Head
from zeroloop.model.peft_setup import HeadWithTokenRows
from zeroloop.model.vision import Vision

PackedForward = Callable[[Batch, Packing], Tensor]  # returns the final hidden states at the target positions

SEQUENCE_LENGTH = 16
RAMP_LIMIT = 64  # the fake logits run from minus this to this, which is enough to reach any soft cap
BF16_EPSILON = 2**-7
SDPA_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # it starts slowly

# Relative errors, as `distance` measures them.
LOGITS_TOLERANCE = 0.01
LEAK_TOLERANCE_FP32 = 1e-5
LEAK_TOLERANCE_16BIT = 0.02
HIDDEN_TOLERANCE_FP32 = 1e-3
HIDDEN_TOLERANCE_16BIT = 0.1  # or more, if the model's own rounding noise is larger


def hooked(module: nn.Module) -> bool:
    """Whether the module has a hook or a patched `forward`, which would be skipped if we bypassed the module."""
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return any(hooks) or "forward" in vars(module)


def distance(result: Tensor, expected: Tensor) -> float:
    """The relative error in the L2 norm."""
    error = (result.float() - expected.float()).norm()
    return (error / expected.float().norm()).item()


def differs(result: Tensor, expected: Tensor, tolerance: float) -> bool:
    return not distance(result, expected) <= tolerance  # written with `not`, so that NaN counts as different


def nudge(values: Tensor) -> Tensor:
    """Perturb floating-point values by about one bf16 rounding step."""
    return values * (1 + BF16_EPSILON) if values.is_floating_point() else values


def unpackable_structure(model: PreTrainedModel) -> str | None:
    """What in the model's structure rules out packing, if anything. Nothing is run."""
    config = model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ())
    has_other_layers = bool(layer_types - {"full_attention", "sliding_attention"})
    if has_other_layers or any(isinstance(module, nn.Conv1d) for module in model.modules()):
        return "some of its layers are not plain attention, and would mix packed sequences"
    if config._attn_implementation != "sdpa" or not model._supports_attention_backend:
        return "its attention cannot be replaced"

    lm_head = model.get_output_embeddings()
    if getattr(lm_head, "modules_to_save", None):  # PEFT's wrapper, which holds the trained copy
        (lm_head,) = lm_head.modules_to_save.values()
    if isinstance(lm_head, HeadWithTokenRows):  # its `weight` has the trained rows of added tokens in place
        lm_head = lm_head.original_module
    if type(lm_head) is not nn.Linear or hooked(lm_head):
        return "its head is not a plain linear layer"
    return None


@torch.no_grad()
def mismatch(
    model: PreTrainedModel,
    head: Head,
    packed_forward: PackedForward,
    device: torch.device,
    vision: Vision | None = None,
) -> str | None:
    """How `packed_forward` and `head` differ from the model's own forward pass on one sequence, if they do.

    That sequence is packed twice, each time behind a different neighbour. With `vision`, it contains an image.
    """
    # Tokens from this part of the vocabulary are unlikely to be special ones.
    vocab_size = model.config.get_text_config().vocab_size
    random_ids = np.random.default_rng(0).integers(vocab_size // 4, vocab_size // 2, (3, SEQUENCE_LENGTH))
    input_ids, *neighbours = random_ids
    inputs = {"input_ids": torch.from_numpy(input_ids)[None].to(device)}
    pixels = {}
    if vision:
        if "token_type_ids" in vision.sample:
            return "the tokens of an image see one another in both directions"
        inputs = vision.to_device(vision.sample)
        input_ids = vision.sample["input_ids"][0].numpy()
        pixels = vision.sample_pixels
        neighbours = [np.where(ids == vision.image_token_id, 0, ids) for ids in neighbours]

    reference = run_reference(model, inputs, device)
    if not reference.head_inputs or head_differs(head, reference):
        return "it changes its logits in a way that the chunked head does not"

    packed_hidden = []  # each is [len(input_ids) - 1, hidden], since the last token predicts nothing
    for neighbour in neighbours:
        sequences = [
            {"input_ids": neighbour, "labels": np.full(SEQUENCE_LENGTH, IGNORE_INDEX)},
            {"input_ids": input_ids, "labels": input_ids},
        ]
        batch = replace(collate(sequences), images=pixels).to(device)
        packing = Packing(batch.cu_seqlens, max(batch.lengths), batch.lengths)
        packed_hidden.append(packed_forward(batch, packing))
        if packing.unsupported:
            return f"its attention needs {' and '.join(sorted(packing.unsupported))}"

    # Both packed runs have the same shapes, and so the same rounding. Comparing them with each other therefore finds
    # a far smaller leak between sequences than comparing with the reference could.
    is_fp32 = reference.logits.dtype == torch.float32 and model.dtype == torch.float32
    if differs(packed_hidden[0], packed_hidden[1], LEAK_TOLERANCE_FP32 if is_fp32 else LEAK_TOLERANCE_16BIT):
        return "one row would see another"

    hidden = reference.head_inputs[0]
    if is_fp32:
        tolerance = HIDDEN_TOLERANCE_FP32
    else:
        rounding_noise = distance(reference.head_inputs[1], hidden)
        tolerance = max(HIDDEN_TOLERANCE_16BIT, 2 * rounding_noise)
    if differs(packed_hidden[0], hidden.reshape(len(input_ids), -1)[:-1], tolerance):
        return "its layers give a different result on packed sequences"
    return None


@dataclass
class Reference:
    """What the model's own forward pass gave: first on the inputs as they are, and then on nudged ones."""

    head_inputs: list[Tensor]  # [1, length, hidden] for each of the two passes; empty if the head was never called
    ramps: list[Tensor]  # [vocab] for each pass: the fake logits that replaced the head's output
    logits: Tensor  # [vocab]: what the first pass made of its ramp


def run_reference(model: PreTrainedModel, inputs: dict[str, Tensor], device: torch.device) -> Reference:
    head_inputs: list[Tensor] = []
    ramps: list[Tensor] = []

    def replace_logits_by_ramp(module: nn.Module, args: tuple[Tensor], logits: Tensor) -> Tensor:
        # A ramp reveals any scale or cap that the model applies after its head, however small the real logits are.
        ramp = torch.linspace(-RAMP_LIMIT, RAMP_LIMIT, logits.shape[-1], device=device).to(logits.dtype)
        head_inputs.append(args[0])
        ramps.append(ramp)
        return ramp.expand_as(logits).clone()

    def nudge_embeddings(module: nn.Module, args: tuple[Tensor], embeddings: Tensor) -> Tensor:
        return nudge(embeddings)

    with model.get_output_embeddings().register_forward_hook(replace_logits_by_ramp), sdpa_kernel(SDPA_WITHOUT_CUDNN):
        logits = model(**inputs, use_cache=False).logits[0, 0]
        # The second pass measures the model's rounding noise. Once the first layer rounds differently, all later ones
        # do, and in 16 bits the difference grows with depth to 10% or more.
        with model.get_input_embeddings().register_forward_hook(nudge_embeddings):
            nudged_inputs = {name: nudge(tensor) for name, tensor in inputs.items()}
            model(**nudged_inputs, use_cache=False)
    return Reference(head_inputs, ramps, logits)


def head_differs(head: Head, reference: Reference) -> bool:
    """Whether the model scales or caps its logits in another way than `head` guessed from the config."""
    logits = reference.ramps[0].float() * head.logit_scale
    if head.softcap:
        logits = head.softcap * torch.tanh(logits / head.softcap)
    return differs(logits, reference.logits, LOGITS_TOLERANCE)
