"""From a name to a model that is ready to train: load, quantise, add adapters, and make the optimizer.

What you freeze here with `requires_grad_(False)` stays frozen, and the optimizer's groups are chosen by the
parameters' own names, whichever fast paths are on. What you are likely to edit comes first, and the checks last.
"""

import re
from typing import Any

import deepspeed
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer
from transformers.integrations.deepspeed import HfDeepSpeedConfig

from zeroloop import compute
from zeroloop.config import Settings, UserError, notice
from zeroloop.rows import Rows
from zeroloop.run import Run


def build_model(run: Run, rows: Rows, held_out: Rows | None) -> Any:
    """The Transformers model, or PEFT's wrapper of it, with `requires_grad` set on what is to be trained."""
    settings = run.settings
    model_config = load_config(settings)
    check_vocabulary(model_config, max(rows.largest_id, held_out.largest_id if held_out else 0))
    run.ds_config = compute.choose_ds_config(run, model_config, rows)

    torch.manual_seed(settings.seed)
    model = load_model(model_config, run)
    if settings.finetuning_type == "lora":
        torch.manual_seed(settings.seed)  # again, since loading draws more or fewer numbers by ZeRO stage
        model = add_adapters(model, settings)
        if settings.adapter_name_or_path:
            load_adapter(model, settings.adapter_name_or_path)
        warn_if_it_cannot_learn_to_stop(model, rows.stop_ids)
    else:
        frozen = frozen_pattern(model, settings)
        for name, parameter in model.named_parameters():
            if re.fullmatch(frozen, name):
                parameter.requires_grad_(False)
    return model


def build_optimizer(model: Any, settings: Settings) -> torch.optim.Optimizer:
    """Any torch optimizer that treats each element alike will do, since ZeRO hands it flat shards.

    The loop sets the rate. A group may carry an `lr_scale` to multiply it by.
    """
    brought = settings.sections.get("optimizer")  # a DeepSpeed config's "Adam" or "AdamW", which decays every parameter
    decayed: list[torch.nn.Parameter] = []
    others: list[torch.nn.Parameter] = []
    for _name, parameter in model.named_parameters():
        if parameter.requires_grad:
            shape = getattr(parameter, "ds_shape", parameter.shape)  # a sharded parameter's own shape is empty
            (decayed if len(shape) > 1 or (brought and settings.weight_decay) else others).append(parameter)
    groups = [{"params": decayed, "weight_decay": settings.weight_decay}, {"params": others, "weight_decay": 0.0}]
    kind = torch.optim.Adam if brought == "Adam" else torch.optim.AdamW
    betas = (settings.adam_beta1, settings.adam_beta2)
    return kind([group for group in groups if group["params"]], betas=betas, eps=settings.adam_epsilon, fused=True)


def add_adapters(model: Any, settings: Settings) -> Any:
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        lora_dropout=settings.lora_dropout,
        target_modules=named_targets(model, settings) or "all-linear",
        exclude_modules=never_adapted(model, settings),
        modules_to_save=list(settings.additional_target) or None,
    )
    try:
        model = get_peft_model(model, lora, autocast_adapter_dtype=False)
    except ValueError as error:
        raise UserError(f"PEFT cannot add these adapters: {error} Name linear layers in lora_target.") from None
    # DeepSpeed keeps the fp32 masters, and wants every trained weight in the working precision.
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(compute.DTYPES[settings.precision])
    return model


def load_model(model_config: Any, run: Run) -> Any:
    settings = run.settings
    sharded = run.ds_config["zero_optimization"]["stage"] == 3
    options = {"dtype": compute.DTYPES[settings.precision], "trust_remote_code": settings.trust_remote_code}
    quantization = compute.four_bits(options["dtype"]) if settings.quantization_bit else None

    # Transformers shards a model as it builds it, but only while this object is alive.
    sharding = HfDeepSpeedConfig(run.ds_config) if sharded else None
    with compute.explain_failure(settings.model_name_or_path, "weights"):
        if settings.random_weights:
            model = compute.random_model(model_config, run.device, sharded, quantization, **options)
        else:
            options |= {} if sharded else {"device_map": {"": run.device}}
            options |= {"quantization_config": quantization} if quantization else {}
            model = compute.from_pretrained(settings.model_name_or_path, model_config, **options)
    del sharding
    if sharded:
        compute.gather_experts_together(model)
    return model


def load_config(settings: Settings) -> Any:
    with compute.explain_failure(settings.model_name_or_path, "config"):
        return AutoConfig.from_pretrained(settings.model_name_or_path, trust_remote_code=settings.trust_remote_code)


