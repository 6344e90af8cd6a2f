"""Keys of LLaMA-Factory and of the Hugging Face Trainer that are not settings here.

So that their recipes run unchanged, each such key is ignored, translated to a setting, or refused by name.
"""

from collections.abc import Container

from zeroloop.config.messages import UserError, notice
from zeroloop.config.values import BOOLEANS, RawValues, normalized

# These tune something that the loop does in its own way, and cannot change what the model learns.
IGNORED_KEYS = (
    # Data. The chat template is always the model's own, or the file that `chat_template` names.
    "template",
    "resize_vocab",  # `add_special_tokens` resizes the embeddings whenever it must
    "overwrite_cache",
    "preprocessing_batch_size",
    "dataloader_num_workers",
    "dataloader_pin_memory",
    "remove_unused_columns",
    "video_max_pixels",
    # Evaluation and saving
    "do_eval",
    "per_device_eval_batch_size",
    "save_only_model",
    "save_safetensors",
    # Distributed training
    "ddp_timeout",
    "ddp_find_unused_parameters",
    # Logging
    "logging_nan_inf_filter",
    "logging_first_step",
    "logging_strategy",
    "disable_tqdm",
    # Speed
    "flash_attn",
    "enable_liger_kernel",
    "use_liger_kernel",
    "use_unsloth",
    "torch_compile",
    "tf32",
    "gradient_checkpointing_kwargs",
)

ON = ("true", "yes", "on", "1")
OFF = ("false", "no", "off", "0", "0.0", "none", "null", "~", "")

# These could change the result, so each is accepted only with a value that asks for what the loop does anyway.
ACCEPTED_VALUES = {
    "stage": ("sft",),
    "do_train": ON,
    "optim": ("adamw_torch", "adamw_torch_fused", "adamw_hf"),
    "metric_for_best_model": ("eval_loss", "loss"),
    "quantization_method": ("bnb", "bitsandbytes"),
    # Which rows make a step
    "packing": OFF,
    "neat_packing": OFF,
    "streaming": OFF,
    "group_by_length": OFF,
    "dataloader_drop_last": OFF,
    # Variants of LoRA
    "pissa_init": OFF,
    "loraplus_lr_ratio": OFF,
    "create_new_adapter": OFF,
    # The optimizer, the model and the loss
    "use_galore": OFF,
    "use_badam": OFF,
    "pure_bf16": OFF,
    "rope_scaling": OFF,
    "freeze_language_model": OFF,
    "neftune_noise_alpha": OFF,
    "label_smoothing_factor": OFF,
    # After training
    "greater_is_better": OFF,
    "do_predict": OFF,
    "predict_with_generate": OFF,
}


def without_foreign_keys(raw_values: RawValues, setting_names: Container[str], where: str) -> RawValues:
    """Drop the keys above, or refuse them. If train.py adds a setting with one of their names, that one is kept."""
    kept: RawValues = {}
    ignored = []
    for name, raw in raw_values.items():
        if name in setting_names:
            kept[name] = raw
        elif name in IGNORED_KEYS:
            ignored.append(name)
        elif name in ACCEPTED_VALUES:
            accepted = ACCEPTED_VALUES[name]
            if normalized(raw) not in accepted:
                raise UserError(
                    f"{name} {where} is {raw}, which zeroloop does not do. "
                    f"Remove it or make it {accepted[0]}; for another method, edit train.py or model_setup.py."
                )
        else:
            kept[name] = raw  # another spelling of a setting, or a mistake that the caller reports

    if ignored:
        message = f"These keys {where} have no meaning here, and are ignored: {', '.join(ignored)}."
        if "template" in ignored:
            message += " The model's own chat template is used, unless chat_template names a file."
        notice(message)

    if "evaluation_strategy" in kept:  # the Trainer's older name
        kept.setdefault("eval_strategy", kept.pop("evaluation_strategy"))
    if kept.get("lr_scheduler_type") == "constant_with_warmup":  # here every schedule can have a warmup
        kept["lr_scheduler_type"] = "constant"
    return kept


def translate_precision_flags(raw_values: RawValues, where: str, recipe_precision: str | None) -> RawValues:
    """Replace the Trainer's `bf16` and `fp16` switches by `precision`.

    On the command line, `--bf16 false` undoes a recipe's bf16, which is why `recipe_precision` is needed.
    """
    translated = dict(raw_values)
    for dtype in ("bf16", "fp16"):
        if dtype not in translated:
            continue
        raw = translated.pop(dtype)
        enabled = BOOLEANS.get(normalized(raw))
        if enabled is None:
            raise UserError(f"{dtype} {where} is {raw!r}. It takes true or false.")
        if enabled:
            other = translated.get("precision", "auto")
            if other not in (dtype, "auto"):
                raise UserError(f"Both {dtype} and {other} are asked for {where}. Keep one of them.")
            translated["precision"] = dtype
        elif recipe_precision == dtype:
            translated.setdefault("precision", "auto")
    return translated
