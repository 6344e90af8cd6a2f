"""Every setting, with its type, default and help text. `--help` and docs/settings.md are generated from this file."""

import copy
import datetime
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar

from zeroloop.config.chatml import with_template_markers
from zeroloop.config.messages import UserError
from zeroloop.config.mixing import check_mix
from zeroloop.config.positional import later_settings_by_keyword
from zeroloop.config.urls import DATA_SETTINGS, refuse_url

S = TypeVar("S", bound="Settings")

LORA_LEARNING_RATE = 2e-4
FULL_LEARNING_RATE = 2e-5
MONITORS = ("tensorboard", "wandb")


def setting(
    default: Any,
    help: str,
    *,
    defines_run: bool = False,
    path: bool = False,
    least: float | None = None,
    below: float | None = None,
) -> Any:
    """Declare a field of `Settings`. It becomes a flag and a recipe key.

    defines_run   The setting changes what the model learns, so a run cannot be resumed with another value of it.
    path          A relative value is also looked for beside the recipe. The run's identity depends on the file's
                  content, and not on its name.
    least, below  A number must satisfy least <= value < below.
    """
    metadata = {"help": help, "defines_run": defines_run, "path": path, "least": least, "below": below}
    return field(default=default, metadata=metadata)


def defining(
    default: Any, help: str, *, path: bool = False, least: float | None = None, below: float | None = None
) -> Any:
    """Short for `setting(..., defines_run=True)`."""
    return setting(default, help, defines_run=True, path=path, least=least, below=below)


