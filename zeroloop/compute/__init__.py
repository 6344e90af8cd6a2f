"""How a micro-batch becomes log-probabilities: attention, the chunked head, kernels, flat parameters, graphs."""

from zeroloop.compute.answers import show_answers
from zeroloop.compute.batch import Batch
from zeroloop.compute.device import DTYPES
from zeroloop.compute.fitting import choose_ds_config, prepare
from zeroloop.compute.loading import explain_failure, gather_experts_together, random_model
from zeroloop.compute.model import Model, Output

__all__ = [
    "DTYPES",
    "Batch",
    "Model",
    "Output",
    "choose_ds_config",
    "explain_failure",
    "gather_experts_together",
    "prepare",
    "random_model",
    "show_answers",
]
