"""The jobs that are timed, who runs each and with which settings, and the files that they need."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pages import PAGE, PAGE_TOKENS, write_page, write_processor


def qwen(hidden: int, intermediate: int, layers: int, heads: int, key_heads: int, **rest: Any) -> dict[str, Any]:
    return {
        "model_type": "qwen2",
        "architectures": ["Qwen2ForCausalLM"],
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": 151936,
        "tie_word_embeddings": True,
        "max_position_embeddings": 32768,
        "rope_theta": 1e6,
        **rest,
    }


def qwen_vl(*sizes: int, tower_intermediate: int) -> dict[str, Any]:
    text = qwen(*sizes, vocab_size=152064, tie_word_embeddings=False, max_position_embeddings=128000)
    tower = {"depth": 32, "hidden_size": 1280, "intermediate_size": tower_intermediate, "num_heads": 16}
    return text | {
        "model_type": "qwen2_5_vl",
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        "vision_config": tower | {"out_hidden_size": text["hidden_size"]},
    }


SHAPES = {
    "qwen2.5-0.5b": qwen(896, 4864, 24, 14, 2),
    "qwen2.5-1.5b": qwen(1536, 8960, 28, 12, 2),
    "qwen2.5-7b": qwen(3584, 18944, 28, 28, 4, vocab_size=152064, tie_word_embeddings=False),
    "qwen2.5-vl-7b": qwen_vl(3584, 18944, 28, 28, 4, tower_intermediate=3420),
    "qwen2.5-vl-32b": qwen_vl(5120, 27648, 64, 40, 8, tower_intermediate=3456),
    "gemma-3-270m": {
        "model_type": "gemma3_text",
        "architectures": ["Gemma3ForCausalLM"],
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_hidden_layers": 18,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
        "vocab_size": 262144,
        "max_position_embeddings": 32768,
    },
}
LONG_ANSWER = 500  # trained tokens in a long row
SHORT = "short"  # workload A on a few rows for one epoch, timed as a whole process
LORA = {"lora_rank": 16, "lora_alpha": 32, "lora_dropout": 0.05}


@dataclass
class Entry:
    """One way to run a workload."""

    tool: str  # zeroloop, trainer, trl or unsloth; or fp32, the Trainer without 16 bits, as a reference for the losses
    label: str
    gib: float  # roughly what it needs, so that --together knows who can share the GPU
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def sorts(self) -> bool:
        return SORTED.items() <= self.options.items()

    @property
    def compiles(self) -> bool:
        return self.tool == "unsloth" or any("compile" in option or option in FLEX for option in self.options)


@dataclass
class Workload:
    title: str
    shape: str
    tuning: str
    cutoff: int
    rows_a_step: int
    warm_up: int  # steps before the first of three timed windows
    window: int
    entries: list[Entry]
    stretch: int = 1  # zeroloop's warm-up and windows have this many times the steps, so that they last as long

    @property
    def rate(self) -> float:
        return 2e-4 if self.tuning == "lora" else 2e-5

    @property
    def long(self) -> bool:
        return self.cutoff > 2048

    @property
    def pages(self) -> bool:
        return "vision_config" in SHAPES[self.shape]

    @property
    def fresh_steps(self) -> int:
        """After these the peers take the same rows again, so that they are timed on shapes that they have met."""
        return self.warm_up + 3 * self.window * self.long


SORTED = {"train_sampling_strategy": "group_by_length"}
COMPILED = {"torch_compile_mode": "reduce-overhead"}  # the whole model, replayed as CUDA graphs
RECOMPUTE = {"gradient_checkpointing": True}
FLEX = {"attention": "flex_attention"}  # skips what lies outside a sliding window, and compiles its kernel
WORKLOADS = {
    "A": Workload(
        *("1.5B LoRA, short rows", "qwen2.5-1.5b", "lora", 512, 16, 15, 5),
        [
            Entry("zeroloop", "", 24),
            Entry("trainer", "4 x 4", 18, {"per_device_train_batch_size": 4}),
            Entry("trainer", "16 x 1, sorted by length", 58, SORTED),
            Entry("trainer", "16 x 1, sorted, layers compiled", 48, SORTED | {"compile_layers": True}),
            Entry("trainer", "16 x 1, sorted, compiled whole", 48, SORTED | COMPILED),
            Entry("trl", "16 x 1, sorted by length", 36, SORTED),
            Entry("unsloth", "16 x 1", 15),
            Entry("unsloth", "16 x 1, sorted by length", 24, SORTED | {"padding_free": False}),
            Entry("fp32", "4 x 4", 30, {"per_device_train_batch_size": 4}),
        ],
        stretch=10,
    ),
    "B": Workload(
        *("0.5B full, short rows", "qwen2.5-0.5b", "full", 256, 4, 30, 10),
        [
            Entry("zeroloop", "", 16),
            Entry("trainer", "4 x 1", 10),
            Entry("trainer", "4 x 1, compiled whole", 10, COMPILED),
            Entry("trl", "4 x 1", 8),
            Entry("unsloth", "4 x 1", 7),
        ],
        stretch=10,
    ),
    "C": Workload(
        *("7B LoRA, 20,000 tokens a row", "qwen2.5-7b", "lora", 20000, 1, 1, 1),
        [
            Entry("zeroloop", "75 GiB", 77, {"max_memory_gib": 75}),
            Entry("zeroloop", "18.5 GiB", 20, {"max_memory_gib": 18.5}),
            Entry("unsloth", "offloaded recomputation", 24, RECOMPUTE),
            Entry("trainer", "recomputed", 70, RECOMPUTE),
            Entry("zeroloop", "full recomputation", 26, RECOMPUTE),
            Entry("zeroloop", "4-bit, 14 GiB", 15, {"max_memory_gib": 14, "quantization_bit": 4}),
        ],
    ),
    "D": Workload(
        *("7B full, short rows", "qwen2.5-7b", "full", 256, 4, 15, 5),
        [
            Entry("zeroloop", "bf16 state, 80 GB", 68, {"max_memory_gib": 74.5, "optimizer_precision": "bf16"}),
            Entry("trainer", "4 x 1", 62),
            Entry("trainer", "4 x 1, compiled whole", 70, COMPILED),
        ],
        stretch=3,
    ),
    "E": Workload(
        *("270M full, 18,000 tokens a row", "gemma-3-270m", "full", 18000, 1, 2, 2),
        [
            Entry("zeroloop", "", 18),
            Entry("trainer", "FlexAttention", 90, FLEX),
            Entry("trainer", "FlexAttention, compiled", 50, FLEX | {"torch_compile": True}),
            Entry("trl", "", 40),
            Entry("trl", "FlexAttention", 24, FLEX),
            Entry("unsloth", "", 14),
        ],
        stretch=5,
    ),
    "F": Workload(
        *("VL-7B LoRA, a page and 3,000 tokens a row", "qwen2.5-vl-7b", "lora", 3000, 8, 1, 1),
        [
            Entry("zeroloop", "75 GiB", 77, {"max_memory_gib": 75}),
            Entry("trainer", "1 x 8, recomputed", 30, {"per_device_train_batch_size": 1} | RECOMPUTE),
            Entry("fp32", "1 x 8, TF32 products", 50, {"per_device_train_batch_size": 1, "tf32": True} | RECOMPUTE),
        ],
        stretch=3,  # also outlasts the steps whose pages are decoded during the warm-up
    ),
    "G": Workload(
        *("VL-32B LoRA, a page and 12,288 tokens a row", "qwen2.5-vl-32b", "lora", 12288, 1, 2, 1),
        [Entry("zeroloop", "75 GiB", 77, {"max_memory_gib": 75})],
    ),
}


def write_model(shape: str, tokenizer: Path, folder: Path) -> None:
    """The config and the tokenizer. `write_weights` adds random weights for the tools that must load some."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {"dtype": "bfloat16"} | SHAPES[shape]
    if "vision_config" in config:
        config |= write_processor(tokenizer, folder)
    else:
        for file in tokenizer.iterdir():
            if file.name.startswith(("tokenizer", "chat_template")):
                shutil.copyfile(file, folder / file.name)
    (folder / "config.json").write_text(json.dumps(config))


