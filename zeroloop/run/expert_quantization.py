"""Whether a run's routed experts are in 4 bits. Its adapters are trained against that rounding, so it never changes."""

import copy

import torch
from transformers import PreTrainedConfig

from zeroloop.checkpointing.atomic import read_json
from zeroloop.checkpointing.manifest import read_manifest
from zeroloop.config import Settings
from zeroloop.dataset.released_rules import earlier_runs
from zeroloop.model.experts_4bit import quantizable_weights
from zeroloop.model.loading import auto_class


def choose_quantize_experts(settings: Settings, model_config: PreTrainedConfig) -> bool | None:
    """The value of `quantize_experts` for this start: True, or else None, which leaves it out of the run's identity.

    Unless the user chooses, a run continues as it began. Release 0.1.0 left the experts in 16 bits.
    """
    if not settings.quantization_bit or settings.quantize_experts is False:
        return None
    if settings.quantize_experts is None:
        for folder, checkpoints in earlier_runs(settings):
            for saved in (*map(read_manifest, checkpoints), read_json(folder / "run.json")):
                if saved and saved.get("identity"):
                    return saved["identity"].get("quantize_experts")

    with torch.device("meta"):
        options = {"trust_remote_code": settings.trust_remote_code}
        model = auto_class(model_config).from_config(copy.deepcopy(model_config), **options)
    return True if quantizable_weights(model) else None
