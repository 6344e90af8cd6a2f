"""How a micro-batch becomes log-probabilities: attention, the chunked head, kernels, flat parameters, graphs."""

from zeroloop.compute.answers import show_answers, write_losses
from zeroloop.compute.batch import Batch
from zeroloop.compute.device import DTYPES
from zeroloop.compute.fitting import choose_ds_config, prepare
from zeroloop.compute.loading import (
    auto_class,
    explain_failure,
    four_bits,
    from_pretrained,
    frozen_parts,
    gather_experts_together,
    load_processor,
    random_model,
    takes_images,
)
from zeroloop.compute.model import Model, Output

__all__ = [
    "DTYPES",
    "Batch",
    "Model",
    "Output",
    "auto_class",
    "choose_ds_config",
    "explain_failure",
    "four_bits",
    "from_pretrained",
    "frozen_parts",
    "gather_experts_together",
    "load_processor",
    "prepare",
    "random_model",
    "show_answers",
    "takes_images",
    "write_losses",
]
