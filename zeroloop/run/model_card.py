"""The README.md of final/."""

import json
from pathlib import Path

from zeroloop.config import Settings
from zeroloop.run.schedule import Schedule


def model_card(
    settings: Settings, schedule: Schedule, last_step: int | None = None, final_step: int | None = None
) -> str:
    """`last_step` is where training ended, and `final_step` the step that the weights are from."""
    last_step = last_step or schedule.total_steps
    steps = f"{last_step}, of {schedule.global_batch_size} rows"
    if last_step < schedule.total_steps:
        steps += f"; stopped early, of {schedule.total_steps} planned"
    if final_step and final_step != last_step:
        steps += f"; the weights are those of step {final_step}, which had the lowest eval loss"

    is_adapter = settings.finetuning_type == "lora"
    base_path = Path(settings.model_name_or_path)
    base = base_path.resolve().name if base_path.exists() else settings.model_name_or_path

    metadata = [f"library_name: {'peft' if is_adapter else 'transformers'}"]
    if not base_path.exists():  # the Hub refuses a card whose base_model is not one of its models
        metadata.append(f"base_model: {base}")
    metadata.append("tags: [zeroloop]")

    title = f"A LoRA adapter of rank {settings.lora_rank} for {base}." if is_adapter else f"A full fine-tune of {base}."
    facts = [
        f"- Data: {', '.join(Path(name).name for name in settings.dataset)}",
        f"- Steps: {steps}",
        f"- Learning rate: {settings.learning_rate:g}, {settings.lr_scheduler_type}",
        f"- Precision: {settings.precision}",
    ]
    return "\n".join(["---", *metadata, "---", "", title, "", *how_to_prompt(settings), *facts]) + "\n"


def how_to_prompt(settings: Settings) -> list[str]:
    """The saved chat template holds none of these, so whoever serves the model must give them."""
    names = ("default_system", "enable_thinking", "chat_template_kwargs")
    values = {name: getattr(settings, name) for name in names if getattr(settings, name) is not None}
    if not values:
        return []
    introduction = "Prompt it as it was trained, with this system message and these arguments of the chat template:"
    return [introduction, "", f"    {json.dumps(values, ensure_ascii=False)}", ""]
