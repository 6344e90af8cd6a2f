"""The DeepSpeed config, the model and the optimizer: choose a ZeRO stage, load, add tokens, quantize, add LoRA, freeze.

What you freeze here with `requires_grad_(False)` stays frozen, and optimizer groups that you choose by parameter name
are kept, whichever fast paths are on. Freezing later, in mid-run, needs --reference_mode.
`zeroloop export` calls a run's own copies of `load_tokenizer` and `add_adapters`.
"""

import re
from pathlib import Path

import deepspeed
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel
from transformers.integrations.deepspeed import HfDeepSpeedConfig

from zeroloop.config import Settings, UserError, notice
from zeroloop.config.ds_config import BUCKET_ELEMENTS, DsConfig, check_settings_work_with, read_ds_config, zero_stage
from zeroloop.dataset.store import TokenizedDataset
from zeroloop.distributed.context import DistContext
from zeroloop.ds_internals.parameters import full_shape
from zeroloop.memory import stages
from zeroloop.memory.optimizer_groups import SUB_GROUP_ELEMENTS
from zeroloop.model import experts, loading, lora_targets, peft_setup, quantized_checkpoints, vocabulary
from zeroloop.model.adapters import load_adapter_weights
from zeroloop.model.checks import check_has_vocabulary
from zeroloop.model.device import DTYPES
from zeroloop.model.family_limits import check_family, explain_zero3_failure
from zeroloop.model.loading import HFModel, Tokenizer
from zeroloop.model.optimizers import build_muon
from zeroloop.run.ds_config_check import check_chosen_ds_config

DS_CONFIGS = Path(__file__).resolve().parent / "ds_configs"


def choose_ds_config_file(
    settings: Settings, model_config: PreTrainedConfig, dataset: TokenizedDataset, dist: DistContext, budget: float
) -> Path:
    """The file that sets the ZeRO stage and the offload: the user's `--deepspeed`, or else the fastest that fits."""
    if settings.deepspeed:
        return Path(settings.deepspeed)
    # In this order: zero1, zero2, zero3, zero2_offload, zero3_offload. Each saves memory at some cost in speed.
    candidates = stages.ds_config_files(DS_CONFIGS)
    # A file fits if the estimated peak memory, with the longest row and any recomputation, is within the
    # budget: the bytes that are free on the smallest GPU. All ranks have the same numbers, and so choose alike.
    longest_row = int(dataset.lengths.max())
    problem = stages.FitProblem.on_device(model_config, settings, longest_row, dist.world_size, dist.device, budget)
    file = stages.first_that_fits(candidates, problem)
    check_chosen_ds_config(file, dist)
    return file


def build_ds_config(file: Path, settings: Settings) -> DsConfig:
    """The config for `deepspeed.initialize`: the file's, plus the keys that the loop depends on."""
    # This leaves out the "auto" values, and the sections that the loop handles itself.
    ds_config = read_ds_config(str(file))
    check_settings_work_with(ds_config, settings)

    zero = ds_config.setdefault("zero_optimization", {})
    if not zero.get("stage"):
        notice("ZeRO stage 0 cannot accumulate in fp32 or skip a non-finite step, so stage 1 does its job.")
        zero["stage"] = 1
    if zero["stage"] == 1:
        zero["overlap_comm"] = False  # stage 1 reduces once, in `engine.step`, where nothing is left to overlap with
    if zero["stage"] == 3:
        zero.setdefault("sub_group_size", SUB_GROUP_ELEMENTS)  # the default of 1e9 makes each step copy 4 GB at once
    # DeepSpeed's default of 500M elements would hold a gigabyte or two through every backward pass.
    zero.setdefault("reduce_bucket_size", BUCKET_ELEMENTS)

    # The number of micro-batches varies from step to step, so DeepSpeed must not count them. When accumulation is not
    # managed, `engine.backward` only accumulates, and every `engine.step` updates. Reference mode keeps DeepSpeed's
    # default and marks the last micro-batch instead, since `safe_get_full_grad` needs gradients reduced before `step`.
    ds_config["managed_gradient_accumulation"] = settings.reference_mode
    # The loop forms the batches. DeepSpeed only checks that these three multiply out.
    ds_config.pop("train_batch_size", None)
    ds_config["train_micro_batch_size_per_gpu"] = 1
    ds_config["gradient_accumulation_steps"] = 1
    ds_config["gradient_clipping"] = settings.max_grad_norm
    zero.pop("compute_grad_norm", None)  # the loop clips by the gradient norm and logs it, so it is always computed

    # Accept a torch optimizer, with offload too. DeepSpeed's own optimizers need a compiler and a CUDA toolkit.
    ds_config["zero_force_ds_cpu_optimizer"] = False
    ds_config["zero_allow_untested_optimizer"] = True
    # DeepSpeed's throughput timer would wait for the GPU at every forward pass.
    ds_config.setdefault("timers", {"throughput": {"enabled": False}})

    ds_config.setdefault("fp16", {})["enabled"] = settings.precision == "fp16"
    bf16 = ds_config.setdefault("bf16", {})
    bf16["enabled"] = settings.precision == "bf16"
    bf16["immediate_grad_update"] = True  # frees each bf16 gradient as soon as it has been added to the fp32 one
    if settings.optimizer_precision == "bf16":
        bf16["bf16_master_weights_and_grads"] = True
        bf16["bf16_optimizer_states"] = True
        if zero["stage"] == 1:
            zero.setdefault("contiguous_gradients", False)  # it would hold each gradient twice
    elif settings.precision != "fp32":
        # By default DeepSpeed would accumulate in 16 bits, where small gradients are rounded away.
        ds_config.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
    return ds_config


