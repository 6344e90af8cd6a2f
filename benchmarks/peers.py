"""The tools that zeroloop is compared with: Transformers' Trainer, TRL with Liger, and Unsloth.

They get the same tokens and labels as zeroloop, in the same order unless the entry sorts them.
"""

import json
import os
import socket
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from job import Job
from peft import LoraConfig, get_peft_model
from stopwatch import Stopwatch
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    PreTrainedTokenizerBase,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from workloads import Options

TokenizedRow = dict[str, list[Any]]  # input_ids, labels, and the paths of any images

SEED = 42  # zeroloop's default, which gives the same random weights and adapters
LORA_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
LINEAR_ATTENTION_TARGETS = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]  # Qwen3.5's
OWN_OPTIONS = ("attention", "compile_layers")  # an entry's other options go to TrainingArguments
CUDA_GRAPH_PAD_MULTIPLE = 64  # a graph is recorded for each padded length, so there must be few of them
SHORT_ROW_TOKENS = 1024


def run_peer(job: Job, stopwatch: Stopwatch) -> None:
    if job.tool == "unsloth":
        model, tokenizer = load_with_unsloth(job.settings, job.options.get("gradient_checkpointing", False))
    else:
        model, tokenizer = load_with_transformers(job.settings)
    if job.tool == "fp32":  # after the weights are drawn, so that they stay the same
        model.float()
    if "attention" in job.options:
        model.set_attn_implementation(job.options["attention"])
    if job.options.get("compile_layers"):
        for layer in model.get_decoder().layers:
            layer.compile(dynamic=True)  # compiles once, for all layers and lengths
    # cuDNN's attention is the fastest on long rows, but on short ones it stalls at each new length.
    torch.backends.cuda.enable_cudnn_sdp(job.settings["cutoff_len"] > SHORT_ROW_TOKENS)
    if "deepspeed" in job.options:
        set_single_rank_environment()
        pin_at_exact_sizes()

    trainer = build_trainer(job, model, tokenizer)
    attach_stopwatch(trainer, stopwatch, mark_length_dynamic=uses_cuda_graphs(job))
    if has_images(job.settings):
        trainer.add_callback(SkipVisionBackward(model))
    trainer.train()
    if not job.settings.get("save_nothing"):
        trainer.save_model()


def has_images(settings: Options) -> bool:
    return "image_max_pixels" in settings


def uses_cuda_graphs(job: Job) -> bool:
    return job.options.get("torch_compile_mode") == "reduce-overhead"


# The model


def load_with_transformers(settings: Options) -> tuple[nn.Module, PreTrainedTokenizerBase]:
    folder = settings["model_name_or_path"]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = AutoConfig.from_pretrained(folder)
    torch.manual_seed(SEED)
    if settings.get("random_weights"):
        auto_class = AutoModelForImageTextToText if has_images(settings) else AutoModelForCausalLM
        with torch.device(device):
            model = auto_class.from_config(config)
    else:
        model = AutoModelForCausalLM.from_pretrained(folder, device_map=device)
    if settings["finetuning_type"] == "lora":
        lora = LoraConfig(
            task_type="CAUSAL_LM",
            r=settings["lora_rank"],
            lora_alpha=settings["lora_alpha"],
            lora_dropout=settings["lora_dropout"],
            target_modules=lora_targets(model),
            exclude_modules=".*visual.*" if has_images(settings) else None,
        )
        torch.manual_seed(SEED)
        model = get_peft_model(model, lora)
    return model, AutoTokenizer.from_pretrained(folder)


def load_with_unsloth(settings: Options, recompute: bool) -> tuple[nn.Module, PreTrainedTokenizerBase]:
    from unsloth import FastLanguageModel

    is_full = settings["finetuning_type"] == "full"
    checkpointing = "unsloth" if recompute else False  # its own kind, which offloads the layers' inputs
    model, tokenizer = FastLanguageModel.from_pretrained(
        settings["model_name_or_path"],
        max_seq_length=settings["cutoff_len"],
        dtype=torch.bfloat16,
        load_in_4bit=False,
        full_finetuning=is_full,
        use_gradient_checkpointing=checkpointing,
    )
    if not is_full:
        model = FastLanguageModel.get_peft_model(
            model,
            r=settings["lora_rank"],
            lora_alpha=settings["lora_alpha"],
            lora_dropout=0,  # dropout would turn its fastest kernels off
            target_modules=lora_targets(model),
            use_gradient_checkpointing=checkpointing,
        )
    return model, tokenizer


def lora_targets(model: nn.Module) -> list[str]:
    layer_types = getattr(model.config, "layer_types", None) or []
    if "linear_attention" in layer_types:
        return LORA_TARGETS + LINEAR_ATTENTION_TARGETS
    return LORA_TARGETS


# The trainer


