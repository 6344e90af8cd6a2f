"""What speed.py times: the models' shapes, the workloads, and the tools and settings that each is run with."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pages import PAGE_PIXELS

Config = dict[str, Any]  # a model's config.json
Options = dict[str, Any]  # zeroloop's settings, or a peer's TrainingArguments
DS_CONFIGS = Path(__file__).resolve().parents[1] / "ds_configs"


# Model shapes, at their published sizes


def qwen2(hidden: int, intermediate: int, layers: int, heads: int, kv_heads: int) -> Config:
    return {
        "model_type": "qwen2",
        "architectures": ["Qwen2ForCausalLM"],
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": 151936,
        "tie_word_embeddings": True,
        "max_position_embeddings": 32768,
        "rope_theta": 1e6,
    }


def with_vision_tower(text: Config, tower_intermediate: int) -> Config:
    """Qwen2.5-VL, around a Qwen2.5 language model."""
    return text | {
        "model_type": "qwen2_5_vl",
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "max_position_embeddings": 128000,
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        "vision_config": {
            "depth": 32,
            "hidden_size": 1280,
            "intermediate_size": tower_intermediate,
            "num_heads": 16,
            "out_hidden_size": text["hidden_size"],
        },
    }


def hybrid_layers(count: int, others: str, full_attention_every: int) -> Config:
    """The depth of a model in which every n-th layer has full attention, and the rest are of the type `others`."""
    layer_types = [others if number % full_attention_every else "full_attention" for number in range(1, count + 1)]
    return {"num_hidden_layers": count, "layer_types": layer_types}


LARGE_QWEN2_VOCABULARY = {"vocab_size": 152064, "tie_word_embeddings": False}  # from 7B up
QWEN2_7B = qwen2(hidden=3584, intermediate=18944, layers=28, heads=28, kv_heads=4) | LARGE_QWEN2_VOCABULARY
QWEN2_32B = qwen2(hidden=5120, intermediate=27648, layers=64, heads=40, kv_heads=8) | LARGE_QWEN2_VOCABULARY
GEMMA4 = {
    "model_type": "gemma4_text",
    "architectures": ["Gemma4ForCausalLM"],
    "vocab_size": 262144,
    "tie_word_embeddings": True,
    "head_dim": 256,
    "global_head_dim": 512,  # in the layers with full attention
    "final_logit_softcapping": 30.0,
}
LARGE_GEMMA4 = GEMMA4 | {
    "attention_k_eq_v": True,  # the layers with full attention use their keys as values
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
    "max_position_embeddings": 262144,
}

SMOLLM3_SIZES = qwen2(hidden=2048, intermediate=11008, layers=36, heads=16, kv_heads=4) | {"vocab_size": 128256}

SHAPES: dict[str, Config] = {
    "qwen2.5-0.5b": qwen2(hidden=896, intermediate=4864, layers=24, heads=14, kv_heads=2),
    "qwen2.5-1.5b": qwen2(hidden=1536, intermediate=8960, layers=28, heads=12, kv_heads=2),
    "qwen2.5-7b": QWEN2_7B,
    "qwen2.5-vl-7b": with_vision_tower(QWEN2_7B, tower_intermediate=3420),
    "qwen2.5-vl-32b": with_vision_tower(QWEN2_32B, tower_intermediate=3456),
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
    "smollm3-3b": SMOLLM3_SIZES | {"model_type": "smollm3", "architectures": ["SmolLM3ForCausalLM"]},
    "qwen3-3b": SMOLLM3_SIZES | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]},  # not a published one
    # From here on only the language model is stated, without any vision or audio tower.
    "qwen3.5-9b": {
        "model_type": "qwen3_5_text",
        "architectures": ["Qwen3_5ForCausalLM"],
        **hybrid_layers(32, "linear_attention", full_attention_every=4),
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "vocab_size": 248320,
        "tie_word_embeddings": False,
        "max_position_embeddings": 262144,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 151936,
        "tie_word_embeddings": False,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
    },
    "gpt-oss-20b": {  # in bf16, where the published experts are in MXFP4
        "model_type": "gpt_oss",
        "architectures": ["GptOssForCausalLM"],
        **hybrid_layers(24, "sliding_attention", full_attention_every=2),
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "vocab_size": 201088,
        "tie_word_embeddings": False,
        "max_position_embeddings": 131072,
    },
    "gemma-4-e2b": {
        **GEMMA4,
        **hybrid_layers(35, "sliding_attention", full_attention_every=5),
        "hidden_size": 1536,
        "hidden_size_per_layer_input": 256,
        "intermediate_size": 6144,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 20,  # the last layers reuse earlier keys and values
        "use_double_wide_mlp": True,  # in those same layers
        "sliding_window": 512,
        "max_position_embeddings": 131072,
    },
    "gemma-4-26b-a4b": {
        **LARGE_GEMMA4,
        **hybrid_layers(30, "sliding_attention", full_attention_every=6),
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "enable_moe_block": True,  # experts beside each layer's MLP
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
    },
    "gemma-4-31b": {
        **LARGE_GEMMA4,
        **hybrid_layers(60, "sliding_attention", full_attention_every=6),
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "num_global_key_value_heads": 4,
    },
}


# What a workload is

LORA_RANK = 16
LORA_ALPHA = 32
TIMED_WINDOWS = 3  # the speed is their median
LONG_CHAT_TARGET_TOKENS = 500  # at the end of each row; the rest is the prompt

# Options of the peers' entries. peers.py handles those that TrainingArguments does not have.
SORTED = {"train_sampling_strategy": "group_by_length"}
COMPILED = {"torch_compile_mode": "reduce-overhead"}  # the whole model, replayed as CUDA graphs
RECOMPUTE = {"gradient_checkpointing": True}  # zeroloop has the same setting
FLEX = {"attention": "flex_attention"}  # skips what lies outside a sliding window, and compiles its kernel


def per_device(batch_size: int) -> Options:
    """Gradient accumulation makes up the rest of the global batch. A label such as "4 x 4" names the two."""
    return {"per_device_train_batch_size": batch_size}


def ds_config(name: str) -> Options:
    """zeroloop and the Trainer both take this option."""
    return {"deepspeed": str(DS_CONFIGS / f"{name}.json")}


@dataclass
class Entry:
    """One way to run a workload, and one line of the results."""

    tool: str  # zeroloop, trainer, trl or unsloth; or fp32, the Trainer without 16 bits, as a reference for the losses
    label: str
    gib: float  # roughly the GPU memory that it needs, so that --together knows which entries can share the GPU
    options: Options = field(default_factory=dict)
    step_multiplier: int | None = None  # overrides the workload's

    @property
    def sorts_by_length(self) -> bool:
        return SORTED.items() <= self.options.items()

    @property
    def compiles(self) -> bool:
        return self.tool == "unsloth" or any("compile" in name or name in FLEX for name in self.options)


@dataclass(kw_only=True)
class Workload:
    title: str
    shape: str  # a key of SHAPES
    layers: int | None = None  # keep only this many, so that the weights fit on one GPU and on a small disk
    # Build the model on the GPU instead of loading a file, which is slow for large ones. Unsloth gets a file even so.
    random_weights: bool = False
    finetuning_type: Literal["lora", "full"]
    lora_dropout: float = 0.05
    # `alpaca` is the data as it is. The other two are made from its answers, and every row has cutoff_len tokens:
    # `long_chat` is a long prompt with a short answer, and `plain_text` trains every token.
    rows: Literal["alpaca", "long_chat", "plain_text"]
    cutoff_len: int
    global_batch_size: int
    warmup_steps: int  # untimed steps before the first window; not a warm-up of the learning rate
    window_steps: int
    step_multiplier: int = 1  # zeroloop's warm-up and windows have this many times the steps, to last as long
    entries: list[Entry]

    @property
    def model_config(self) -> Config:
        config = dict(SHAPES[self.shape])
        if self.layers:
            config["num_hidden_layers"] = self.layers
            if "layer_types" in config:
                config["layer_types"] = config["layer_types"][: self.layers]
        return config

    @property
    def model_name(self) -> str:
        return f"{self.shape}-{self.layers}-layers" if self.layers else self.shape

    @property
    def has_images(self) -> bool:
        return "vision_config" in SHAPES[self.shape]

    @property
    def total_steps(self) -> int:
        return self.warmup_steps + TIMED_WINDOWS * self.window_steps

    @property
    def distinct_steps(self) -> int:
        """After this many steps the peers repeat their rows, so that they are timed on lengths that they have met."""
        return self.warmup_steps if self.rows == "alpaca" else self.total_steps

    def zeroloop_settings(self, model: str, dataset: str) -> Options:
        """The peers take their hyperparameters from these too."""
        is_lora = self.finetuning_type == "lora"
        settings = {
            "model_name_or_path": model,
            "dataset": dataset,
            "finetuning_type": self.finetuning_type,
            "cutoff_len": self.cutoff_len,
            "global_batch_size": self.global_batch_size,
            "learning_rate": 2e-4 if is_lora else 2e-5,
            "lr_scheduler_type": "constant",
        }
        if is_lora:
            settings |= {"lora_rank": LORA_RANK, "lora_alpha": LORA_ALPHA, "lora_dropout": self.lora_dropout}
        if self.has_images:
            settings["image_max_pixels"] = PAGE_PIXELS
        return settings


def as_flags(settings: Options) -> list[str]:
    flags = []
    for name, value in settings.items():
        flags += [f"--{name}", str(value)]
    return flags


# The workloads

SHORT = "short"  # not in WORKLOADS: the first two entries of A, for one epoch of a few rows, timed as whole processes
SHORT_ROWS = 200
DEFAULT_WORKLOADS = ["A", "B", "C", "D", "E", "F", "G", SHORT]
WHOLE_GPU = 78  # GiB, for an entry that plans with all the memory that it finds, or whose need is unmeasured

ZEROLOOP_DEFAULT = Entry("zeroloop", "", WHOLE_GPU)
UNSLOTH_ENTRIES = [
    Entry("unsloth", "offloaded recomputation", 36, RECOMPUTE),
    Entry("unsloth", "no recomputation", WHOLE_GPU),
]


def lora_on_plain_text(
    title: str,
    shape: str,
    layers: int | None = None,
    global_batch_size: int = 2,
    cutoff_len: int = 4096,
    limits_gib: Sequence[float] = (),
    other_entries: Sequence[Entry] = (),
) -> Workload:
    """The job on which recent architectures are timed, beside Unsloth. `limits_gib` are the peaks that it had."""
    capped = [Entry("zeroloop", f"{gib} GiB", gib + 1, {"max_memory_gib": gib}) for gib in limits_gib]
    return Workload(
        title=f"{title}, LoRA, {global_batch_size} x {cutoff_len:,} tokens",
        shape=shape,
        layers=layers,
        random_weights=True,
        finetuning_type="lora",
        lora_dropout=0.0,
        rows="plain_text",
        cutoff_len=cutoff_len,
        global_batch_size=global_batch_size,
        warmup_steps=4,
        window_steps=3,
        entries=[ZEROLOOP_DEFAULT, *capped, *UNSLOTH_ENTRIES, *other_entries],
    )


def whole_model(title: str, shape: str, *entries: Entry) -> Workload:
    """The same job on a model of its full depth, for a few steps, to show that it fits."""
    return replace(lora_on_plain_text(title, shape), window_steps=1, entries=list(entries))


IN_80_GB = Entry("zeroloop", "80 GB", 77, {"max_memory_gib": 74.5})
IN_4_BITS = {"quantization_bit": 4}

WORKLOADS = {
    "A": Workload(
        title="1.5B LoRA, short rows",
        shape="qwen2.5-1.5b",
        finetuning_type="lora",
        rows="alpaca",
        cutoff_len=512,
        global_batch_size=16,
        warmup_steps=15,
        window_steps=5,
        step_multiplier=10,
        entries=[
            Entry("zeroloop", "", 24),
            Entry("trainer", "4 x 4", 18, per_device(4)),
            Entry("trainer", "16 x 1, sorted by length", 58, SORTED),
            Entry("trainer", "16 x 1, sorted, layers compiled", 48, SORTED | {"compile_layers": True}),
            Entry("trainer", "16 x 1, sorted, compiled whole", 48, SORTED | COMPILED),
            Entry("trl", "16 x 1, sorted by length", 36, SORTED),
            Entry("unsloth", "16 x 1", 15),
            Entry("unsloth", "16 x 1, sorted by length", 24, SORTED | {"padding_free": False}),
            Entry("fp32", "4 x 4", 30, per_device(4)),
        ],
    ),
    "B": Workload(
        title="0.5B full, short rows",
        shape="qwen2.5-0.5b",
        finetuning_type="full",
        rows="alpaca",
        cutoff_len=256,
        global_batch_size=4,
        warmup_steps=30,
        window_steps=10,
        step_multiplier=10,
        entries=[
            Entry("zeroloop", "", 16),
            Entry("trainer", "4 x 1", 10),
            Entry("trainer", "4 x 1, compiled whole", 10, COMPILED),
            Entry("trl", "4 x 1", 8),
            Entry("unsloth", "4 x 1", 7),
        ],
    ),
    "C": Workload(
        title="7B LoRA, 20,000 tokens a row",
        shape="qwen2.5-7b",
        random_weights=True,
        finetuning_type="lora",
        rows="long_chat",
        cutoff_len=20000,
        global_batch_size=1,
        warmup_steps=1,
        window_steps=1,
        entries=[
            Entry("zeroloop", "75 GiB", 77, {"max_memory_gib": 75}),
            Entry("zeroloop", "18.5 GiB", 20, {"max_memory_gib": 18.5}),
            Entry("unsloth", "offloaded recomputation", 24, RECOMPUTE),
            Entry("trainer", "recomputed", 70, RECOMPUTE),
            Entry("zeroloop", "full recomputation", 26, RECOMPUTE),
            Entry("zeroloop", "4-bit, 14 GiB", 15, {"max_memory_gib": 14, "quantization_bit": 4}),
        ],
    ),
    "D": Workload(
        title="7B full, short rows",
        shape="qwen2.5-7b",
        random_weights=True,
        finetuning_type="full",
        rows="alpaca",
        cutoff_len=256,
        global_batch_size=4,
        warmup_steps=15,
        window_steps=5,
        step_multiplier=3,
        entries=[
            Entry("zeroloop", "bf16 state, 80 GB", 68, {"max_memory_gib": 74.5, "optimizer_precision": "bf16"}),
            Entry("trainer", "4 x 1", 62),
            Entry("trainer", "4 x 1, compiled whole", 70, COMPILED),
        ],
    ),
    "E": Workload(
        title="270M full, 18,000 tokens a row",
        shape="gemma-3-270m",
        finetuning_type="full",
        rows="long_chat",
        cutoff_len=18000,
        global_batch_size=1,
        warmup_steps=2,
        window_steps=2,
        step_multiplier=5,
        entries=[
            Entry("zeroloop", "", 18),
            Entry("trainer", "FlexAttention", 90, FLEX),
            Entry("trainer", "FlexAttention, compiled", 50, FLEX | {"torch_compile": True}),
            Entry("trl", "", 40),
            Entry("trl", "FlexAttention", 24, FLEX),
            Entry("unsloth", "", 14),
        ],
    ),
    "F": Workload(
        title="VL-7B LoRA, a page and 3,000 tokens a row",
        shape="qwen2.5-vl-7b",
        random_weights=True,
        finetuning_type="lora",
        rows="long_chat",
        cutoff_len=3000,
        global_batch_size=8,
        warmup_steps=1,
        window_steps=1,
        step_multiplier=3,  # so that timing also goes beyond the steps whose images were prefetched in the warm-up
        entries=[
            Entry("zeroloop", "75 GiB", 77, {"max_memory_gib": 75}),
            Entry("trainer", "1 x 8, recomputed", 30, per_device(1) | RECOMPUTE),
            Entry("fp32", "1 x 8, TF32 matmuls", 50, per_device(1) | RECOMPUTE | {"tf32": True}),
        ],
    ),
    "G": Workload(
        title="VL-32B LoRA, a page and 12,288 tokens a row",
        shape="qwen2.5-vl-32b",
        random_weights=True,
        finetuning_type="lora",
        rows="long_chat",
        cutoff_len=12288,
        global_batch_size=1,
        warmup_steps=2,
        window_steps=1,
        entries=[
            Entry("zeroloop", "75 GiB", 77, {"max_memory_gib": 75}),
            Entry("zeroloop", "zero3_offload, 40 GiB", 42, ds_config("zero3_offload") | {"max_memory_gib": 40}),
            Entry("trainer", "zero3_offload, recomputed", WHOLE_GPU, ds_config("zero3_offload") | RECOMPUTE),
        ],
    ),
    # Recent architectures: linear attention, mixtures of experts, attention sinks, and shared keys and values.
    "H": lora_on_plain_text(
        "Qwen3.5-9B, 16 layers",
        "qwen3.5-9b",
        layers=16,
        limits_gib=(32.6, 21.2, 12.6),
        other_entries=[
            Entry("zeroloop", "15 GiB", 16, {"max_memory_gib": 15}),
            Entry("zeroloop", "zero3", 36, ds_config("zero3")),
            Entry("trainer", "zero3, 2 x 1", WHOLE_GPU, ds_config("zero3")),
        ],
    ),
    "H-short": Workload(
        title="Qwen3.5-9B, 16 layers, LoRA, short rows",
        shape="qwen3.5-9b",
        layers=16,
        random_weights=True,
        finetuning_type="lora",
        lora_dropout=0.0,
        rows="alpaca",
        cutoff_len=512,
        global_batch_size=16,
        warmup_steps=15,
        window_steps=5,
        step_multiplier=6,
        entries=[
            ZEROLOOP_DEFAULT,
            Entry("zeroloop", "22 GiB", 23, {"max_memory_gib": 22}),
            Entry("zeroloop", "14 GiB", 15, {"max_memory_gib": 14}),
            Entry("zeroloop", "11.7 GiB", 13, {"max_memory_gib": 11.7}),
            *UNSLOTH_ENTRIES,
            Entry("unsloth", "sorted by length", WHOLE_GPU, SORTED | {"padding_free": False}),
        ],
    ),
    "I": lora_on_plain_text(
        "Qwen3-30B-A3B, 12 layers",
        "qwen3-30b-a3b",
        layers=12,
        global_batch_size=4,
        cutoff_len=2048,
        limits_gib=(28.2,),
    ),
    "J": lora_on_plain_text("gpt-oss-20b, 6 layers", "gpt-oss-20b", layers=6, limits_gib=(20.8, 14.9)),
    "K": lora_on_plain_text(
        "Gemma 4 E2B",
        "gemma-4-e2b",
        limits_gib=(36.4,),
        other_entries=[Entry("trl", "", 48), Entry("trainer", "1 x 2", 50, per_device(1))],
    ),
    "K-26B": lora_on_plain_text("Gemma 4 26B-A4B, 12 layers", "gemma-4-26b-a4b", layers=12, limits_gib=(42.6, 26.1)),
    "K-31B": lora_on_plain_text("Gemma 4 31B, 12 layers", "gemma-4-31b", layers=12, limits_gib=(42.8, 18.7)),
    "H-whole": whole_model("Qwen3.5-9B", "qwen3.5-9b", IN_80_GB),
    "I-whole": whole_model(
        "Qwen3-30B-A3B",
        "qwen3-30b-a3b",
        Entry("zeroloop", "4-bit, 32 GiB", 34, IN_4_BITS | {"max_memory_gib": 32}),
        Entry("zeroloop", "4-bit, 24 GiB", 26, IN_4_BITS | {"max_memory_gib": 24, "lora_experts": False}),
    ),
    "J-whole": whole_model("gpt-oss-20b", "gpt-oss-20b", IN_80_GB),
    "K-31B-whole": whole_model("Gemma 4 31B", "gemma-4-31b", IN_80_GB),
    # Two architectures of the same sizes, on L's rows. Qwen3 has fused layers, and SmolLM3 no code of its own.
    "P-qwen3": lora_on_plain_text("Qwen3 in SmolLM3's sizes", "qwen3-3b", global_batch_size=4),
    "P-smollm3": lora_on_plain_text("SmolLM3-3B", "smollm3-3b", global_batch_size=4),
    # ZeRO stages and large batches. There is one rank, so only offload moves data over a link.
    "A-zero3": Workload(
        title="1.5B LoRA, short rows, no dropout, in 19 GiB",
        shape="qwen2.5-1.5b",
        finetuning_type="lora",
        lora_dropout=0.0,
        rows="alpaca",
        cutoff_len=512,
        global_batch_size=16,
        warmup_steps=15,
        window_steps=5,
        step_multiplier=10,
        entries=[
            Entry("zeroloop", "", 21, {"max_memory_gib": 19}),
            Entry("zeroloop", "zero3", 21, ds_config("zero3") | {"max_memory_gib": 19}),
            Entry("zeroloop", "zero3_offload", 21, ds_config("zero3_offload") | {"max_memory_gib": 19}),
            Entry("trainer", "zero3, 4 x 4", 24, ds_config("zero3") | per_device(4)),
            Entry("trainer", "zero3_offload, 4 x 4", 24, ds_config("zero3_offload") | per_device(4)),
        ],
    ),
    "L": Workload(
        title="7B LoRA, 4 x 4,096 tokens",
        shape="qwen2.5-7b",
        random_weights=True,
        finetuning_type="lora",
        lora_dropout=0.0,
        rows="plain_text",
        cutoff_len=4096,
        global_batch_size=4,
        warmup_steps=2,
        window_steps=1,
        entries=[
            ZEROLOOP_DEFAULT,
            Entry("zeroloop", "zero3", WHOLE_GPU, ds_config("zero3")),
            Entry("zeroloop", "zero3_offload, 24 GiB", 26, ds_config("zero3_offload") | {"max_memory_gib": 24}),
            Entry("trainer", "zero3, 4 x 1, recomputed", WHOLE_GPU, ds_config("zero3") | RECOMPUTE),
            Entry(
                "trainer",
                "zero3_offload, 1 x 4, recomputed",
                36,
                ds_config("zero3_offload") | per_device(1) | RECOMPUTE,
            ),
        ],
    ),
    "M": Workload(
        title="7B full, 64 x 1,024 tokens",
        shape="qwen2.5-7b",
        random_weights=True,
        finetuning_type="full",
        rows="plain_text",
        cutoff_len=1024,
        global_batch_size=64,
        warmup_steps=2,
        window_steps=1,
        entries=[
            Entry("zeroloop", "bf16 state", WHOLE_GPU, {"optimizer_precision": "bf16"}),
            Entry("trainer", "1 x 64", WHOLE_GPU, per_device(1)),
        ],
    ),
    "N": Workload(
        title="0.5B full, 128 x 1,024 tokens",
        shape="qwen2.5-0.5b",
        finetuning_type="full",
        rows="plain_text",
        cutoff_len=1024,
        global_batch_size=128,
        warmup_steps=3,
        window_steps=2,
        entries=[ZEROLOOP_DEFAULT, Entry("trainer", "zero1, 8 x 16", 48, ds_config("zero1") | per_device(8))],
    ),
    "O": Workload(
        title="1.5B full, short rows, optimizer offloaded",
        shape="qwen2.5-1.5b",
        finetuning_type="full",
        rows="alpaca",
        cutoff_len=512,
        global_batch_size=16,
        warmup_steps=15,
        window_steps=5,
        step_multiplier=3,
        entries=[
            Entry("zeroloop", "zero2_offload", WHOLE_GPU, ds_config("zero2_offload")),
            Entry("trainer", "zero2_offload, 16 x 1", WHOLE_GPU, ds_config("zero2_offload")),
        ],
    ),
}
