"""One tool on one workload, in a process of its own. speed.py names the tool, then sends the job as a line."""

import importlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from pages import with_pixels
from workloads import LORA, as_flags

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
IMPORTS = {
    "zeroloop": ["train"],
    "trainer": ["transformers.trainer", "peft", "datasets"],
    "fp32": ["transformers.trainer", "peft", "datasets"],
    "trl": ["trl.trainer.sft_trainer", "liger_kernel.transformers"],
    "unsloth": ["unsloth"],  # first, since it patches the others
}
LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class Stopwatch:
    """Told of every step. It waits for the GPU only at the edges of the timed windows."""

    def __init__(self, job: dict[str, Any]) -> None:
        self.job, self.losses, self.tokens = job, list[Any](), 0
        self.started = time.time()
        self.result: dict[str, Any] = {"speeds": []}

    def step(self, tokens: Any, loss: Any) -> None:
        import torch

        self.tokens += tokens
        self.losses.append(loss)
        done, warm_up, window = len(self.losses), self.job["warm_up"], self.job["window"]
        if done == 1:
            float(loss)
            self.result["start_up"] = time.time() - self.started
        if done > warm_up + 3 * window:
            return self.profile(done)
        if done < warm_up or (done - warm_up) % window:
            return
        gpu = torch.cuda.is_available()
        if gpu:
            torch.cuda.synchronize()
        if done == warm_up:
            self.wait_for_turn()
        else:
            self.result["speeds"].append(int(self.tokens) / (time.perf_counter() - self.opened))
        self.result["losses"] = [float(each) for each in self.losses]
        self.result["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30 if gpu else 0
        self.result["reserved_gib"] = torch.cuda.max_memory_reserved() / 2**30 if gpu else 0
        Path(self.job["result"]).write_text(json.dumps(self.result))
        self.tokens, self.opened = 0, time.perf_counter()
        self.leave_if_done(done)

    def profile(self, done: int) -> None:
        """The steps after the last window, if there are any: each kernel's milliseconds and calls a step."""
        import torch

        first = self.job["warm_up"] + 3 * self.job["window"] + 1
        if done == first:
            self.profiler = torch.profiler.profile()
            self.profiler.start()
        elif done == self.job["steps"]:
            self.profiler.stop()
            steps = done - first
            kernels = [each for each in self.profiler.key_averages() if each.device_type.name == "CUDA"]
            kernels = [each for each in kernels if not each.is_user_annotation]  # a range would count them twice
            rows = [(each.device_time_total / steps / 1000, each.count / steps, each.key) for each in kernels]
            self.result["profile"] = sorted(rows, reverse=True)
            Path(self.job["result"]).write_text(json.dumps(self.result))
            self.leave_if_done(done)

    def leave_if_done(self, done: int) -> None:
        if self.job["gate"] and done == self.job["steps"]:  # an orderly exit would keep the next one waiting
            sys.stdout.flush()
            os._exit(0)

    def wait_for_turn(self) -> None:
        if self.job["gate"]:
            Path(self.job["gate"]).touch()
            sys.stdin.readline()


def run_zeroloop(job: dict[str, Any], watch: Stopwatch) -> None:
    import train
    from zeroloop.run import Run

    log, work = Run.log, [0.0, 0]

    def timed(run: Run, step: int, loss: Any, engine: Any, batches: Any, **metrics: Any) -> None:
        log(run, step, loss, engine, batches, **metrics)
        tokens = sum(sum(batch.lengths) for batch in batches)
        work[:] = work[0] + sum(map(engine.module.flops, batches)), work[1] + tokens
        watch.result.update(flops_a_token=work[0] / work[1], peak_flops=engine.module.peak_flops)
        watch.step(tokens, loss)

    Run.log = timed
    train.main(as_flags(job["settings"] | job["options"] | {"max_steps": job["steps"], "output_dir": job["output"]}))


def load_unsloth(settings: dict[str, Any], recompute: bool) -> tuple[Any, Any]:
    import torch
    from unsloth import FastLanguageModel

    full, mode = settings["finetuning_type"] == "full", "unsloth" if recompute else False
    model, tokenizer = FastLanguageModel.from_pretrained(
        settings["model_name_or_path"],
        max_seq_length=settings["cutoff_len"],
        dtype=torch.bfloat16,
        load_in_4bit=False,
        full_finetuning=full,
        use_gradient_checkpointing=mode,
    )
    if not full:  # without dropout, which would turn its fastest kernels off
        adapters = {"r": LORA["lora_rank"], "lora_alpha": LORA["lora_alpha"], "target_modules": LINEAR}
        model = FastLanguageModel.get_peft_model(model, lora_dropout=0, use_gradient_checkpointing=mode, **adapters)
    return model, tokenizer


def load_plain(settings: dict[str, Any]) -> tuple[Any, Any]:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

    folder, device = settings["model_name_or_path"], "cuda" if torch.cuda.is_available() else "cpu"
    config, pages = AutoConfig.from_pretrained(folder), "image_max_pixels" in settings
    torch.manual_seed(42)  # zeroloop's default, which gives the same random weights
    if settings.get("random_weights"):
        with torch.device(device):
            model = (AutoModelForImageTextToText if pages else AutoModelForCausalLM).from_config(config)
    else:
        model = AutoModelForCausalLM.from_pretrained(folder, device_map=device)
    if settings["finetuning_type"] == "lora":
        adapters = LoraConfig(
            task_type="CAUSAL_LM",
            r=LORA["lora_rank"],
            lora_alpha=LORA["lora_alpha"],
            lora_dropout=LORA["lora_dropout"],
            target_modules=LINEAR,
            exclude_modules=".*visual.*" if pages else None,
        )
        torch.manual_seed(42)  # and the same adapters
        model = get_peft_model(model, adapters)
    return model, AutoTokenizer.from_pretrained(folder)


def run_peer(job: dict[str, Any], watch: Stopwatch) -> None:
    """The same tokens and labels, in the same order unless the entry sorts them."""
    settings, options = job["settings"], job["options"]
    if job["tool"] == "unsloth":
        model, tokenizer = load_unsloth(settings, options.get("gradient_checkpointing", False))
    else:
        model, tokenizer = load_plain(settings)
    import torch
    from datasets import Dataset
    from transformers import DataCollatorForSeq2Seq, Trainer, TrainerCallback, TrainingArguments

    if job["tool"] == "fp32":  # after the weights are drawn, so that they stay the same
        model.float()
    if attention := options.pop("attention", None):
        model.set_attn_implementation(attention)
    if options.pop("compile_layers", False):  # once for all layers and lengths
        for layer in model.get_decoder().layers:
            layer.compile(dynamic=True)
    graphed = options.get("torch_compile_mode") == "reduce-overhead"  # a CUDA graph is recorded for each padded length
    collator = DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=64 if graphed else None)
    # cuDNN's attention is the fastest on long rows, but stalls on each new length of a short batch.
    torch.backends.cuda.enable_cudnn_sdp(settings["cutoff_len"] > 1024)
    batch = options.get("per_device_train_batch_size", settings["global_batch_size"])
    arguments = {
        "output_dir": job["output"],
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": settings["global_batch_size"] // batch,
        "learning_rate": settings["learning_rate"],
        "lr_scheduler_type": "constant",
        "weight_decay": 0.0,
        "max_steps": job["steps"],
        "bf16": torch.cuda.is_available() and job["tool"] != "fp32",
        "optim": "adamw_torch_fused",
        "gradient_checkpointing": False,
        "train_sampling_strategy": "sequential",
        "logging_steps": 10,
        "logging_nan_inf_filter": False,  # it waits for the GPU at every micro-batch
        "save_strategy": "no",
        "report_to": [],
        **options,
    }
    listed = json.loads(Path(job["rows"]).read_text())[: job["steps"] * settings["global_batch_size"]]
    rows, pages = Dataset.from_list(listed), "images" in listed[0]
    if pages:
        batches = with_pixels(listed, settings["model_name_or_path"])
        trainer = Trainer(model, TrainingArguments(**arguments), lambda batch: dict(batch[0]), batches)
    elif job["tool"] in ("trainer", "fp32"):
        trainer = Trainer(model, TrainingArguments(**arguments), collator, rows)
    else:
        from trl import SFTConfig, SFTTrainer

        liger = job["tool"] == "trl" and torch.cuda.is_available()
        config = SFTConfig(**arguments, max_length=settings["cutoff_len"], use_liger_kernel=liger)
        trainer = SFTTrainer(model=model, args=config, train_dataset=rows, processing_class=tokenizer)

    training_step, parts = trainer.training_step, []

    def timed(model: Any, inputs: Any, *rest: Any, **named: Any) -> Any:
        for each in inputs.values() if graphed else ():  # or the second length would compile everything again
            torch._dynamo.maybe_mark_dynamic(each, 1)
        mask = inputs.get("attention_mask")
        tokens = inputs["input_ids"].numel() if mask is None else mask.sum()
        parts.append((tokens, training_step(model, inputs, *rest, **named)))
        return parts[-1][1]

    class Watcher(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            if pages:  # turning recomputation on makes it run backward through the frozen tower, for nothing
                model.disable_input_require_grads()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            watch.step(*map(sum, zip(*parts, strict=True)))
            parts.clear()

    trainer.training_step = timed
    trainer.add_callback(Watcher())
    trainer.train()
    if not settings.get("save_nothing"):
        trainer.save_model()


if __name__ == "__main__":
    for module in IMPORTS[sys.argv[1]]:
        importlib.import_module(module)
    Path("imported").touch()
    described = json.loads(sys.stdin.readline())
    (run_zeroloop if described["tool"] == "zeroloop" else run_peer)(described, Stopwatch(described))