def build_trainer(job: Job, model: nn.Module, tokenizer: PreTrainedTokenizerBase) -> Trainer:
    settings = job.settings
    arguments = training_arguments(job)
    rows = json.loads(Path(job.rows_file).read_text())[: job.total_steps * settings["global_batch_size"]]
    if has_images(settings):
        micro_batches = decode_images(rows, settings["model_name_or_path"])
        return Trainer(model, TrainingArguments(**arguments), lambda batch: dict(batch[0]), micro_batches)

    dataset = Dataset.from_list(rows)
    if job.tool in ("trainer", "fp32"):
        pad_multiple = CUDA_GRAPH_PAD_MULTIPLE if uses_cuda_graphs(job) else None
        collator = DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=pad_multiple)
        return Trainer(model, TrainingArguments(**arguments), collator, dataset)

    from trl import SFTConfig, SFTTrainer  # only here, since Unsloth replaces both as it loads a model

    use_liger = job.tool == "trl" and torch.cuda.is_available()
    config = SFTConfig(**arguments, max_length=settings["cutoff_len"], use_liger_kernel=use_liger)
    return SFTTrainer(model=model, args=config, train_dataset=dataset, processing_class=tokenizer)


def training_arguments(job: Job) -> Options:
    global_batch_size = job.settings["global_batch_size"]
    per_device_batch_size = job.options.get("per_device_train_batch_size", global_batch_size)
    arguments = {
        "output_dir": job.output_dir,
        "per_device_train_batch_size": per_device_batch_size,
        "gradient_accumulation_steps": global_batch_size // per_device_batch_size,
        "learning_rate": job.settings["learning_rate"],
        "lr_scheduler_type": "constant",
        "weight_decay": 0.0,
        "max_steps": job.total_steps,
        "bf16": torch.cuda.is_available() and job.tool != "fp32",
        "optim": "adamw_torch_fused",
        "gradient_checkpointing": False,
        "train_sampling_strategy": "sequential",
        "logging_steps": 10,
        "logging_nan_inf_filter": False,  # it causes a host sync at every micro-batch
        "save_strategy": "no",
        "report_to": [],
    }
    arguments |= {name: value for name, value in job.options.items() if name not in OWN_OPTIONS}
    if "deepspeed" in arguments:
        # zeroloop's file, plus the keys that the Trainer fills in from its arguments. If the file offloads the
        # optimizer, Accelerate replaces AdamW by DeepSpeed's CPU Adam, which is compiled at its first use.
        arguments["deepspeed"] = json.loads(Path(arguments["deepspeed"]).read_text()) | {
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_accumulation_steps": "auto",
            "gradient_clipping": "auto",
            "bf16": {"enabled": "auto"},
        }
    return arguments


def set_single_rank_environment() -> None:
    """What a launcher would set. Without it, DeepSpeed looks for MPI."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free_port = probe.getsockname()[1]
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port))


def pin_at_exact_sizes() -> None:
    """As zeroloop does. With torch's rounding, the Trainer would pin over 100 GiB for G, and might not start."""
    from zeroloop.ds_internals.pinned_memory import pin_without_rounding_up

    if torch.cuda.is_available():
        pin_without_rounding_up()


def decode_images(rows: list[TokenizedRow], model_folder: str) -> list[dict[str, Tensor]]:
    """Micro-batches of one row each. The Trainer is spared decoding while it is timed, and zeroloop is not."""
    from PIL import Image

    processor = AutoProcessor.from_pretrained(model_folder)
    image_inputs = {}  # by path, since rows repeat
    micro_batches = []
    for row in rows:
        (path,) = row["images"]
        if path not in image_inputs:
            image_inputs[path] = processor.image_processor(Image.open(path), return_tensors="pt")
        input_ids = torch.tensor([row["input_ids"]])  # [1, tokens]
        micro_batches.append(
            {
                "input_ids": input_ids,
                "labels": torch.tensor([row["labels"]]),
                "mm_token_type_ids": (input_ids == processor.image_token_id).int(),
                **image_inputs[path],
            }
        )
    return micro_batches


class SkipVisionBackward(TrainerCallback):
    """Gradient checkpointing makes the inputs require gradients, which runs the frozen tower's backward for nothing."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self.model.disable_input_require_grads()


def attach_stopwatch(trainer: Trainer, stopwatch: Stopwatch, mark_length_dynamic: bool) -> None:
    """Sum the real tokens and the losses of each step's micro-batches, without a host sync."""
    original_training_step = trainer.training_step
    token_counts: list[int | Tensor] = []
    losses: list[Tensor] = []

    def counting_training_step(model: nn.Module, inputs: dict[str, Tensor], *args: object, **kwargs: object) -> Tensor:
        if mark_length_dynamic:  # or else the second length would compile everything again
            for tensor in inputs.values():  # [batch, length]
                torch._dynamo.maybe_mark_dynamic(tensor, 1)
        mask = inputs.get("attention_mask")
        token_counts.append(inputs["input_ids"].numel() if mask is None else mask.sum())
        loss = original_training_step(model, inputs, *args, **kwargs)
        losses.append(loss)
        return loss

    class ReportStep(TrainerCallback):
        def on_step_end(self, *args: object, **kwargs: object) -> None:
            stopwatch.step(sum(token_counts), sum(losses))
            token_counts.clear()
            losses.clear()

    trainer.training_step = counting_training_step
    trainer.add_callback(ReportStep())
