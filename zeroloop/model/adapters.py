"""Reading a saved LoRA adapter. PEFT alone would ignore a weight that has no place in the model, or no saved value."""

import deepspeed
from peft import PeftModel, get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict
from safetensors import SafetensorError

from zeroloop.config import UserError


def load_adapter_weights(model: PeftModel, folder: str) -> None:
    """Fill the model's new adapters from saved ones, under ZeRO-3 too."""
    try:
        saved = load_peft_weights(folder, "cpu", local_files_only=True)
    except (OSError, ValueError, RuntimeError, SafetensorError):
        raise UserError(f"{folder} has no readable adapter_model.safetensors. Copy the adapter again.") from None
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with deepspeed.zero.GatheredParameters(trained, modifier_rank=0):
        expected = get_peft_model_state_dict(model, save_embedding_layers=False)
        saved_shapes = {name: tensor.shape for name, tensor in saved.items()}
        expected_shapes = {name: tensor.shape for name, tensor in expected.items()}
        differing = sorted(name for name in saved | expected if saved_shapes.get(name) != expected_shapes.get(name))
        if differing:
            raise UserError(
                f"The adapter in {folder} does not fit this model: {len(differing)} weights differ, such as "
                f"{differing[0]}. "
                "Name the base model that it was trained on, and the same lora_target and freeze_ settings."
            )
        set_peft_model_state_dict(model, saved)
