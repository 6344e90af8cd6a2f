"""Where a setting's default or meaning is not LLaMA-Factory's or the Trainer's. docs/configs.md has the table."""

from zeroloop.config.messages import notice
from zeroloop.config.settings import Settings
from zeroloop.config.values import BOOLEANS, RawValues, normalized


def report_differences(settings: Settings, written: RawValues) -> None:
    """For a recipe that was written for another trainer: one notice, of the differences that affect this run."""
    differences = default_differences(settings) | meaning_differences(settings, written)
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
    if settings.interleave_probs:
        here_and_there["mix_strategy"] = ("interleave_over", "concat")
    if settings.push_to_hub:
        here_and_there["hub_private_repo"] = ("true", "the account's default")

    return {
        name: f"the default is {here} here, and {there} there"
        for name, (here, there) in here_and_there.items()
        if name not in settings.given and name not in settings.stated_by and here != there
    }


def meaning_differences(settings: Settings, written: RawValues) -> dict[str, str]:
    """`written` has the recipe's keys and the flags, before any is translated or dropped."""
    differences = {}
    if settings.stage == "pt":
        differences["stage"] = "pt splits each document by itself; there, documents are joined and cut into equal rows"
    elif settings.cutoff_len:
        differences["cutoff_len"] = "a longer row loses its end; there, its prompt and its answer are both shortened"
    if settings.val_size:
        differences["val_size"] = "other rows are held out, so the eval losses cannot be compared"
    warms_up = settings.warmup_steps or settings.warmup_ratio
    is_constant = normalized(written.get("lr_scheduler_type")) == "constant"
    if is_constant and warms_up and "lr_scheduler_type" not in settings.stated_by:
        differences["lr_scheduler_type"] = "constant follows the warmup; there, it has none"
    if "enable_thinking" in settings.given:
        differences["enable_thinking"] = "it only goes to the chat template; there, it also adds or removes reasoning"
    if settings.compute_accuracy:
        differences["compute_accuracy"] = "each token counts alike; there, each row does"
    if settings.push_to_hub:
        differences["push_to_hub"] = "only final/ is uploaded; there, the model is also uploaded at each save"

    if settings.finetuning_type == "lora" and not settings.additional_target:
        there = "there, LoRA also trains the whole embeddings and LM head, as additional_target does here"
        if settings.add_special_tokens:
            differences["add_special_tokens"] = f"only these tokens' rows are trained; {there}"
        elif BOOLEANS.get(normalized(written.get("resize_vocab"))):
            differences["resize_vocab"] = f"it does nothing; {there}"
    if settings.overwrite_output_dir:
        differences["overwrite_output_dir"] = "the same run resumes, unless start_over is set; there, it starts again"
    return differences
