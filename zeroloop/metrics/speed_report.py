"""The line that says where the time goes, and whether the run's length is right or something is wrong."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from zeroloop.config import print_rank0
from zeroloop.config.ds_config import offloads
from zeroloop.memory.estimate import EFFICIENT_TOKENS
from zeroloop.metrics.logger import clock

if TYPE_CHECKING:
    from zeroloop.run.training_run import Run

POOR, GOOD = 0.2, 0.4  # shares of the rate of a large matrix product
LARGE = 0.3  # a share of the step that only compute should have
PARTS = {
    "data": ("data",),
    "compute": ("forward", "backward"),
    "communication": ("communication",),
    "optimizer": ("optimizer",),
}


class Step(NamedTuple):
    """An ordinary step, over all ranks."""

    seconds: float
    tokens: int
    passes: int
    flops: float


def measure(run: "Run", engine: Any, batches: Sequence[Any], seconds: float) -> Step:
    real = [batch for batch in batches if not batch.filler]
    mine = seconds, sum(sum(batch.lengths) for batch in real), len(real), sum(map(engine.module.flops, real))
    times, tokens, passes, flops = zip(*run.gather(mine), strict=True)
    return Step(max(times), sum(tokens), sum(passes), sum(flops))


def report(run: "Run", engine: Any, first: list[Step], spent: dict[str, float]) -> None:
    """The speed is that of the median ordinary step, since the first ones also compile and capture."""
    usual = sorted(first[1:], key=lambda step: step.tokens / step.seconds)[(len(first) - 1) // 2]
    ranks, peaks = zip(*run.gather((dict(spent), engine.module.peak_flops)), strict=True)
    times = {part: sum(each.get(name, 0.0) for each in ranks for name in names) for part, names in PARTS.items()}
    shares = {part: seconds / sum(times.values()) for part, seconds in times.items()}
    used = usual.flops / usual.seconds / sum(peaks)
    left = run.total_tokens * (1 - run.step / run.total_steps) * usual.seconds / usual.tokens
    device = "GPU" if run.device.type == "cuda" else "CPU"
    parts = ", ".join(f"{part} {share:.0%}" for part, share in shares.items())
    rate = f"{used:.0%} of this {device}'s measured {sum(peaks) / run.ranks / 1e12:.3g} TFLOP/s in use"
    line = f"time     {parts}; {rate}; {clock(left)} left. "
    if used > 1:
        print_rank0(
            f"{line}Something else used the {device} while its rate was measured, so that share and `mfu` are too high."
        )
    elif used >= POOR:
        print_rank0(f"{line}That is sound: this job needs about this long here.")
    else:
        cause = likeliest_cause(run, engine.module, shares, usual.tokens // usual.passes)
        print_rank0(f"{line}That is poor: a good {GOOD:.0%} would leave {clock(left * used / GOOD)}. {cause}")


def likeliest_cause(run: "Run", model: Any, shares: dict[str, float], tokens: int) -> str:
    """And its cure. `tokens` are those of a micro-batch."""
    settings, on_gpu = run.settings, run.device.type == "cuda"
    offloaded = offloads(run.ds_config, "optimizer") or offloads(run.ds_config, "param")
    sharded = run.ds_config["zero_optimization"]["stage"] == 3
    plan = "`zeroloop plan` shows whether a config without it fits"
    causes = [
        (not on_gpu and settings.precision != "fp32", "Most CPUs only emulate 16 bits: set precision to fp32."),
        (shares["data"] > LARGE, "The ranks wait for rows: put images and token_cache_dir on a local disk."),
        (shares["communication"] > LARGE and sharded, f"ZeRO-3 gathers the weights at every pass: {plan}."),
        (shares["communication"] > LARGE, "The ranks wait for the link or for each other: raise global_batch_size."),
        (offloaded, f"Offload moves work to the host: {plan}."),
        (shares["optimizer"] > LARGE, "Each update has too few rows: raise global_batch_size."),
        (not on_gpu, "This is a CPU: if the machine has a GPU, `zeroloop doctor` says why torch does not use it."),
        (
            tokens < EFFICIENT_TOKENS,
            f"A pass has only {tokens:,} tokens: raise global_batch_size or micro_batch_tokens.",
        ),
        (sharded, f"ZeRO-3 rules out the fused layers: {plan}."),
        (settings.quantization_bit, "4-bit weights are unpacked at every pass: drop quantization_bit if 16 bits fit."),
        (model.sees_images, "The vision tower's arithmetic is not counted: lower image_max_pixels to shorten it."),
        (model.no_fusing or model.no_kernels, "Fast paths are off: the summary's line `without` says why."),
        (settings.gradient_checkpointing is True, "Every layer is computed twice: set gradient_checkpointing to auto."),
    ]
    unknown = "The kernels are slow: `zeroloop doctor` times attention on this GPU, and --profile names the slowest."
    return next((cause for applies, cause in causes if applies), unknown)