def load_tokenizer(settings: Settings) -> Any:
    """The model's tokenizer, or an image-text model's processor. Also settles `cutoff_len`, by the model's context."""
    name, model_config, processor = settings.model_name_or_path, load_config(settings), None
    text_config = model_config.get_text_config()
    if compute.takes_images(model_config):
        processor = compute.load_processor(settings, settings.image_min_pixels, settings.image_max_pixels)
        tokenizer = processor.tokenizer
    else:
        with compute.explain_failure(name, "tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=settings.trust_remote_code)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # Transformers makes an empty one when the files are missing
        raise UserError(f"The model {name} has no tokenizer. Add its tokenizer.json and tokenizer_config.json.")

    context = getattr(text_config, "max_position_embeddings", None) or min(tokenizer.model_max_length, 2**20)
    settings.cutoff_len = settings.cutoff_len or context
    if settings.cutoff_len > context:
        if not getattr(text_config, "rope_parameters", None):
            raise UserError(f"cutoff_len is {settings.cutoff_len}, but {name} has only {context} positions. Lower it.")
        notice(f"cutoff_len is {settings.cutoff_len}, beyond the {context} tokens that the model was made for.")
    return processor or tokenizer


def load_adapter(model: Any, folder: str) -> None:
    """Fill the new adapters from saved ones. PEFT alone would pass over a weight that has no place, or no value."""
    try:
        saved = load_peft_weights(folder, "cpu", local_files_only=True)
    except (OSError, ValueError, RuntimeError, SafetensorError):
        raise UserError(f"{folder} has no readable adapter_model.safetensors. Copy the adapter again.") from None
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with deepspeed.zero.GatheredParameters(trained, modifier_rank=0):
        own = get_peft_model_state_dict(model, save_embedding_layers=False)
        shapes, wanted = ({name: each.shape for name, each in weights.items()} for weights in (saved, own))
        if odd := sorted(name for name in shapes | wanted if shapes.get(name) != wanted.get(name)):
            raise UserError(
                f"The adapter in {folder} does not fit this model: {len(odd)} weights differ, such as {odd[0]}. "
                "Name the base model that it was trained on, and the same lora_target and freeze_ settings."
            )
        set_peft_model_state_dict(model, saved)


def frozen_pattern(model: Any, settings: Settings) -> str:
    """Matches the names in a frozen vision tower or projector. For a text model it is empty."""
    return "|".join(rf"{re.escape(part)}(\..*)?" for part in compute.frozen_parts(model, settings))


def never_adapted(model: Any, settings: Settings) -> str | None:
    """Matches the modules that get no adapter, whatever `lora_target` says."""
    # A state-space block hands its last weight straight to a kernel, which would pass an adapter by.
    blocks = [name.removesuffix("conv1d") for name, _ in model.named_modules() if name.endswith(".conv1d")]
    bypassed = [re.escape(f"{block}out_proj") for block in blocks]
    return "|".join(filter(None, [frozen_pattern(model, settings), *bypassed])) or None


def named_targets(model: Any, settings: Settings) -> list[str]:
    """The modules in `lora_target`, or none for `all`. PEFT would pass over a misspelt one if any other matched."""
    modules, frozen = [name for name, _ in model.named_modules()], frozen_pattern(model, settings)
    named = [target for target in settings.lora_target if target not in ("all", "all-linear")]
    if named and len(named) < len(settings.lora_target):
        raise UserError(f"In lora_target, all stands alone. List every module, or put {named[0]} in additional_target.")
    for target in (*named, *settings.additional_target):
        found = [name for name in modules if name == target or name.endswith(f".{target}")]
        if not found:
            leaves = sorted({name.rsplit(".", 2)[-2] for name, _ in model.named_parameters() if "." in name})
            raise UserError(f"The model has no module {target} to train. Choose among: {', '.join(leaves)}.")
        if target in settings.lora_target and all(re.fullmatch(frozen, name) for name in found):
            raise UserError(f"{target} is frozen. Set freeze_vision_tower or freeze_multi_modal_projector to false.")
    return named


def check_vocabulary(model_config: Any, largest_id: int) -> None:
    size = model_config.get_text_config().vocab_size
    if largest_id >= size:
        raise UserError(
            f"The rows hold token {largest_id}, but the model has embeddings for only {size}. "
            "Use the model's own tokenizer, or call resize_token_embeddings and save the model again."
        )


@torch.no_grad()
def warn_if_it_cannot_learn_to_stop(model: Any, stop_ids: set[int]) -> None:
    """A base model's chat tokens were never trained, so their rows in the head are all but alike.

    Adapters cannot tell them apart, and the model then never ends its turn.
    """
    head = model.get_output_embeddings()
    if any(parameter.requires_grad for parameter in head.parameters()):
        return
    with deepspeed.zero.GatheredParameters([head.weight]):
        for token in sorted(stop_ids):
            row = head.weight[token]
            likeness = torch.cat([torch.cosine_similarity(part, row[None]) for part in head.weight.split(4096)])
            if (likeness > 0.999).sum() > 1 or not row.any():
                name = next(name for name, module in model.named_modules() if module is head).rsplit(".", 1)[-1]
                notice(
                    f"The end-of-turn token ({token}) looks untrained in this model, and LoRA leaves it frozen, so "
                    f"the result may never stop. Train it with --additional_target {name}, or use an instruct model."
                )
                return
