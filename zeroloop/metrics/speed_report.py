"""The `time` line: where a step's time goes, how long the run will take, and why, if that is too long."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from zeroloop.config import Settings, print_rank0
from zeroloop.config.ds_config import DsConfig, offloads, zero_stage
from zeroloop.distributed.context import DistContext
from zeroloop.memory.search import EFFICIENT_TOKENS
from zeroloop.metrics.throughput import Work, format_duration, over_all_ranks

POOR_MFU = 0.2
GOOD_MFU = 0.4
LARGE_SHARE = 0.3  # of a step's time; only compute should take more
ENOUGH_STEPS = 9  # the speed is judged after this many steps or this many seconds, and after two steps at least
ENOUGH_SECONDS = 60.0
PHASES_OF_PART = {
    "data": ("data",),
    "compute": ("forward", "backward"),
    "communication": ("communication",),
    "optimizer": ("optimizer",),
}


@dataclass
class SpeedReport:
    """Every rank calls every method."""

    dist: DistContext
    settings: Settings
    ds_config: DsConfig
    total_steps: int
    total_tokens: int
    peak_flops: float  # FLOP/s of this rank's device
    sees_images: bool
    all_fast_paths: bool  # whether fused layers and kernels are both on
    steps: list[Work] = field(default_factory=list)  # the first ones, each over all ranks

    def add_step(self, own_work: Work) -> None:
        self.steps.append(over_all_ranks(self.dist.all_gather_object(own_work)))

    def has_enough_steps(self, step: int) -> bool:
        if len(self.steps) < 2:
            return False
        seconds = sum(work.seconds for work in self.steps)
        return len(self.steps) >= ENOUGH_STEPS or seconds > ENOUGH_SECONDS or step == self.total_steps - 1

    def print(self, step: int, seconds_by_phase: Mapping[str, float]) -> None:
        # The first step compiles kernels, and some others capture CUDA graphs, so take the median of the rest.
        by_speed = sorted(self.steps[1:], key=lambda work: work.tokens / work.seconds)
        typical = by_speed[len(by_speed) // 2]
        shares = self.shares_of_time(seconds_by_phase)
        total_peak_flops = sum(self.dist.all_gather_object(self.peak_flops))
        mfu = typical.flops / typical.seconds / total_peak_flops
        tokens_left = self.total_tokens * (1 - step / self.total_steps)
        seconds_left = tokens_left * typical.seconds / typical.tokens

        device = "GPU" if self.dist.device.type == "cuda" else "CPU"
        if mfu > 1:
            verdict = (
                f"Something else used the {device} while its peak was measured, so that share and `mfu` are too high."
            )
        elif mfu >= POOR_MFU:
            verdict = "That is normal: this job needs about this long here."
        else:
            at_good_mfu = format_duration(seconds_left * mfu / GOOD_MFU)
            cause = self.likeliest_cause(shares, typical.tokens // typical.micro_batches)
            verdict = f"That is poor: a good {GOOD_MFU:.0%} would leave {at_good_mfu}. {cause}"

        breakdown = ", ".join(f"{part} {share:.0%}" for part, share in shares.items())
        peak_tflops = total_peak_flops / self.dist.world_size / 1e12
        utilization = f"{mfu:.0%} of this {device}'s measured {peak_tflops:.3g} TFLOP/s in use"
        print_rank0(f"time     {breakdown}; {utilization}; {format_duration(seconds_left)} left. {verdict}")

    def shares_of_time(self, seconds_by_phase: Mapping[str, float]) -> dict[str, float]:
        """Each part's share of the time, over all ranks."""
        seconds = dict.fromkeys(PHASES_OF_PART, 0.0)
        for rank_seconds in self.dist.all_gather_object(dict(seconds_by_phase)):
            for part, phases in PHASES_OF_PART.items():
                seconds[part] += sum(rank_seconds.get(phase, 0.0) for phase in phases)
        total = sum(seconds.values())
        return {part: part_seconds / total for part, part_seconds in seconds.items()}

    def likeliest_cause(self, shares: Mapping[str, float], micro_batch_tokens: int) -> str:
        """The first cause that applies, with its fix."""
        settings = self.settings
        on_gpu = self.dist.device.type == "cuda"
        sharded = zero_stage(self.ds_config) == 3
        see_plan = "`zeroloop plan` shows whether a config without it fits"

        if not on_gpu and settings.precision != "fp32":
            return "Most CPUs only emulate 16 bits: set precision to fp32."
        if shares["data"] > LARGE_SHARE:
            return "The ranks wait for rows: put images and token_cache_dir on a local disk."
        if shares["communication"] > LARGE_SHARE and sharded:
            return f"ZeRO-3 gathers the weights at every pass: {see_plan}."
        if shares["communication"] > LARGE_SHARE:
            return "The ranks wait for the network or for each other: raise global_batch_size."
        if offloads(self.ds_config, "optimizer") or offloads(self.ds_config, "param"):
            return f"Offload moves work to the host: {see_plan}."
        if shares["optimizer"] > LARGE_SHARE:
            return "Each optimizer step has too few rows: raise global_batch_size."
        if not on_gpu:
            return "This is a CPU: if the machine has a GPU, `zeroloop doctor` says why torch does not use it."
        if micro_batch_tokens < EFFICIENT_TOKENS:
            return (
                f"A micro-batch has only {micro_batch_tokens:,} tokens: raise global_batch_size or micro_batch_tokens."
            )
        if sharded and not self.all_fast_paths:
            return f"Without the fused layers, ZeRO-3 gathers module by module: {see_plan}."
        if settings.quantization_bit:
            return "4-bit weights are dequantized at every pass: drop quantization_bit if 16 bits fit."
        if self.sees_images:
            return "The vision tower's FLOPs are not counted: lower image_max_pixels to spend less time in it."
        if not self.all_fast_paths:
            return "Fast paths are off: the summary's line `without` says why."
        if settings.gradient_checkpointing is True:
            return "Every layer is computed twice: set gradient_checkpointing to auto."
        return "The kernels are slow: `zeroloop doctor` times attention on this GPU, and --profile names the slowest."