def write_weights(folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    model.save_pretrained(folder)


def write_long_rows(alpaca: Path, tokenizer: Any, workload: Workload, path: Path) -> None:
    """Eight rows made of the answers in the data, a little over the cutoff, so that each is cut to it."""
    cutoff = workload.cutoff - PAGE_TOKENS * workload.pages
    ids = tokenizer("\n".join(row["output"] for row in json.loads(alpaca.read_text()))).input_ids
    with path.open("w") as file:
        for start in range(0, 8000, 1000):
            question, answer = ids[start : start + cutoff - LONG_ANSWER], ids[start + cutoff :][: 2 * LONG_ANSWER]
            turns = ("system", ids[:0]), ("user", question), ("assistant", answer)
            messages = [{"role": role, "content": tokenizer.decode(part) or "Go on."} for role, part in turns]
            row: dict[str, Any] = {"messages": messages}
            if workload.pages:
                write_page(page := path.with_name(f"page-{start}.jpg"), start)
                messages[1]["content"], row["image"] = "<image>" + messages[1]["content"], page.name
            file.write(json.dumps(row) + "\n")


def zeroloop_settings(workload: Workload, model: str, data: str) -> dict[str, Any]:
    return {
        "model_name_or_path": model,
        "dataset": data,
        "finetuning_type": workload.tuning,
        "cutoff_len": workload.cutoff,
        "global_batch_size": workload.rows_a_step,
        "learning_rate": workload.rate,
        "lr_scheduler_type": "constant",
        **(LORA if workload.tuning == "lora" else {}),
        **({"image_max_pixels": PAGE[0] * PAGE[1]} if workload.pages else {}),
    }


def as_flags(settings: dict[str, Any]) -> list[str]:
    return [word for name, value in settings.items() for word in (f"--{name}", str(value))]