@dataclass
@later_settings_by_keyword
class Settings:
    """The recipe's keys, which are also the flags. Subclass it in train.py to add your own."""

    # Model
    model_name_or_path: str = defining("", "A model ID on the Hugging Face Hub, or a local folder.", path=True)
    model_revision: str | None = setting(None, "The branch, tag or commit of a model on the Hub. Default: main.")
    add_special_tokens: tuple[str, ...] = defining(
        (), "Tokens to add to the vocabulary, or untrained ones to train. LoRA trains their rows of the embeddings too."
    )
    finetuning_type: Literal["lora", "full"] = defining("lora", "Train LoRA adapters, or all of the weights.")
    lora_rank: int = defining(16, "The rank of the LoRA matrices.", least=1)
    lora_alpha: float | None = defining(
        None, "An adapter's output is scaled by `lora_alpha` / `lora_rank`. Default: twice the rank.", least=0
    )
    lora_dropout: float = defining(0.0, "The dropout probability on the adapters' input.", least=0, below=1)
    use_rslora: bool = defining(False, "Rank-stabilized LoRA: scale by `lora_alpha` / sqrt(`lora_rank`).")
    use_dora: bool = defining(False, "DoRA: also train the magnitude of each output. It runs without the fused layers.")
    lora_target: tuple[str, ...] = defining(
        ("all",),
        "The modules that get an adapter, such as q_proj,v_proj. `all` is every projection of attention, recurrent "
        "blocks, MLPs and routed experts.",
    )
    lora_experts: bool = defining(True, "In a mixture of experts, `lora_target` also applies to the routed experts.")
    peft_lora_targets: bool = setting(
        False, "Let PEFT decide by model type what `lora_target` means. It is set for a run that zeroloop 0.1.0 began."
    )
    additional_target: tuple[str, ...] = defining(
        (), "Modules to train in full alongside the adapters, such as lm_head. PEFT calls them modules_to_save."
    )
    adapter_name_or_path: str | None = defining(
        None, "Start from the LoRA adapter in this folder, instead of a new one.", path=True
    )
    quantization_bit: Literal[4] | None = defining(
        None, "Quantize the frozen weights to 4 bits, as in QLoRA. It needs LoRA."
    )
    quantize_experts: bool | None = defining(
        None,
        "Whether a 4-bit mixture's routed experts are in 4 bits too. Default: yes, unless the run began without.",
    )
    precision: Literal["auto", "bf16", "fp16", "fp32"] = setting(
        "auto",
        "The dtype of the forward and backward passes. `auto` is bf16 on a GPU that supports it, fp16 on an older GPU, "
        "and fp32 on a CPU.",
    )
    trust_remote_code: bool = setting(False, "Allow Transformers to run the Python code in the model's repository.")
    cache_dir: str | None = setting(
        None,
        "The folder for models and datasets from the Hugging Face Hub. Default: the Hub's own, under $HF_HOME.",
        path=True,
    )
    freeze_vision_tower: bool = defining(True, "Do not train an image-text model's vision tower.")
    freeze_multi_modal_projector: bool = defining(
        True, "Do not train the projector between the vision tower and the language model."
    )

    # Data
    stage: Literal["sft", "pt"] = defining(
        "sft", "`pt` is continued pre-training: plain text is split into rows at `cutoff_len`, instead of being cut."
    )
    dataset: tuple[str, ...] = defining(
        (), "The training data: files, folders, globs, Hugging Face datasets or names in dataset_info.json.", path=True
    )
    eval_dataset: tuple[str, ...] = setting((), "The evaluation data, in any form that `dataset` takes.", path=True)
    dataset_dir: str | None = defining(
        None, "The folder that holds dataset_info.json, and in which relative dataset names are looked up.", path=True
    )
    dataset_config: str | None = defining(
        None, "The config (subset) of a Hugging Face dataset. You can also write the dataset as name:config:split."
    )
    dataset_split: str | None = defining(
        None, "The split of a Hugging Face dataset to train on, such as train[:200]. Default: train."
    )
    eval_dataset_split: str | None = setting(
        None, "The split of `eval_dataset`. Default: the first that exists of validation, test and train."
    )
    messages_column: str | None = defining(None, "The column with the list of messages. Default: detected by name.")
    prompt_column: str | None = defining(None, "The column with the user's prompt. Default: detected by name.")
    query_column: str | None = defining(None, "A column to append to the prompt, like Alpaca's input.")
    response_column: str | None = defining(None, "The column with the assistant's response. Default: detected by name.")
    system_column: str | None = defining(None, "The column with the system message. Default: detected by name.")
    text_column: str | None = defining(None, "A column of plain text. All of its tokens count in the loss.")
    val_size: float = defining(
        0.0, "Split an eval dataset off the training data: a fraction if below 1, otherwise a number of rows.", least=0
    )
    max_samples: int | None = defining(None, "Use a random sample of this many rows, chosen by `seed`.", least=1)
    max_samples_per_dataset: int | None = defining(
        None, "Read only this many rows from the start of each dataset. This is LLaMA-Factory's `max_samples`.", least=1
    )
    interleave_probs: tuple[float, ...] = defining((), "Each dataset's share of the training rows, such as 0.8,0.2.")
    mix_strategy: Literal["concat", "interleave_under", "interleave_over", "interleave_once"] | None = defining(
        None,
        "An epoch of a mix ends when one dataset is used up (`interleave_under`), or when all are (`interleave_over`). "
        "The other two take each row once. Default: `interleave_over` with `interleave_probs`, otherwise `concat`.",
    )
    cutoff_len: int | None = defining(
        None, "Truncate sequences to this many tokens. Default: the model's context length.", least=2
    )
    chat_template: str | None = defining(
        None, "A Jinja file, or `chatml` for the built-in ChatML. Default: the model's own template.", path=True
    )
    chat_template_kwargs: dict[str, Any] | None = defining(
        None, "Variables for the chat template, as a mapping or JSON. A row's own override them."
    )
    enable_thinking: bool | None = defining(
        None, "The chat template's variable of this name. Default: the template's own choice."
    )
    default_system: str | None = defining(None, "The system message of each conversation that has none.")
    template_date: str = defining("2026-01-01", "The date that a chat template gets when it asks for today's date.")
    train_on_prompt: bool = defining(False, "Compute the loss on all tokens, and not only on the assistant's turns.")
    mask_history: bool = defining(False, "Compute the loss only on the last assistant turn of each conversation.")
    drop_reasoning: bool = defining(
        False, "Remove the reasoning from the assistant's turns. Use it if the chat template leaves reasoning out."
    )
    media_dir: str | None = setting(
        None, "The folder that relative image paths start from. Default: the data file's folder.", path=True
    )
    image_max_pixels: int = defining(768 * 768, "Scale larger images down to this many pixels.", least=1)
    image_min_pixels: int = defining(32 * 32, "Scale smaller images up to this many pixels.", least=1)
    skip_bad_rows: bool = setting(False, "Skip malformed rows and report their number, instead of stopping.")
    preprocessing_num_workers: int | None = setting(
        None, "The number of processes that tokenize the data. Default: one for each core.", least=1
    )
    token_cache_dir: str | None = setting(
        None, "The folder for the cache of tokenized data. Default: $ZEROLOOP_CACHE, or else ~/.cache/zeroloop."
    )

    # Steps
    global_batch_size: int | None = defining(
        None, "The number of rows in an optimizer step, over all ranks. Default: 16.", least=1
    )
    per_device_train_batch_size: int | None = setting(
        None,
        "If set, global batch = this x `gradient_accumulation_steps` x world size, fixed at the first start. "
        "It does not bound memory: `micro_batch_tokens` does.",
        least=1,
    )
    gradient_accumulation_steps: int | None = setting(
        None, "Only a factor of the global batch size: see `per_device_train_batch_size`.", least=1
    )
    num_train_epochs: float = defining(3.0, "The number of epochs, which may be fractional.", least=0)
    max_steps: int | None = defining(
        None, "Train for this many optimizer steps. It overrides `num_train_epochs`.", least=1
    )
    learning_rate: float | None = defining(
        None, "The peak learning rate. Default: 2e-4 for LoRA, 2e-5 for full fine-tuning.", least=0
    )
    lr_scheduler_type: Literal["cosine", "linear", "constant", "cosine_with_min_lr", "warmup_stable_decay"] = defining(
        "cosine", "The learning rate schedule after the warmup."
    )
    lr_scheduler_kwargs: Mapping[str, Any] | None = defining(
        None, "The schedule's arguments, as in Transformers: {min_lr: 1e-6}, or {num_decay_steps: 100}."
    )
    warmup_ratio: float = defining(
        0.0, "The fraction of the steps over which the learning rate warms up.", least=0, below=1
    )
    warmup_steps: int = defining(
        0, "The number of warmup steps. Below 1, a share of the run. Unless 0, it overrides `warmup_ratio`.", least=0
    )
    weight_decay: float = defining(0.0, "AdamW's weight decay. Biases and norm weights are not decayed.", least=0)
    adam_beta1: float = defining(0.9, "AdamW's beta1, the decay rate of the first moment.", least=0, below=1)
    adam_beta2: float = defining(0.999, "AdamW's beta2, the decay rate of the second moment.", least=0, below=1)
    adam_epsilon: float = defining(1e-8, "AdamW's epsilon, which is added to the update's denominator.", least=0)
    max_grad_norm: float = defining(1.0, "Clip the global gradient norm to this value. 0 turns clipping off.", least=0)
    seed: int = defining(42, "The seed for shuffling, for initializing the adapters, and for dropout.", least=0)

    # Speed and memory
    deepspeed: str | None = setting(
        None,
        "A DeepSpeed config file, such as ds_configs/zero3.json. Default: the fastest in ds_configs/ that fits.",
        path=True,
    )
    micro_batch_tokens: int | Literal["auto"] = setting(
        "auto",
        "The most tokens in a micro-batch, which bounds activation memory. A longer row gets a micro-batch of its own. "
        "`auto` chooses by the free memory.",
        least=1,
    )
    gradient_checkpointing: bool | Literal["auto"] = setting(
        "auto", "Recompute activations in the backward pass. `auto` does so for only as many layers as memory requires."
    )
    ddp_timeout: int | None = setting(
        None, "The seconds that a rank waits for the others in a collective. Default: two hours.", least=1
    )
    max_memory_gib: float | None = setting(None, "Use at most this many GiB of each GPU's memory.", least=0.1)
    optimizer_precision: Literal["fp32", "bf16"] = setting(
        "fp32", "The dtype of the master weights and Adam's state. bf16 halves their memory, but loses small updates."
    )
    fast_paths: bool = setting(
        True,
        "Use the fused layers, the Triton kernels, CUDA graphs and the optimizer step without a host sync. If false, "
        "sequence packing and the chunked LM head stay on: only `reference_mode` turns those off.",
    )
    reference_mode: bool = setting(
        False,
        "Run Transformers' own forward pass and DeepSpeed's own backward pass and step: no fast paths, no sequence "
        "packing and no chunked LM head. It is slow, and meant for debugging and hooks.",
    )

    # Run
    output_dir: str | None = setting(
        None, "The folder for checkpoints, logs and final/. Default: one in runs/, named from the run's settings."
    )
    logging_steps: float = setting(10, "The number of steps between log lines. Below 1, a share of the run.", least=1)
    eval_strategy: Literal["steps", "epoch", "no"] = setting(
        "steps", "Evaluate every `eval_steps` steps, after each epoch, or never."
    )
    eval_steps: float = setting(
        500,
        "The number of steps between evaluations. Below 1, a share of the run. The last step is always evaluated.",
        least=1,
    )
    eval_on_each_dataset: bool = setting(False, "Also log each held-out dataset's own loss, as eval_NAME_loss.")
    eval_on_start: bool = setting(False, "Also evaluate before the first step.")
    early_stopping_steps: int | None = setting(
        None, "Finish after this many evaluations in a row without a new lowest eval_loss.", least=1
    )
    compute_accuracy: bool = setting(
        False, "Also log `eval_accuracy`: the share of the eval targets that are the model's likeliest token."
    )
    save_strategy: Literal["steps", "epoch", "no"] = setting(
        "steps",
        "Save a checkpoint every `save_steps` steps or after each epoch, and at the last step. `no` keeps final/.",
    )
    save_steps: float = setting(500, "The number of steps between checkpoints. Below 1, a share of the run.", least=1)
    save_minutes: float = setting(
        30.0,
        "Also save a checkpoint after this many minutes without one, and keep the newest two of these. 0 turns it off.",
        least=0,
    )
    save_total_limit: int | None = setting(
        None, "Keep only this many of the checkpoints that `save_strategy` schedules.", least=1
    )
    load_best_model_at_end: bool = setting(
        False, "Save a checkpoint at each evaluation, and write final/ from the one with the lowest eval_loss."
    )
    max_skipped_steps: int = setting(
        25, "Stop after this many consecutive steps were skipped because their gradients were not finite.", least=1
    )
    resume_from_checkpoint: str | None = setting(
        None, "Resume from this checkpoint, even if the learning rate, the number of steps or the data has changed."
    )
    overwrite_output_dir: bool = setting(
        False, "If `output_dir` holds a different, finished run, move that into a subfolder. Nothing is deleted."
    )
    start_over: bool = setting(
        False, "Move whatever is in `output_dir` into a subfolder, and begin at step 1. It is not saved with the run."
    )
    show_answers: int = setting(
        0, "At the end, print the base and the trained model's responses to this many eval prompts.", least=0
    )

    # The Hugging Face Hub
    push_to_hub: bool = setting(False, "Upload final/ to the Hub when the run is finished.")
    hub_model_id: str | None = setting(None, "The repository to upload to. Default: the name of `output_dir`.")
    hub_private_repo: bool = setting(True, "Make the repository private, and refuse to upload to a public one.")

    # Monitors
    report_to: tuple[str, ...] = setting((), "Also send the metrics to tensorboard, to wandb, or to both.")
    logging_dir: str | None = setting(None, "The folder for TensorBoard's logs. Default: tensorboard/ in `output_dir`.")
    run_name: str | None = setting(None, "The run's name in Weights & Biases. Default: the name of `output_dir`.")
    plot_loss: bool = setting(False, "Plot the losses in training_loss.png, at each save and at the end.")

    # Benchmarks
    random_weights: bool = defining(False, "Initialize the model at random from its config, and load no weights.")
    save_nothing: bool = setting(False, "Write no checkpoints and no final/.")

    # Modes
    preview: int = setting(0, "Print this many rows, with the tokens that count in the loss marked, and exit.", least=0)
    preview_file: str | None = setting(None, "Write every tokenized row to this JSON Lines file, and exit.")
    dry_run: bool = setting(False, "Try the heaviest step, a checkpoint save and a load, and exit. Nothing is kept.")
    profile: bool = setting(False, "Profile steps 3 to 5 with torch.profiler, print the top operators, and exit.")
    profile_dir: str = setting("profiles", "The folder that `profile` writes its traces to.")
    loss_of: str | None = setting(
        None, "Compute each eval row's loss with this saved model or adapter, write it to `loss_file`, and exit."
    )
    loss_file: str = setting("losses.jsonl", "The JSON Lines file that `loss_of` writes, with a line for each row.")

    def __post_init__(self) -> None:
        # The names of the settings that the user set. A DeepSpeed config may override only the others.
        self.given = {item.name for item in fields(self) if getattr(self, item.name) != item.default}
        # For each setting that came from a DeepSpeed config or an adapter: the key and file that it came from.
        self.stated_by: dict[str, str] = {}
        # What a DeepSpeed config's optimizer, scheduler and monitor sections say that no setting can express.
        self.sections: dict[str, Any] = {}

        self.add_special_tokens = with_template_markers(self.add_special_tokens, self.chat_template)
        if self.lora_alpha is None:
            self.lora_alpha = 2.0 * self.lora_rank
        if self.learning_rate is None:
            self.learning_rate = LORA_LEARNING_RATE if self.finetuning_type == "lora" else FULL_LEARNING_RATE

    def with_values(self: S, **values: object) -> S:
        """A copy with these values resolved. It still knows which settings the user gave."""
        resolved = copy.copy(self)
        vars(resolved).update(values)
        return resolved

    def defining_sections(self) -> str | None:
        """The sections of a DeepSpeed config that are part of the run's identity, as JSON. None if there are none."""
        # A config's Adam differs from the default one only in how it applies weight decay.
        names = ("optimizer", "muon", "scheduler") if self.weight_decay else ("muon", "scheduler")
        sections = {name: self.sections[name] for name in names if name in self.sections}
        return json.dumps(sections, sort_keys=True) if sections else None

    def check(self) -> None:
        """Raise a UserError for what is missing, or for values that are valid alone but conflict with each other."""
        if not self.model_name_or_path:
            raise UserError("No model is named. Add --model_name_or_path, with a Hub model ID or a folder.")
        if not self.dataset:
            raise UserError("No data is named. Add --dataset, with a file, a folder or a Hub dataset ID.")
        for name in DATA_SETTINGS:
            refuse_url(getattr(self, name), name)
        check_mix(self.interleave_probs, self.mix_strategy, len(self.dataset))
        if self.quantization_bit and self.finetuning_type != "lora":
            raise UserError("4-bit weights cannot be trained. Set finetuning_type to lora, or drop quantization_bit.")

        if self.val_size and self.eval_dataset:
            raise UserError("Both val_size and eval_dataset give the evaluation data. Keep one of them.")
        if self.val_size > 1 and self.val_size % 1:
            raise UserError(f"val_size is {self.val_size}. Give a fraction below 1, or a whole number of rows.")
        if self.text_column and (self.messages_column or self.prompt_column or self.response_column):
            raise UserError(
                "text_column is for plain text, while messages_column, prompt_column and response_column are for "
                "conversations. Keep one kind."
            )
        if self.train_on_prompt and self.mask_history:
            raise UserError(
                "train_on_prompt computes the loss on all tokens, and mask_history only on the last assistant turn. "
                "Keep one of them."
            )
        if self.image_min_pixels > self.image_max_pixels:
            raise UserError(f"image_min_pixels is above image_max_pixels, {self.image_max_pixels}. Lower it.")

        if not self.num_train_epochs and not self.max_steps:
            raise UserError("num_train_epochs is 0, so nothing would be trained. Raise it, or set max_steps.")
        evaluates = bool(self.val_size or self.eval_dataset) and self.eval_strategy != "no"
        if self.load_best_model_at_end and not evaluates:
            raise UserError(
                "load_best_model_at_end needs evaluations. Set val_size or eval_dataset, with an eval_strategy."
            )
        if self.early_stopping_steps and not evaluates:
            raise UserError(
                "early_stopping_steps needs evaluations. Set val_size or eval_dataset, with an eval_strategy."
            )
        if self.eval_on_start and not (self.val_size or self.eval_dataset):
            raise UserError("eval_on_start needs rows to evaluate. Set val_size or eval_dataset.")
        if self.start_over and (self.resume_from_checkpoint or "false").lower() not in ("true", "false"):
            raise UserError("start_over begins at step 1. Drop it, or add --resume_from_checkpoint none.")
        if self.load_best_model_at_end and self.save_nothing:
            raise UserError("load_best_model_at_end needs checkpoints, which save_nothing turns off. Keep one of them.")

        unknown_monitors = sorted(set(self.report_to) - set(MONITORS))
        if unknown_monitors:
            raise UserError(
                f"report_to names {', '.join(unknown_monitors)}. It takes tensorboard, wandb, both or none."
            )
        if self.dry_run and self.profile:
            raise UserError("dry_run and profile cannot be combined. Run one after the other.")
        try:
            datetime.date.fromisoformat(self.template_date)
        except ValueError:
            raise UserError(f"template_date is {self.template_date!r}. Write it like 2026-01-31.") from None
