"""The DeepSpeed config that the released loop was written for. model_setup.py explains each key."""

from zeroloop.config import Settings, notice
from zeroloop.config.ds_config import BUCKET_ELEMENTS, DsConfig, check_settings_work_with, read_ds_config


def released_ds_config(path: str, settings: Settings) -> DsConfig:
    config = read_ds_config(path)
    check_settings_work_with(config, settings)
    zero = config.setdefault("zero_optimization", {})
    if not zero.get("stage"):
        notice("ZeRO stage 0 cannot accumulate in fp32 or skip a non-finite step, so stage 1 does its job.")
        zero["stage"] = 1
    if zero["stage"] == 1:
        zero["overlap_comm"] = False
    zero.setdefault("reduce_bucket_size", BUCKET_ELEMENTS)

    config.pop("train_batch_size", None)
    config.update(train_micro_batch_size_per_gpu=1, gradient_accumulation_steps=1, managed_gradient_accumulation=False)
    config.update(zero_force_ds_cpu_optimizer=False, zero_allow_untested_optimizer=True)
    config["gradient_clipping"] = settings.max_grad_norm
    config.setdefault("timers", {"throughput": {"enabled": False}})

    for precision in ("fp16", "bf16"):
        config.setdefault(precision, {})["enabled"] = settings.precision == precision
    config["bf16"]["immediate_grad_update"] = True
    if settings.optimizer_precision == "bf16":
        config["bf16"].update(bf16_master_weights_and_grads=True, bf16_optimizer_states=True)
        if zero["stage"] == 1:
            zero.setdefault("contiguous_gradients", False)
    elif settings.precision != "fp32":
        config.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
    return config
