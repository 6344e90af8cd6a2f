"""How a micro-batch becomes log-probabilities: attention, the chunked head, kernels, flat parameters, graphs."""

from zeroloop.compute.batch import Batch

__all__ = ["Batch"]
