"""The tensors that `export` writes: a model's own, a checkpoint's, or those of a base model with its adapter merged.

They are yielded one at a time, so that the whole model is never in memory.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from peft import PeftModel
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from zeroloop.checkpointing.saved import SavedCheckpoint
from zeroloop.checkpointing.shard_index import ShardIndex
from zeroloop.config import UserError, notice
from zeroloop.model.experts import has_standard_layout, projection_names
from zeroloop.model.loading import HFModel, four_bits
from zeroloop.model.reshaping import UnsavedLinear

NamedTensors = Iterator[tuple[str, Tensor]]


def model_tensors(model: PreTrainedModel) -> NamedTensors:
    """The state dict, with a tied weight under its first name only."""
    seen = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            yield name, tensor


def checkpoint_tensors(base_model: PreTrainedModel, checkpoint: SavedCheckpoint) -> NamedTensors:
    """The checkpoint's trained weights and buffers, and the base model's for what was frozen."""
    index = checked_index(checkpoint, base_model)
    buffers = saved_buffers(checkpoint)
    for name, base_tensor in model_tensors(base_model):
        if name in index.shapes:
            yield name, index.read(name)
        else:
            yield name, buffers.get(name, base_tensor)


def load_checkpoint_weights(model: HFModel, checkpoint: SavedCheckpoint) -> None:
    """Put the checkpoint's trained weights and buffers into the model, which may be on the meta device."""
    index = checked_index(checkpoint, model)
    weights = {name: index.read(name) for name in index.shapes}
    model.load_state_dict(weights | saved_buffers(checkpoint), strict=False, assign=True)


def checked_index(checkpoint: SavedCheckpoint, model: HFModel) -> ShardIndex:
    """The checkpoint's index, provided that the model has each of its parameters, in the same shape."""
    index = checkpoint.index
    model_shapes = {name: list(parameter.shape) for name, parameter in model.named_parameters()}
    mismatched = [name for name, shape in index.shapes.items() if model_shapes.get(name) != shape]
    if mismatched:
        example = mismatched[0]
        raise UserError(
            f"{checkpoint.path} trains {len(mismatched)} parameters that the base model lacks, such as {example} of "
            f"shape {index.shapes[example]}. "
            "Its model_setup.py changes the model's layers, so let the run finish and use its final/."
        )
    return index


def saved_buffers(checkpoint: SavedCheckpoint) -> dict[str, Tensor]:
    return checkpoint.client_state(torch.device("cpu"))["extras"]["buffers"]


def merged_tensors(
    peft_model: PeftModel, quantized_from: torch.dtype | None, quantize_experts: bool | None = False
) -> NamedTensors:
    """PEFT's own merge, on an fp32 copy of one module at a time. This takes the wrapper off the base model.

    For a 4-bit run, `quantized_from` is its working dtype. The frozen weights are then quantized and dequantized first,
    since the adapter was trained against those rounded weights.
    """
    model, lora_layers = unwrap(peft_model)
    untie_head_if_trained(model, lora_layers)
    head = model.get_output_embeddings()
    rounds_linear_layers = quantized_from and not getattr(model, "published_format", None)  # or they came rounded

    for module_name, tensors in itertools.groupby(model_tensors(model), key=lambda item: item[0].rpartition(".")[0]):
        module = model.get_submodule(module_name)
        if isinstance(module, UnsavedLinear):
            notice(f"{module_name} is left out, since only its adapter was saved. additional_target would save it all.")
            continue
        quantized_names: tuple[str, ...] = ()
        if rounds_linear_layers and type(module) in (nn.Linear, Conv1D) and module is not head:
            quantized_names = ("weight",)
        elif quantized_from and quantize_experts and has_standard_layout(module):
            quantized_names = projection_names(module)
        if module not in lora_layers and not quantized_names:
            yield from tensors
            continue
        with fp32_copy_of_parameters(module):
            for name in quantized_names:
                weight = module.weight.T if isinstance(module, Conv1D) else getattr(module, name)  # as it was quantized
                weight.copy_(quantize_and_dequantize(weight.to(quantized_from).contiguous()))
            for lora_layer in lora_layers.get(module, ()):
                lora_layer.merge()
            for name, _ in tensors:
                yield name, getattr(module, name.rpartition(".")[2])


def unwrap(peft_model: PeftModel) -> tuple[PreTrainedModel, dict[nn.Module, list[BaseTunerLayer]]]:
    """The bare model, and for each of its adapted modules the LoRA layers, which can still merge into it."""
    lora_layers = defaultdict(list)
    for module in list(peft_model.modules()):
        if isinstance(module, ModulesToSaveWrapper):  # `unload` would keep the original, and drop the trained copy
            module.original_module = module.modules_to_save[peft_model.active_adapter]
        if isinstance(module, BaseTunerLayer):
            lora_layers[module.get_base_layer()].append(module)
    return peft_model.unload(), dict(lora_layers)


def untie_head_if_trained(model: PreTrainedModel, lora_layers: dict[nn.Module, list[BaseTunerLayer]]) -> None:
    """If training changed the head or the embeddings, they differ. Tied, the head would be overwritten at loading."""
    head = model.get_output_embeddings()
    embeddings = model.get_input_embeddings()
    if any(isinstance(layer, TrainableTokensLayer) and layer.tied_adapter for layer in lora_layers.get(head, ())):
        return  # they share the trained rows of added tokens
    for module in (head, embeddings):
        if module in lora_layers:
            module.weight = nn.Parameter(module.weight.data)
    if head.weight is not embeddings.weight:
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False


@contextmanager
def fp32_copy_of_parameters(module: nn.Module) -> Iterator[None]:
    """Afterwards the module has its memory-mapped originals again, so that the copies can be freed."""
    originals = dict(module.named_parameters(recurse=False))
    for name, original in originals.items():
        setattr(module, name, nn.Parameter(original.to(torch.float32, copy=True), requires_grad=False))
    try:
        yield
    finally:
        for name, original in originals.items():
            setattr(module, name, original)


def quantize_and_dequantize(weight: Tensor) -> Tensor:
    """The weight is flattened, which leaves its blocks of 64 as they are.

    With AVX-512, bitsandbytes takes the wrong scales for a matrix whose rows are not whole blocks.
    """
    quantization = four_bits(weight.dtype)  # comes first, since it explains a missing bitsandbytes
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    packed, state = quantize_4bit(
        weight.flatten(),
        quant_type=quantization.bnb_4bit_quant_type,
        compress_statistics=quantization.bnb_4bit_use_double_quant,
    )
    return dequantize_4bit(packed, state).view(weight.shape)


def dequantize_4bit_model(model: PreTrainedModel) -> None:
    """Transformers' own method, on flattened weights, for the reason given in `quantize_and_dequantize`."""
    shapes = {}
    for name, weight in model.named_parameters():
        if hasattr(weight, "quant_state"):
            shapes[name] = torch.Size(weight.quant_state.shape)
            weight.quant_state.shape = torch.Size([shapes[name].numel()])
    model.dequantize()
    for name, shape in shapes.items():
        weight = model.get_parameter(name)
        weight.data = weight.data.view(shape)


def forget_load_conversions(model: PreTrainedModel) -> None:
    """Work around Transformers 5.16 and 5.17, which reverse the load's conversions as they save, the dequantizing too.

    They would write FP8 or MXFP4 under a config that announces plain weights, and crash on bitsandbytes.
    """
    vars(model).pop("_weight_conversions", None)  # the model type's usual conversions then apply
