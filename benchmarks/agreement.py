"""Workloads A and B through `deepspeed --num_gpus 1 train.py`, saved and resumed, beside a plain Transformers loop.

    python benchmarks/agreement.py --data alpaca_en_demo.json --tokenizer FOLDER

The plain loop takes each row alone, in bf16 autocast over fp32 weights. Dropout is off, since its masks would differ.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import LORA, WORKLOADS, as_flags, write_model, write_weights, zeroloop_settings

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
STEPS, SAVED, COMPARED = 80, 70, 20  # the plain loop is slow, and takes only the first steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--tokenizer", type=Path, required=True)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        started = {}
        for port, name in enumerate("AB", 29611):
            model = Path(scratch, name)
            write_model(WORKLOADS[name].shape, arguments.tokenizer, model)
            write_weights(model)
            settings = zeroloop_settings(WORKLOADS[name], str(model), str(arguments.data.resolve()))
            settings["lora_dropout"] = 0.0
            started[name] = settings, pool.submit(train_and_resume, settings, model / "run", port)
        plain = {name: plain_loop(settings) for name, (settings, _) in started.items()}
        for name, (_, future) in started.items():
            unbroken, resumed = future.result()
            gaps = [max(abs(a - b) for a, b in zip(unbroken, each, strict=False)) for each in (plain[name], resumed)]
            print(
                f"{name}: the loss falls from {unbroken[0]:.3f} to {unbroken[COMPARED - 1]:.3f} in {COMPARED} steps, "
                f"at most {gaps[0]:.4f} from the plain loop's. Resumed at step {SAVED} of {len(resumed)}, "
                f"it is at most {gaps[1]:.4f} from the unbroken run's."
            )


def train_and_resume(settings: dict[str, Any], folder: Path, port: int) -> list[list[float]]:
    flags = as_flags(settings | {"max_steps": STEPS, "save_steps": SAVED, "logging_steps": 1, "output_dir": folder})
    curves = []
    for _ in range(2):
        launcher = ["deepspeed", "--num_gpus", "1", "--master_port", str(port)]
        subprocess.run([*launcher, ROOT / "train.py", *flags], cwd=folder.parent, check=True)
        curves.append([json.loads(line)["loss"] for line in (folder / "trainer_log.jsonl").read_text().splitlines()])
        shutil.rmtree(folder / "final")  # so that the same command goes on from the checkpoint
    return curves


def plain_loop(settings: dict[str, Any]) -> list[float]:
    import data
    from zeroloop.config import Settings

    folder, device = settings["model_name_or_path"], "cuda" if torch.cuda.is_available() else "cpu"
    rows, _ = data.load(
        Settings(**settings | {"dataset": (settings["dataset"],)}), AutoTokenizer.from_pretrained(folder)
    )
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map=device)
    if settings["finetuning_type"] == "lora":
        torch.manual_seed(Settings.seed)
        lora = LoraConfig(r=LORA["lora_rank"], lora_alpha=LORA["lora_alpha"], target_modules="all-linear")
        model = get_peft_model(model, lora)
    trained = [each for each in model.train().parameters() if each.requires_grad]
    optimizer, losses = torch.optim.AdamW(trained, settings["learning_rate"], weight_decay=0.0), []
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for every length
    for step in range(1, COMPARED + 1):
        chosen = data.rows_of_step(step, len(rows), settings["global_batch_size"], Settings.seed)
        losses.append(0.0)
        for index in chosen:
            row = {key: torch.tensor(values, device=device).long()[None] for key, values in rows[index][0].items()}
            with torch.autocast(device, torch.bfloat16):
                loss = model(**row).loss * (rows.num_targets[index] / rows.num_targets[chosen].sum())
            loss.backward()
            losses[-1] += loss.item()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return losses


if __name__ == "__main__":
    main()