def build_model(
    settings: Settings, model_config: PreTrainedConfig, ds_config: DsConfig, device: torch.device
) -> HFModel:
    """The Transformers model, or PEFT's wrapper of it, with `requires_grad` set on what is to be trained."""
    torch.manual_seed(settings.seed)
    model = load_model(settings, model_config, ds_config, device)
    if settings.finetuning_type == "lora":
        torch.manual_seed(settings.seed)  # again, since how many random numbers loading draws depends on the ZeRO stage
        model = add_adapters(model, settings)
        if settings.adapter_name_or_path:
            load_adapter_weights(model, settings.adapter_name_or_path)
    else:
        frozen = lora_targets.frozen_pattern(model, settings)  # the vision tower and projector, if so set
        for name, parameter in model.named_parameters():
            if re.fullmatch(frozen, name):
                parameter.requires_grad_(False)
    return model


def load_model(
    settings: Settings, model_config: PreTrainedConfig, ds_config: DsConfig, device: torch.device
) -> PreTrainedModel:
    check_family(model_config, settings)
    sharded = zero_stage(ds_config) == 3
    dtype = DTYPES[settings.precision]
    in_4bit = quantized_checkpoints.trains_in_4bit(model_config, settings)  # by quantization_bit, or as published
    quantization = loading.four_bits(dtype, settings.quantize_experts) if in_4bit else None
    options = {"dtype": dtype, "trust_remote_code": settings.trust_remote_code}

    shards_on_load = sharded and not quantized_checkpoints.loads_whole(model_config, settings)
    if shards_on_load and not settings.random_weights:
        loading.check_files_before_sharding(model_config, settings)
    # Under ZeRO-3, Transformers shards each weight as it loads it, but only while this object is alive.
    sharding = HfDeepSpeedConfig(ds_config) if shards_on_load else None
    with loading.explain_failure(settings.model_name_or_path, "weights"), explain_zero3_failure(model_config, settings):
        if settings.random_weights:
            model = loading.random_model(model_config, device, shards_on_load, quantization, **options)
        else:
            if not shards_on_load:
                options["device_map"] = {"": device}  # straight onto this rank's GPU
            if quantization:
                options["quantization_config"] = quantization
            options["revision"] = settings.model_revision
            model = loading.from_pretrained(settings.model_name_or_path, model_config, **options)
    if settings.add_special_tokens:  # grows the embeddings and the LM head if they have no rows to spare
        vocabulary.initialize_tokens(model, load_tokenizer(settings), settings)
    del sharding
    if sharded and not shards_on_load:  # Transformers cannot shard quantized weights, so they have loaded whole
        deepspeed.zero.Init(module=model, config_dict_or_path=ds_config)

    if sharded:
        loading.gather_experts_together(model)  # ranks route to different experts, and would otherwise hang
    return model


