"""Keys of LLaMA-Factory and of the Trainer that are no settings here, so that their recipes run as they are."""

from collections.abc import Container
from typing import Any

from zeroloop.config.messages import UserError, notice

# They tune what the loop does in its own way, and cannot change what is learnt. The template is the model's own.
NO_MEANING = (
    *("template", "do_eval", "overwrite_cache", "preprocessing_batch_size", "per_device_eval_batch_size"),
    *("ddp_timeout", "ddp_find_unused_parameters", "dataloader_num_workers", "dataloader_pin_memory"),
    *("remove_unused_columns", "logging_nan_inf_filter", "logging_first_step", "logging_strategy", "disable_tqdm"),
    *("flash_attn", "enable_liger_kernel", "use_liger_kernel", "use_unsloth", "torch_compile", "tf32"),
    *("gradient_checkpointing_kwargs", "save_only_model", "save_safetensors", "video_max_pixels"),
)
OFF = ("false", "no", "off", "0", "0.0", "none", "null", "~", "")
# These would change the result, so each is let through only with a value that asks for what the loop does anyway.
ONLY = {
    "stage": ("sft",),
    "do_train": ("true", "yes", "on", "1"),
    "optim": ("adamw_torch", "adamw_torch_fused", "adamw_hf"),
    "metric_for_best_model": ("eval_loss", "loss"),
    "quantization_method": ("bnb", "bitsandbytes"),
    **dict.fromkeys(("packing", "neat_packing", "streaming", "group_by_length", "dataloader_drop_last"), OFF),
    **dict.fromkeys(("use_dora", "use_rslora", "pissa_init", "loraplus_lr_ratio", "create_new_adapter"), OFF),
    **dict.fromkeys(("use_galore", "use_badam", "pure_bf16", "resize_vocab", "rope_scaling"), OFF),
    **dict.fromkeys(("neftune_noise_alpha", "label_smoothing_factor", "freeze_language_model"), OFF),
    **dict.fromkeys(("greater_is_better", "do_predict", "predict_with_generate", "push_to_hub"), OFF),
}


def without_foreign_keys(written: dict[str, Any], own: Container[str], where: str) -> dict[str, Any]:
    """Drop those keys, or refuse them. A setting of the same name, as one added in train.py, keeps its meaning."""
    foreign = [name for name in written if name not in own and (name in NO_MEANING or name in ONLY)]
    for name in foreign:
        if name in ONLY and str(written[name]).strip().lower() not in ONLY[name]:
            raise UserError(
                f"{name} {where} is {written[name]}, which zeroloop does not do. "
                f"Remove it or make it {ONLY[name][0]}; for another method, edit train.py or model_setup.py."
            )
    if ignored := [name for name in foreign if name in NO_MEANING]:
        template = " Rows go through the model's own chat template, or chat_template." * ("template" in ignored)
        notice(f"These keys {where} have no meaning here, and are ignored: {', '.join(ignored)}.{template}")
    kept = {name: value for name, value in written.items() if name not in foreign}
    if "evaluation_strategy" in kept:  # the Trainer's older name
        kept.setdefault("eval_strategy", kept.pop("evaluation_strategy"))
    if kept.get("lr_scheduler_type") == "constant_with_warmup":
        kept["lr_scheduler_type"] = "constant"
    return kept
