"""How much of LoRA's first update bf16 rounds away: workload A's second loss, with the rounding simulated in fp32.

    python benchmarks/rounding.py --data alpaca_en_demo.json --tokenizer FOLDER

It needs 14 GB of memory and no GPU.
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import Linear
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from workloads import LORA, SHAPES, WORKLOADS, zeroloop_settings

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import data
from zeroloop.config import Settings

# The layers whose adapter is added in fp32, after the frozen product is rounded.
WAYS = {"every sum in fp32": ("proj",), "as in the kernels": ("gate_proj", "up_proj"), "as in PEFT": ()}


def forward(layer: Any, exact: bool, x: torch.Tensor) -> torch.Tensor:
    base = layer.base_layer(x).bfloat16()
    change = layer.scaling["default"] * layer.lora_B["default"](layer.lora_A["default"](x))
    return base + change if exact else (base + change.bfloat16()).float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--tokenizer", required=True)
    arguments, workload = parser.parse_args(), WORKLOADS["A"]
    settings = zeroloop_settings(workload, arguments.tokenizer, "") | {"dataset": (arguments.data,)}
    rows, _ = data.load(Settings(**settings), AutoTokenizer.from_pretrained(arguments.tokenizer))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[workload.shape]))
    lora = LoraConfig(r=LORA["lora_rank"], lora_alpha=LORA["lora_alpha"], target_modules="all-linear")
    model = get_peft_model(model, lora)

    def loss_of(step: int) -> float:
        chosen, total = data.rows_of_step(step, len(rows), workload.rows_a_step, Settings.seed), 0.0
        for index in chosen:
            row = {key: torch.tensor(values).long()[None] for key, values in rows[index][0].items()}
            loss = model(**row).loss * (rows.trained[index] / rows.trained[chosen].sum())
            if loss.requires_grad:
                loss.backward()
            total += loss.item()
        return total

    loss_of(1)
    trained = [each for each in model.parameters() if each.requires_grad]
    torch.nn.utils.clip_grad_norm_(trained, 1.0)
    torch.optim.AdamW(trained, workload.rate, weight_decay=0.0).step()
    model.requires_grad_(False)
    for way, exact in WAYS.items():
        for name, layer in model.named_modules():
            if isinstance(layer, Linear):
                layer.forward = partial(forward, layer, name.endswith(exact))
        print(f"{way}: {loss_of(2):.4f}", flush=True)


if __name__ == "__main__":
    main()
