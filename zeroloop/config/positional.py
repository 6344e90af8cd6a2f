"""Keeps the order of `Settings`' positional arguments, while a new setting is declared beside those of its topic."""

from dataclasses import Field
from typing import TypeVar

T = TypeVar("T")

# The settings of release 0.1.0.
POSITIONAL = """
    model_name_or_path finetuning_type lora_rank lora_alpha lora_dropout lora_target additional_target
    adapter_name_or_path quantization_bit precision trust_remote_code freeze_vision_tower
    freeze_multi_modal_projector dataset eval_dataset dataset_dir dataset_config dataset_split eval_dataset_split
    messages_column prompt_column query_column response_column system_column text_column val_size max_samples
    cutoff_len chat_template template_date train_on_prompt mask_history drop_reasoning media_dir image_max_pixels
    image_min_pixels skip_bad_rows preprocessing_num_workers token_cache_dir global_batch_size
    per_device_train_batch_size gradient_accumulation_steps num_train_epochs max_steps learning_rate
    lr_scheduler_type warmup_ratio warmup_steps weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm seed
    deepspeed micro_batch_tokens gradient_checkpointing max_memory_gib optimizer_precision fast_paths output_dir
    logging_steps eval_strategy eval_steps save_strategy save_steps save_minutes save_total_limit
    load_best_model_at_end max_skipped_steps resume_from_checkpoint overwrite_output_dir show_answers report_to
    logging_dir run_name plot_loss random_weights save_nothing preview preview_file dry_run profile profile_dir
    loss_of loss_file
""".split()  # noqa: SIM905


def later_settings_by_keyword(cls: type[T]) -> type[T]:
    for name, value in vars(cls).items():
        if isinstance(value, Field) and name not in POSITIONAL:
            value.kw_only = True
    return cls
