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

import torch
from inputs import write_model, write_weights
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import WORKLOADS, Options, as_flags

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import data  # noqa: E402
from zeroloop.config import Settings  # noqa: E402

MASTER_PORTS = {"A": 29611, "B": 29612}  # by workload, since they run at the same time
TOTAL_STEPS = 80
RESUME_STEP = 70
COMPARED_STEPS = 20  # the plain loop is slow, and takes only these first steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--tokenizer", type=Path, required=True)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        settings = {}
        zeroloop_runs = {}
        for name, port in MASTER_PORTS.items():
            workload = WORKLOADS[name]
            model_folder = Path(scratch, name)
            write_model(workload, args.tokenizer, model_folder)
            write_weights(model_folder)
            settings[name] = workload.zeroloop_settings(str(model_folder), str(args.data.resolve()))
            settings[name]["lora_dropout"] = 0.0
            zeroloop_runs[name] = pool.submit(train_and_resume, settings[name], model_folder / "run", port)
        plain_losses = {name: plain_loop(settings[name]) for name in settings}

        for name, run in zeroloop_runs.items():
            unbroken, resumed = run.result()
            plain_gap = largest_gap(unbroken[:COMPARED_STEPS], plain_losses[name])
            resume_gap = largest_gap(unbroken, resumed)
            print(
                f"{name}: the loss falls from {unbroken[0]:.3f} to {unbroken[COMPARED_STEPS - 1]:.3f} "
                f"in {COMPARED_STEPS} steps, at most {plain_gap:.4f} from the plain loop's. "
                f"Resumed at step {RESUME_STEP} of {len(resumed)}, "
                f"it is at most {resume_gap:.4f} from the unbroken run's."
            )


def largest_gap(losses: list[float], other_losses: list[float]) -> float:
    return max(abs(loss - other) for loss, other in zip(losses, other_losses, strict=True))


def train_and_resume(settings: Options, output_dir: Path, port: int) -> tuple[list[float], list[float]]:
    """Every step's loss in an unbroken run, and the same after its last steps are run again from its checkpoint."""
    run_settings = {"max_steps": TOTAL_STEPS, "save_steps": RESUME_STEP, "logging_steps": 1, "output_dir": output_dir}
    launcher = ["deepspeed", "--num_gpus", "1", "--master_port", str(port)]
    command = [*launcher, str(ROOT / "train.py"), *as_flags(settings | run_settings)]

    def train() -> list[float]:
        subprocess.run(command, cwd=output_dir.parent, check=True)
        log_lines = (output_dir / "trainer_log.jsonl").read_text().splitlines()
        return [json.loads(line)["loss"] for line in log_lines]

    unbroken = train()
    for name in ("final", f"checkpoint-{TOTAL_STEPS}"):  # so that the same command resumes from RESUME_STEP
        shutil.rmtree(output_dir / name)
    resumed = train()
    return unbroken, resumed


def plain_loop(settings: Options) -> list[float]:
    """The first steps' losses, with nothing of zeroloop's but the tokens and their order."""
    model_folder = settings["model_name_or_path"]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    data_settings = Settings(**settings | {"dataset": (settings["dataset"],)})
    dataset, _ = data.load(data_settings, AutoTokenizer.from_pretrained(model_folder))

    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32, device_map=device)
    if settings["finetuning_type"] == "lora":
        torch.manual_seed(Settings.seed)
        lora = LoraConfig(r=settings["lora_rank"], lora_alpha=settings["lora_alpha"], target_modules="all-linear")
        model = get_peft_model(model, lora)
    model.train()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, settings["learning_rate"], weight_decay=0.0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for every length

    losses = []
    for step in range(1, COMPARED_STEPS + 1):
        rows = data.rows_of_step(step, len(dataset), settings["global_batch_size"], Settings.seed)
        step_target_tokens = dataset.num_targets[rows].sum()
        step_loss = 0.0
        for row in rows:
            (sequence,) = dataset[row]
            # input_ids and labels, each [1, tokens]
            inputs = {name: torch.tensor(values, device=device).long()[None] for name, values in sequence.items()}
            with torch.autocast(device, torch.bfloat16):
                # The model returns the row's mean. Weighted so, the rows sum to the mean over the step's targets.
                loss = model(**inputs).loss * (dataset.num_targets[row] / step_target_tokens)
            loss.backward()
            step_loss += loss.item()
        torch.nn.utils.clip_grad_norm_(trainable, Settings.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(step_loss)
    return losses


if __name__ == "__main__":
    main()
