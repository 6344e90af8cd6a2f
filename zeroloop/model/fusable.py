"""Which architectures the fused layers cover. The memory plan must know that before the model is loaded."""

from transformers import PreTrainedConfig

from zeroloop.config import Settings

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


def expects_fused_layers(config: PreTrainedConfig, settings: Settings) -> bool:
    """As far as that is known before the model is built. An edit to the model can still rule them out."""
    return settings.fast_paths and not uses_dora(settings) and not why_not_fusable(config)


def uses_dora(settings: Settings) -> bool:
    """PEFT's own forward pass then runs in every adapted module, and saves more than any formula counts."""
    return settings.use_dora and settings.finetuning_type == "lora"
