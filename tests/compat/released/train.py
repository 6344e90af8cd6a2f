"""Fine-tune a language model with a hand-written loop on the bare DeepSpeed engine.

    python train.py                                   the quick start, on one device
    python train.py recipe.yaml --learning_rate 1e-4  flags beat the recipe; --help lists them
    deepspeed --num_gpus 8 train.py recipe.yaml       one node
    deepspeed --hostfile hostfile train.py recipe.yaml
    bash launch.sh start recipe.yaml                  the same, restarted after a crash

The same command continues a run that was stopped, on any number of GPUs.
examples/edits/ shows how to change the loss, the optimizer and the rows.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import deepspeed
import torch
from torch import Tensor

import checkpoint
import data
import model_setup
from zeroloop import compute, config
from zeroloop.compute import Batch, Output
from zeroloop.rows import Rows
from zeroloop.run import Run

ROOT = Path(__file__).resolve().parent


@dataclass
class Settings(config.Settings):
    """Add your own here. Each becomes a flag and a recipe key:

    smoothing: float = config.setting(0.0, "What it does.", defines_run=True)
    """


def main(arguments: Sequence[str] | None = None) -> None:
    with config.plain_errors():
        settings = config.read_settings(Settings, arguments, quick_start=ROOT / "recipes" / "quickstart.yaml")
        if settings.preview or settings.preview_file:
            data.preview(settings, model_setup.load_tokenizer(settings))
            return
        if settings.loss_of:  # for `zeroloop evaluate`
            rows, held_out = data.load(settings, model_setup.load_tokenizer(settings))
            compute.write_losses(settings, held_out or rows, summed_loss)
            return
        with Run(settings, ROOT) as run:
            train(run, settings)


def train(run: Run, settings: Settings) -> None:
    # `on_each_node` and `together` just call the function, and end every rank if it finds a mistake on any.
    tokenizer = run.on_each_node(model_setup.load_tokenizer, settings)
    rows, held_out = run.on_each_node(data.load, settings, tokenizer)
    run.open(rows, held_out)  # takes output_dir, and settles the global batch and the number of steps
    if run.finished:
        return

    model = run.together(model_setup.build_model, run, rows, held_out)
    optimizer = model_setup.build_optimizer(model, settings)
    model = compute.Model(model, optimizer, run)  # called with a batch, it returns log-probabilities
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=run.ds_config)
    compute.prepare(engine, run, rows, held_out)  # fits the micro-batch to the memory, and tries the heaviest
    done = checkpoint.load(engine, run)  # also restores `run.state`, a dict for whatever you need after a resume

    steps = dry_run(engine, rows, run) if settings.dry_run else data.steps(rows, run, after=done)
    for step, batches, count in run.timed(steps, engine):
        set_learning_rate(optimizer, step, run)
        loss = torch.zeros((), device=run.device)
        for index, batch in enumerate(batches):
            reseed(settings.seed, step, run.rank, index)
            # `count` is the step's trained tokens on all ranks, so no split of the rows can change the loss.
            # `batch.weight` is 1, or 0 for the filler that keeps a rank without rows in step with the others.
            part = batch.weight * summed_loss(engine(batch), batch) / count
            engine.backward(part * run.ranks, scale_wrt_gas=False)  # DeepSpeed averages over ranks
            loss += part.detach()
        engine.step()

        run.log(step, loss, engine, batches)  # add metrics as keywords; like the loss, they are summed over ranks
        due = run.agree(step)  # all ranks decide alike on the clock and on signals
        if due.evaluate and held_out:
            run.log_evaluation(step, evaluate(engine, held_out, run))
        if due.save:
            checkpoint.save(engine, run, step)
        if due.stop:
            return

    checkpoint.save_final(engine, run, tokenizer)
    compute.show_answers(run, tokenizer, held_out)


def summed_loss(output: Output, batch: Batch) -> Tensor:
    """The micro-batch's loss, summed over its trained tokens. Edit it freely: no graph ever captures it."""
    return -output.log_probs.sum() + output.router_loss


@torch.no_grad()
def evaluate(engine: deepspeed.DeepSpeedEngine, rows: Rows, run: Run) -> float:
    """The mean loss of a trained token, over all the held-out rows."""
    engine.eval()
    batches, count = data.evaluation(rows, run)
    loss = torch.zeros((), device=run.device)
    for batch in batches:
        loss += batch.weight * summed_loss(engine(batch), batch) / count
    engine.train()
    torch.distributed.all_reduce(loss)
    return loss.item()


def set_learning_rate(optimizer: torch.optim.Optimizer, step: int, run: Run) -> None:
    """Steps count from 1. The rate depends on the step alone, so a resume has no scheduler to restore."""
    settings, done = run.settings, step - 1
    warmup = settings.warmup_steps or math.ceil(settings.warmup_ratio * run.total_steps)
    progress = (done - warmup) / max(1, run.total_steps - warmup)
    if run.scheduler:  # from the DeepSpeed config
        share = run.scheduler.share(step)
    elif done < warmup:
        share = done / warmup
    elif settings.lr_scheduler_type == "cosine":
        share = (1 + math.cos(math.pi * progress)) / 2
    elif settings.lr_scheduler_type == "linear":
        share = 1 - progress
    else:
        share = 1.0
    for group in optimizer.param_groups:
        group["lr"] = share * settings.learning_rate * group.get("lr_scale", 1.0)


def reseed(*key: int) -> None:
    """Make dropout depend on the key alone, so a resume has no random state to restore."""
    seed = random.Random(str(key)).getrandbits(63)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would visit every kind of device, slowly
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def dry_run(engine: deepspeed.DeepSpeedEngine, rows: Rows, run: Run) -> Iterator[tuple[int, list[Batch], int]]:
    """The heaviest step, which the loop saves; a load; and that step again, now beside the optimizer's state."""

    def weight(step: int) -> tuple[int, int]:
        lengths = rows.lengths[data.rows_of_step(step, len(rows), run.settings.global_batch_size, run.settings.seed)]
        return lengths.max(), lengths.sum()

    heaviest = max(range(1, min(run.total_steps, run.steps_per_epoch) + 1), key=weight)
    step = next(data.steps(rows, run, after=heaviest - 1))
    yield step
    checkpoint.load(engine, run)
    yield step


if __name__ == "__main__":
    main()