def add_adapters(model: PreTrainedModel, settings: Settings) -> PeftModel:
    targets = lora_targets.choose(model, settings)
    if settings.use_dora and targets.experts:
        raise UserError("PEFT has no DoRA for routed experts. Set lora_experts to false, or drop use_dora.")
    token_rows = None
    if settings.add_special_tokens:  # of the embeddings and the LM head, only these tokens' rows are trained
        token_rows = peft_setup.trainable_token_indices(model, load_tokenizer(settings), settings)
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        lora_dropout=0.0 if targets.experts else settings.lora_dropout,  # PEFT has none for experts; see below
        use_rslora=settings.use_rslora,
        use_dora=settings.use_dora,
        target_modules=targets.modules,
        target_parameters=targets.experts or None,
        exclude_modules=targets.excluded,
        modules_to_save=list(settings.additional_target) or None,
        trainable_token_indices=token_rows,
    )
    try:
        with peft_setup.gathering_for_peft(model, settings), peft_setup.keeping_target_names(model):
            model = get_peft_model(model, lora, revision=settings.model_revision, autocast_adapter_dtype=False)
    except ValueError as error:
        raise UserError(f"PEFT cannot add these adapters: {error} Name linear layers in lora_target.") from None
    peft_setup.check_targets_were_kept(model, targets, settings)
    if targets.experts and (settings.lora_dropout or not settings.reference_mode):
        # PEFT would form W + BA for every expert. This applies the adapters to the routed tokens, and adds the dropout.
        experts.route_adapters(model, settings.lora_dropout)
    peft_setup.expose_head_bias(model)
    # DeepSpeed keeps its own fp32 master weights, and wants every trained weight in the working precision.
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(DTYPES[settings.precision])
    return model


def build_optimizer(model: HFModel, settings: Settings) -> torch.optim.Optimizer:
    """Any torch optimizer that treats each element alike will do, since ZeRO hands it flat shards and not matrices.

    The loop sets the learning rate. A group may carry an `lr_scale` to multiply it by.
    """
    if "muon" in settings.sections:  # the DeepSpeed config's optimizer is Muon, the one exception
        return build_muon(model, settings)
    # Any other optimizer there is "Adam" or "AdamW". As in DeepSpeed, it decays every parameter.
    ds_optimizer_name = settings.sections.get("optimizer")
    decay_biases_and_norms = bool(ds_optimizer_name and settings.weight_decay)
    decayed = []
    not_decayed = []
    for _name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        if len(full_shape(parameter)) > 1 or decay_biases_and_norms:  # under ZeRO-3, `parameter.shape` is empty
            decayed.append(parameter)
        else:
            not_decayed.append(parameter)
    groups = [
        {"params": decayed, "weight_decay": settings.weight_decay},
        {"params": not_decayed, "weight_decay": 0.0},
    ]
    optimizer_class = torch.optim.Adam if ds_optimizer_name == "Adam" else torch.optim.AdamW
    return optimizer_class(
        [group for group in groups if group["params"]],
        betas=(settings.adam_beta1, settings.adam_beta2),
        eps=settings.adam_epsilon,
        fused=True,
    )


def load_config(settings: Settings) -> PreTrainedConfig:
    with loading.explain_failure(settings.model_name_or_path, "config"):
        model_config = AutoConfig.from_pretrained(settings.model_name_or_path, **loading.hub_options(settings))
    quantized_checkpoints.check_can_train(model_config, settings)
    return model_config


def load_tokenizer(settings: Settings) -> Tokenizer:
    """The model's tokenizer, or an image-text model's processor."""
    name = settings.model_name_or_path
    if loading.takes_images(load_config(settings)):
        tokenizer = loading.load_processor(settings, settings.image_min_pixels, settings.image_max_pixels)
    else:
        with loading.explain_failure(name, "tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(name, **loading.hub_options(settings))
    check_has_vocabulary(tokenizer, name)
    vocabulary.add_special_tokens(tokenizer, settings.add_special_tokens)
    return tokenizer
