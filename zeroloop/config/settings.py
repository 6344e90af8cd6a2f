"""Every setting, with its type, default and help."""

import copy
import datetime
import json
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar

from zeroloop.config.messages import UserError

S = TypeVar("S", bound="Settings")


def setting(
    default: Any,
    help: str,
    *,
    defines_run: bool = False,
    path: bool = False,
    least: float | None = None,
    below: float | None = None,
) -> Any:
    """Declare a setting.

    One that `defines_run` changes what is learnt, so a run cannot continue with another value of it.
    A `path` is looked for beside the recipe too, and counts towards a run's identity by content, not by name.
    """
    metadata = {"help": help, "defines_run": defines_run, "path": path, "least": least, "below": below}
    return field(default=default, metadata=metadata)


def defining(default: Any, help: str, **rules: Any) -> Any:
    return setting(default, help, defines_run=True, **rules)


@dataclass
class Settings:
    """The recipe's keys, which are also the flags. Subclass it in train.py to add your own."""

    # Model
    model_name_or_path: str = defining("", "A model on the Hugging Face Hub, or a folder.", path=True)
    finetuning_type: Literal["lora", "full"] = defining("lora", "Train adapters, or every weight.")
    lora_rank: int = defining(16, "The adapters' rank.", least=1)
    lora_alpha: float | None = defining(None, "The adapters' scale times their rank. Default: twice the rank.", least=0)
    lora_dropout: float = defining(0.0, "Dropout on the adapters' input.", least=0, below=1)
    lora_target: tuple[str, ...] = defining(("all",), "Modules to adapt. `all` is every linear layer but the head.")
    additional_target: tuple[str, ...] = defining((), "Modules trained in full beside the adapters, such as lm_head.")
    adapter_name_or_path: str | None = defining(None, "Start from the LoRA adapter in this folder.", path=True)
    quantization_bit: Literal[4] | None = defining(None, "Keep the frozen weights in 4 bits (LoRA, ZeRO 1 or 2).")
    precision: Literal["auto", "bf16", "fp16", "fp32"] = setting(
        "auto", "Working precision. `auto` is bf16 on a GPU that has it, fp16 on an older one, fp32 on a CPU."
    )
    trust_remote_code: bool = setting(False, "Run the Python code in the model's repository.")
    freeze_vision_tower: bool = defining(True, "Leave an image-text model's vision tower as it is.")
    freeze_multi_modal_projector: bool = defining(True, "Leave the projector, between tower and text, as it is.")

    # Data
    dataset: tuple[str, ...] = defining(
        (), "Files, folders, globs, Hugging Face datasets or names in dataset_info.json.", path=True
    )
    eval_dataset: tuple[str, ...] = setting((), "Held-out rows, named like `dataset`.", path=True)
    dataset_dir: str | None = defining(None, "The folder of dataset_info.json and of relative names.", path=True)
    dataset_config: str | None = defining(None, "A Hugging Face dataset's config. Or name it as name:config:split.")
    dataset_split: str | None = defining(None, "Its split, such as train[:200]. Default: train.")
    eval_dataset_split: str | None = setting(None, "That of `eval_dataset`. Default: validation, test or else train.")
    messages_column: str | None = defining(None, "The column that holds a list of messages, if not a usual one.")
    prompt_column: str | None = defining(None, "The column that holds the question, if not a usual one.")
    query_column: str | None = defining(None, "A column to append to the question, like Alpaca's input.")
    response_column: str | None = defining(None, "The column that holds the answer, if not a usual one.")
    system_column: str | None = defining(None, "The column that holds the system message, if not a usual one.")
    text_column: str | None = defining(None, "A column of plain text, of which every token is trained.")
    val_size: float = defining(0.0, "Hold out this share (below 1) or count of the training rows.", least=0)
    max_samples: int | None = defining(None, "Use only this many rows, drawn by the seed.", least=1)
    cutoff_len: int | None = defining(None, "Cut rows at this many tokens. Default: the model's context.", least=2)
    chat_template: str | None = defining(None, "A Jinja file. Default: the model's own template.", path=True)
    template_date: str = defining("2026-01-01", "The date shown to templates that ask for today's.")
    train_on_prompt: bool = defining(False, "Train every token, not only the answers.")
    mask_history: bool = defining(False, "Train only the last answer of each conversation.")
    drop_reasoning: bool = defining(False, "Remove the answers' reasoning, as for a template that leaves it out.")
    media_dir: str | None = setting(None, "The folder of relative image paths. Default: the data file's.", path=True)
    image_max_pixels: int = defining(768 * 768, "Shrink larger images to this area.", least=1)
    image_min_pixels: int = defining(32 * 32, "Enlarge smaller images to this area.", least=1)
    skip_bad_rows: bool = setting(False, "Count and skip malformed rows instead of stopping.")
    preprocessing_num_workers: int | None = setting(None, "Processes that tokenise. Default: all cores.", least=1)
    token_cache_dir: str | None = setting(
        None, "Where prepared tokens are kept. Default: $ZEROLOOP_CACHE, or else ~/.cache/zeroloop."
    )

    # Steps
    global_batch_size: int | None = defining(None, "Rows a step, over all ranks. Default: 16.", least=1)
    per_device_train_batch_size: int | None = setting(
        None, "Times accumulation and ranks at the first start, another way to give the global batch.", least=1
    )
    gradient_accumulation_steps: int | None = setting(None, "See `per_device_train_batch_size`.", least=1)
    num_train_epochs: float = defining(3.0, "Passes over the rows.", least=0)
    max_steps: int | None = defining(None, "Train this many steps, whatever the epochs.", least=1)
    learning_rate: float | None = defining(None, "The peak rate. Default: 2e-4 for LoRA, 2e-5 for full.", least=0)
    lr_scheduler_type: Literal["cosine", "linear", "constant"] = defining("cosine", "The rate after the warm-up.")
    warmup_ratio: float = defining(0.0, "The share of the steps over which the rate rises.", least=0, below=1)
    warmup_steps: int = defining(0, "The same as a count, which beats the ratio.", least=0)
    weight_decay: float = defining(0.0, "AdamW's decay, on matrices only.", least=0)
    adam_beta1: float = defining(0.9, "AdamW's decay of the mean gradient.", least=0, below=1)
    adam_beta2: float = defining(0.999, "AdamW's decay of the mean squared gradient.", least=0, below=1)
    adam_epsilon: float = defining(1e-8, "What AdamW adds to its divisor.", least=0)
    max_grad_norm: float = defining(1.0, "Clip the gradient to this norm; 0 does not clip.", least=0)
    seed: int = defining(42, "Decides the order of the rows, the adapters' start and dropout.", least=0)

    # Speed and memory
    deepspeed: str | None = setting(None, "A DeepSpeed JSON file, such as ds_configs/zero3.json.", path=True)
    micro_batch_tokens: int | Literal["auto"] = setting(
        "auto", "Tokens in one forward pass. This bounds memory; a longer row goes alone.", least=1
    )
    gradient_checkpointing: bool | Literal["auto"] = setting(
        "auto", "Recompute activations. `auto` recomputes only as many layers as memory demands."
    )
    max_memory_gib: float | None = setting(None, "Use at most this much of each GPU's memory.", least=0.1)
    optimizer_precision: Literal["fp32", "bf16"] = setting(
        "fp32", "Master weights and Adam's state. bf16 halves their memory, and loses small updates."
    )
    fast_paths: bool = setting(
        True, "Fused layers, kernels, CUDA graphs and the faster step. Packing and the chunked head stay on without it."
    )
    reference_mode: bool = setting(
        False, "Run Transformers' own forward pass and DeepSpeed's own backward and step, with nothing replaced. Slow."
    )

    # Run
    output_dir: str | None = setting(None, "Default: a folder under runs/, named from what defines the run.")
    logging_steps: int = setting(10, "Steps between log lines.", least=1)
    eval_strategy: Literal["steps", "epoch", "no"] = setting("steps", "When to evaluate the held-out rows.")
    eval_steps: int = setting(500, "Steps between evaluations. The last step is always evaluated.", least=1)
    save_strategy: Literal["steps", "epoch", "no"] = setting("steps", "When to save. `no` still writes final/.")
    save_steps: int = setting(500, "Steps between checkpoints.", least=1)
    save_minutes: float = setting(30.0, "Also save by the clock, keeping the newest two; 0 does not.", least=0)
    save_total_limit: int | None = setting(None, "Keep only this many of the checkpoints saved by step.", least=1)
    load_best_model_at_end: bool = setting(False, "Save at each evaluation, and make final/ from the lowest eval_loss.")
    max_skipped_steps: int = setting(25, "Stop after this many non-finite steps in a row.", least=1)
    resume_from_checkpoint: str | None = setting(
        None, "Go on from this checkpoint, even with another rate, length or data."
    )
    overwrite_output_dir: bool = setting(False, "Move a different, finished run aside. Nothing is deleted.")
    show_answers: int = setting(0, "At the end, answer this many held-out prompts before and after.", least=0)

    # Monitors
    report_to: tuple[str, ...] = setting((), "Also send the log to tensorboard, to wandb, or to both.")
    logging_dir: str | None = setting(None, "TensorBoard's folder. Default: tensorboard/ in output_dir.")
    run_name: str | None = setting(None, "The run's name in Weights & Biases. Default: that of output_dir.")
    plot_loss: bool = setting(False, "Draw the losses in training_loss.png, at each save and at the end.")

    # Benchmarks
    random_weights: bool = defining(False, "Build the model on the device from its config alone.")
    save_nothing: bool = setting(False, "Write no checkpoint, and no final/.")

    # Modes
    preview: int = setting(0, "Print this many rows with the trained tokens marked, and stop.", least=0)
    preview_file: str | None = setting(None, "Write every prepared row to this file as a JSON line, and stop.")
    dry_run: bool = setting(False, "Try the heaviest step, a save and a load, keep nothing, and stop.")
    profile: bool = setting(False, "Record steps 3 to 5 with torch.profiler, print the top operators, and stop.")
    profile_dir: str = setting("profiles", "The folder that `profile` writes its traces to.")
    loss_of: str | None = setting(None, "Write each held-out row's loss under this saved model or adapter, and stop.")
    loss_file: str = setting("losses.jsonl", "The file that `loss_of` writes, a JSON line for each row.")

    def __post_init__(self) -> None:
        # What the user typed, as opposed to a default: a DeepSpeed config may override only the latter.
        self.given = {each.name for each in fields(self) if getattr(self, each.name) != each.default}
        self.stated_by: dict[str, str] = {}  # the settings that such a config or an adapter gave, and where
        self.sections: dict[str, Any] = {}  # what the config's optimizer, scheduler and monitors say beyond those
        if self.lora_alpha is None:
            self.lora_alpha = 2.0 * self.lora_rank
        if self.learning_rate is None:
            self.learning_rate = 2e-4 if self.finetuning_type == "lora" else 2e-5

    def with_values(self: S, **values: object) -> S:
        """A copy with these values resolved. It still knows which settings the user gave."""
        resolved = copy.copy(self)
        vars(resolved).update(values)
        return resolved

    def defining_sections(self) -> str | None:
        """What a DeepSpeed config adds to the run's identity. Its optimizer differs from ours only in how it decays."""
        names = ("optimizer", "scheduler") if self.weight_decay else ("scheduler",)
        found = {name: self.sections[name] for name in names if name in self.sections}
        return json.dumps(found, sort_keys=True) if found else None

    def check(self) -> None:
        """Refuse values that are wrong only together."""
        if not self.model_name_or_path:
            raise UserError("No model is named. Add --model_name_or_path, with a Hub name or a folder.")
        if not self.dataset:
            raise UserError("No data is named. Add --dataset, with a file, a folder or a Hub name.")
        if self.quantization_bit and self.finetuning_type != "lora":
            raise UserError("4-bit weights cannot be trained. Set finetuning_type to lora, or drop quantization_bit.")
        if self.val_size and self.eval_dataset:
            raise UserError("Both val_size and eval_dataset name held-out rows. Keep one of them.")
        if self.val_size > 1 and self.val_size % 1:
            raise UserError(f"val_size is {self.val_size}. Give a share below 1, or a whole number of rows.")
        if self.text_column and (self.messages_column or self.prompt_column or self.response_column):
            raise UserError("text_column makes rows plain text, and the other columns a conversation. Keep one kind.")
        if self.train_on_prompt and self.mask_history:
            raise UserError("train_on_prompt trains everything and mask_history only the last answer. Keep one.")
        if self.image_min_pixels > self.image_max_pixels:
            raise UserError(f"image_min_pixels is above image_max_pixels, {self.image_max_pixels}. Lower it.")
        if not self.num_train_epochs and not self.max_steps:
            raise UserError("num_train_epochs is 0, so nothing would be trained. Raise it, or set max_steps.")
        if self.load_best_model_at_end:
            if not (self.val_size or self.eval_dataset) or self.eval_strategy == "no":
                raise UserError(
                    "load_best_model_at_end needs evaluations. Set val_size or eval_dataset, with an eval_strategy."
                )
            if self.save_nothing:
                raise UserError("load_best_model_at_end needs checkpoints, which save_nothing forbids. Keep one.")
        if unknown := set(self.report_to) - {"tensorboard", "wandb"}:
            raise UserError(f"report_to names {', '.join(sorted(unknown))}. It takes tensorboard, wandb, both or none.")
        if self.dry_run and self.profile:
            raise UserError("dry_run and profile each take steps of their own choice. Run one after the other.")
        try:
            datetime.date.fromisoformat(self.template_date)
        except ValueError:
            raise UserError(f"template_date is {self.template_date!r}. Write it like 2026-01-31.") from None
