"""How a micro-batch becomes log-probabilities: attention, the chunked head, kernels, flat parameters, graphs."""

from zeroloop.dataset.collation import Batch, collate
from zeroloop.memory.planning import choose_ds_config, prepare
from zeroloop.model.device import DTYPES
from zeroloop.model.generation import show_answers, write_losses
from zeroloop.model.loading import (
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
from zeroloop.model.log_prob_model import LogProbModel as Model
from zeroloop.model.log_prob_model import LogProbOutput as Output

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

Batch.of = staticmethod(collate)  # type: ignore[attr-defined]
Batch.sequence = property(lambda batch: batch.sequence_ids)  # type: ignore[attr-defined]
