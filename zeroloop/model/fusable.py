"""Which architectures the fused layers cover. The memory plan must know that before the model is loaded."""

from transformers import PreTrainedConfig

FUSED_ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3", "gemma3_text", "qwen2_5_vl")
FUSED_ACTIVATIONS = ("silu", "gelu_pytorch_tanh")


def activation_of(config: PreTrainedConfig) -> str:
    """The name of the MLP's activation function. Gemma's config has its own key for it."""
    return getattr(config, "hidden_activation", None) or config.hidden_act


def why_not_fusable(config: PreTrainedConfig) -> str | None:
    """Why the fused layers do not support this architecture, or None if they do."""
    text_config = config.get_text_config()
    if config.model_type not in FUSED_ARCHITECTURES or activation_of(text_config) not in FUSED_ACTIVATIONS:
        return f"there are none for this architecture ({config.model_type})"
    if text_config.attention_dropout:
        return "attention has dropout"
    return None
