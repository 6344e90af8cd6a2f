"""Checking the settings that mix datasets, before any data is read. dataset/sampling.py applies them."""

import math

from zeroloop.config.messages import UserError, notice


def check_mix(interleave_probs: tuple[float, ...], mix_strategy: str | None, num_datasets: int) -> None:
    if not interleave_probs:
        return
    given = ",".join(f"{share:g}" for share in interleave_probs)
    if not 0 < sum(interleave_probs) < math.inf or min(interleave_probs) < 0:
        raise UserError(f"interleave_probs is {given}. Give each dataset's share of the rows, such as 0.8,0.2.")
    if len(interleave_probs) != num_datasets:
        raise UserError(
            f"interleave_probs has {len(interleave_probs)} shares ({given}) for {num_datasets} name(s) in dataset. "
            "Give one for each, in the same order."
        )
    if mix_strategy == "concat":
        raise UserError("mix_strategy concat takes every row once, whatever interleave_probs says. Keep one of them.")
    if mix_strategy == "interleave_once":
        notice("interleave_once takes every row once, and each epoch is shuffled, so interleave_probs changes nothing.")
