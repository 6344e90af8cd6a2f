"""Where a setting's default or meaning is not LLaMA-Factory's or the Trainer's. docs/configs.md has the table."""

from zeroloop.config.messages import notice
from zeroloop.config.settings import Settings


def report_differences(settings: Settings, asks_for_warmup_schedule: bool) -> None:
    """For a recipe that was written for another trainer: one notice, of the differences that affect this run."""
    differences = default_differences(settings) | meaning_differences(settings, asks_for_warmup_schedule)
    if differences:
        lines = [f"  {name}: {difference}" for name, difference in differences.items()]
        notice("\n".join(["Here these differ from LLaMA-Factory and the Trainer (see docs/configs.md):", *lines]))


def default_differences(settings: Settings) -> dict[str, str]:
    here_and_there = {
        "learning_rate": (f"{settings.learning_rate:g}", "5e-05"),
        "lr_scheduler_type": (settings.lr_scheduler_type, "linear"),
        "cutoff_len": ("the model's context length", "2048"),
        "precision": ("bf16 or fp16 on a GPU", "fp32"),
        "logging_steps": (str(settings.logging_steps), "500"),
    }
    if settings.finetuning_type == "lora":
        here_and_there["lora_rank"] = (str(settings.lora_rank), "8")
    if not settings.global_batch_size:
        batch_size = "1" if settings.gradient_accumulation_steps else "a global batch of 16"
        here_and_there["per_device_train_batch_size"] = (batch_size, "8")
    if settings.val_size or settings.eval_dataset:
        here_and_there["eval_strategy"] = (settings.eval_strategy, "no")
        if settings.eval_strategy == "steps":
            here_and_there["eval_steps"] = (str(settings.eval_steps), "logging_steps")
    if "interleave_probs" in settings.given:
        here_and_there["mix_strategy"] = ("interleave_over", "concat")
    if "push_to_hub" in settings.given:
        here_and_there["hub_private_repo"] = ("true", "the account's default")

    return {
        name: f"not set, so it is {here} here, and {there} there"
        for name, (here, there) in here_and_there.items()
        if name not in settings.given and name not in settings.stated_by and here != there
    }


def meaning_differences(settings: Settings, asks_for_warmup_schedule: bool) -> dict[str, str]:
    differences = {}
    if settings.cutoff_len:
        differences["cutoff_len"] = "a longer row loses its end; there, its prompt and its answer are both shortened"
    if settings.val_size:
        differences["val_size"] = "other rows are held out, so the eval losses cannot be compared"
    warms_up = settings.warmup_steps or settings.warmup_ratio
    is_constant = settings.lr_scheduler_type == "constant" and "lr_scheduler_type" not in settings.stated_by
    if is_constant and warms_up and not asks_for_warmup_schedule:
        differences["lr_scheduler_type"] = "constant follows the warmup; there, it has none"
    if "enable_thinking" in settings.given:
        differences["enable_thinking"] = "it only goes to the chat template; there, it also adds or removes reasoning"
    if settings.overwrite_output_dir:
        differences["overwrite_output_dir"] = "the same run resumes, unless start_over is set; there, it starts again"
    return differences
