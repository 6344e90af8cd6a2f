"""Whether training has left a usable model, and if it has not, which checkpoint to go back to."""

from pathlib import Path

from zeroloop.checkpointing.saved import local_checkpoints
from zeroloop.metrics.skipped_steps import SkippedSteps

STRETCH = 2  # this many skipped steps at the end are more than one bad batch
# fp16 skips steps whose loss is finite while it looks for its loss scale, which halves at each of them.
FP16_SKIPS_IN_A_ROW = 4
FP16_SKIPS_IN_ALL = 32


def why_skips_are_a_fault(skipped: SkippedSteps, non_finite_losses: SkippedSteps, steps: int, fp16: bool) -> str | None:
    """For a run that ends after `steps` steps."""
    total = skipped.total
    at_the_end = skipped.consecutive
    if steps and total == steps:
        return f"all of its {steps} steps were skipped, as their gradients were not finite"
    if fp16:
        total = max(non_finite_losses.total, total - FP16_SKIPS_IN_ALL)
        at_the_end = max(non_finite_losses.consecutive, at_the_end - FP16_SKIPS_IN_A_ROW)

    follows_the_only_update = at_the_end > 0 and steps - skipped.total == 1
    if at_the_end >= STRETCH or follows_the_only_update:
        return f"its last {skipped.consecutive} of {steps} steps were skipped, as their gradients were not finite"
    if 2 * total > steps:
        return f"{skipped.total} of its {steps} steps were skipped, as their gradients were not finite"
    return None


def advice(folder: Path, last_applied_step: int, origin: str | None, fp16: bool) -> str:
    """Name the last good checkpoint: one that was usable when it was saved, and that a finite step has followed.

    `origin` is the checkpoint that the run went on from, if any.
    """
    usable = [saved for saved in local_checkpoints(folder) if saved.manifest and saved.manifest.get("usable", True)]
    good = [saved for saved in usable if saved.manifest["step"] < last_applied_step]
    unproven = [saved for saved in usable if saved.manifest["step"] == last_applied_step]
    change = "a lower learning_rate, or bf16 or fp32 instead of fp16" if fp16 else "a lower learning_rate"

    if good:
        text = (
            f"The last good checkpoint is {good[-1].path}. "
            f"Go on with --resume_from_checkpoint {good[-1].path} and {change}."
        )
    elif origin:
        text = f"It has no good checkpoint of its own. Go on from {origin} again, in another output_dir, with {change}."
    else:
        text = f"No checkpoint is known to be good. Begin again with --start_over and {change}."
    if unproven:
        text += f" {unproven[0].path} has finite weights, but no step after it had a finite gradient."
    return text
