"""Whether a run's routed experts are in 4 bits. Its adapters are trained against that rounding, so it never changes."""

from transformers import PreTrainedConfig

from zeroloop.checkpointing.atomic import read_json
from zeroloop.checkpointing.manifest import read_manifest
from zeroloop.config import Settings
from zeroloop.dataset.released_rules import earlier_runs
from zeroloop.distributed.context import DistContext
from zeroloop.model.experts_4bit import quantizable_weights
from zeroloop.model.loading import build_on_meta_device
from zeroloop.model.quantized_checkpoints import trains_in_4bit
from zeroloop.run.folder import RECORD


def choose_quantize_experts(settings: Settings, model_config: PreTrainedConfig, dist: DistContext) -> bool | None:
    """The value of `quantize_experts` for this start: True, or else None, which leaves it out of the run's identity.

    Unless the user chooses, a run continues as it began. Release 0.1.0 left the experts in 16 bits.
    """
    if trains_in_4bit(model_config, settings) and settings.quantize_experts is None:
        recorded = dist.first_not_none(dist.raise_on_all_ranks(recorded_value, settings))  # a new node has no record
        if recorded is not None:
            return recorded or None
    return new_run_quantizes_experts(settings, model_config) or None


def recorded_value(settings: Settings) -> bool | None:
    """None if this start continues no 4-bit run."""
    for folder, checkpoints in earlier_runs(settings):
        for saved in (*map(read_manifest, checkpoints), read_json(folder / RECORD)):
            identity = (saved or {}).get("identity", {})
            # A base model that is published in 4 bits needs no quantization_bit.
            if identity and identity.get("quantization_bit") == settings.quantization_bit:
                return identity.get("quantize_experts", False)
    return None


def new_run_quantizes_experts(settings: Settings, model_config: PreTrainedConfig) -> bool:
    if not trains_in_4bit(model_config, settings) or settings.quantize_experts is False:
        return False
    return bool(quantizable_weights(build_on_meta_device(model_config, settings.trust_remote_code)))
