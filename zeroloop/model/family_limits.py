"""The families that Transformers' own code keeps from training, at all or with some settings."""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers import PreTrainedConfig
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled, unset_hf_deepspeed_config
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from zeroloop.config.messages import UserError
from zeroloop.config.settings import Settings
from zeroloop.model.loading import load_on_meta_device

CONVERSION_FAILURE = "Failed to apply weight conversion"  # how Transformers' ZeRO-3 loader begins that RuntimeError
UNTRAINABLE = {
    "cpmant": "it has no causal mask, so each token would see its target and the padding",
    "xlnet": "it has no causal mask, so each token would see its target",
    "reformer": "it trains only on rows of fixed lengths, and its reversible layers run a backward pass of their own",
}


def check_family(config: PreTrainedConfig, settings: Settings) -> None:
    name = settings.model_name_or_path
    if reason := UNTRAINABLE.get(config.model_type):
        raise UserError(
            f"{name} has the model type {config.model_type}, which cannot be trained: {reason}. Choose another."
        )
    if key := switched_off_causal_mask(config):
        raise UserError(
            f"{name} is an encoder of the model type {config.model_type}, so each token would see its target. "
            f'Choose a causal model, or set "{key}": true in its config.json.'
        )
    if config.model_type == "xlstm" and settings.precision != "fp32":
        raise UserError(
            f"{name} has the model type xlstm, which cannot run in {settings.precision}: Transformers multiplies "
            "its fp32 state by 16-bit activations. Set --precision fp32."
        )


def switched_off_causal_mask(config: PreTrainedConfig) -> str | None:
    """The config's key for it. BERT and its like load as causal models even where they attend in both directions."""
    is_bert_like = config.model_type in (*MODEL_FOR_MASKED_LM_MAPPING_NAMES, "bert-generation")
    key = "causal" if config.model_type == "xlm" else "is_decoder"
    if is_bert_like and not config.is_encoder_decoder and not getattr(config, key, True):
        return key
    return None


@contextmanager
def explain_zero3_failure(config: PreTrainedConfig, settings: Settings) -> Iterator[None]:
    """Refuse a family that Transformers cannot shard as it loads. ZeRO-3 leaves each weight empty, with no shape.

    Loading it whole instead would need every rank to fail at the same collective, and a GPU that holds all weights.
    """
    try:
        yield
    except (UserError, IndexError, ValueError, RuntimeError) as error:
        # Any other RuntimeError, such as a lost rank or a full GPU, is no fault of the family.
        is_unrelated = isinstance(error, RuntimeError) and CONVERSION_FAILURE not in str(error)
        if is_unrelated or not is_deepspeed_zero3_enabled():
            raise
        unset_hf_deepspeed_config()
        load_on_meta_device(config, settings)  # a damaged folder fails here too, with its own message
        raise UserError(
            f"Transformers cannot shard the model type {config.model_type} as it loads, so "
            f"{settings.model_name_or_path} cannot train on ZeRO-3. Set --deepspeed to ds_configs/zero2.json, or to "
            "ds_configs/zero2_offload.json if memory is short."
        ) from None
