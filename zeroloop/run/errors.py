"""Which exceptions are the user's to fix, and the message that each one ends the run with."""

import torch

from zeroloop.config import UserError
from zeroloop.config.exit_states import OUT_OF_MEMORY, REFUSED, STOPPED
from zeroloop.distributed.signals import StoppedBeforeTraining

OUT_OF_MEMORY_TEXTS = (
    "CUDA error: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "DefaultCPUAllocator: can't allocate memory",
)
OUT_OF_MEMORY_FIX = (
    "Memory is bounded by micro_batch_tokens, not by the per-device batch size. Lower micro_batch_tokens or "
    "cutoff_len, set max_memory_gib below what is free so that `auto` leaves more room, set gradient_checkpointing "
    "to true or quantization_bit to 4, or choose a higher ZeRO stage, such as --deepspeed ds_configs/zero3.json."
)
NON_FINITE_FIX = (
    "The checkpoints are as they were. Go on from an earlier one with resume_from_checkpoint and a lower "
    "learning_rate, or with bf16 or fp32 instead of fp16."
)


def classify(error: BaseException) -> tuple[str, str] | None:
    """The exit state and the message for an exception, or None if it is a crash, which keeps its traceback."""
    text = str(error)
    if isinstance(error, UserError):
        return REFUSED, text
    if isinstance(error, StoppedBeforeTraining):
        return STOPPED, "Stopped before the first step."
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in text for sign in OUT_OF_MEMORY_TEXTS):
        request = "".join(f" ({sentence})" for sentence in text.split(". ") if sentence.startswith("Tried to allocate"))
        return OUT_OF_MEMORY, f"Out of memory{request}. {OUT_OF_MEMORY_FIX}"
    if "loss scale already at minimum" in text:  # DeepSpeed raises a bare Exception
        return REFUSED, f"The gradients are not finite even at fp16's lowest loss scale. {NON_FINITE_FIX}"
    return None
