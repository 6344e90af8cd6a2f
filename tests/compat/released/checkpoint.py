"""Save, verify, find the newest good checkpoint, load, prune; and write final/.

A checkpoint is DeepSpeed's own files and a manifest of their checksums and of where each parameter lies in them.
It holds master weights, optimizer state and `run.state`. The rows, the rate and dropout follow from the step number.
Every rank calls `save`, `load` and `save_final`.
"""

import shutil
from pathlib import Path
from typing import Any

from deepspeed import DeepSpeedEngine

from zeroloop.config import UserError, notice, say
from zeroloop.run import Checkpoint, Run, Shards

KEPT_BY_CLOCK = 2  # checkpoints saved by the clock or by a stop, which save_total_limit does not count


def save(engine: DeepSpeedEngine, run: Run, step: int) -> None:
    shards = Shards(engine, run)
    # DeepSpeed writes in place and never syncs, so it gets a hidden folder, which is renamed once all is on disk.
    with run.saving(f"checkpoint-{step}") as draft:
        with shards.without_frozen_weights():
            engine.save_checkpoint(
                str(draft.parent),
                tag=draft.name,
                client_state={"run_state": run.state, "extras": shards.extras()},
                save_latest=False,  # the newest that verifies counts, not the one that a file names
                exclude_frozen_parameters=True,
            )
        Checkpoint(draft).seal(shards, step)
    # Last, when every node has the new one. While steps are non-finite, the older ones may be the only good ones.
    if not run.skipped_in_a_row:
        run.in_folder(prune, run)


def load(engine: DeepSpeedEngine, run: Run) -> int:
    """Continue from the newest good checkpoint, if there is one. Returns the number of steps done."""
    shards = Shards(engine, run)
    found = newest_good(shards, run)
    if found is None:
        return run.begin()

    run.state.update(restore(engine, shards, found))
    say(f"Resuming from {found.path}{'' if found.fits(shards) else ', saved in another layout'}.")
    return run.begin(found.manifest)


def restore(engine: DeepSpeedEngine, shards: Shards, found: Checkpoint) -> dict[str, Any]:
    """Put a verified checkpoint into the engine. Returns the `run.state` that was saved with it."""
    if found.fits(shards):
        with found.verified_files() as folder, shards.keeping_hyperparameters():
            engine.load_checkpoint(str(folder.parent), tag=folder.name, load_module_strict=False)
    else:  # other ranks, stage, offload or precision: each rank copies its pieces out by parameter name
        shards.fill(found.index)
    saved = found.client_state(shards.run.device)
    shards.finish_loading(saved["extras"])
    return saved["run_state"]


def load_best(engine: DeepSpeedEngine, run: Run) -> None:
    """Go back to the weights with the lowest eval_loss."""
    shards, best = Shards(engine, run), Checkpoint(run.folder / f"checkpoint-{run.best['step']}")
    if fault := best.verify(shards):
        raise UserError(
            f"{best.path} is the best checkpoint, but {fault}. Restore it and start again, "
            "or finish with the last step's weights by --load_best_model_at_end false."
        )
    restore(engine, shards, best)
    say(f"The lowest eval_loss was {run.best['loss']:.4f}, so final/ gets the weights of step {run.best['step']}.")


def newest_good(shards: Shards, run: Run) -> Checkpoint | None:
    """The checkpoint to continue from. None means that there never was one: damage is never a fresh start."""
    candidates = [Checkpoint(run.source)] if run.source else Checkpoint.on_any_node(run)
    passed_over: dict[Checkpoint, str] = {}
    for candidate in reversed(candidates):
        if fault := candidate.verify(shards):
            passed_over[candidate] = fault
            continue
        for damaged, fault in passed_over.items():
            notice(f"Passing over {damaged.path}, and keeping it under another name: {fault}.")
            run.in_folder(damaged.set_aside)
        return candidate
    if passed_over:
        faults = "".join(f"\n  {damaged.path}: {fault}" for damaged, fault in passed_over.items())
        raise UserError(
            f"No checkpoint verifies, and all are left as they are:{faults}\n"
            "Copy those files from the node that wrote them or from a backup, or start afresh in another output_dir."
        )
    return None


def prune(run: Run) -> None:
    """Delete the oldest checkpoints. The best stays, as do a damaged manifest and one that the run went on from."""
    checkpoints = [each for each in Checkpoint.all_in(run.folder) if each.manifest and not each.differences(run)]
    for saved_by, limit in {"step": run.settings.save_total_limit, "clock": KEPT_BY_CLOCK}.items():
        alike = [each for each in checkpoints if each.manifest["saved_by"] == saved_by]
        for old in alike[:-limit] if limit else []:
            if old.manifest["step"] != run.best.get("step"):
                old.delete()


def save_final(engine: DeepSpeedEngine, run: Run, tokenizer: Any) -> None:
    """Write what `from_pretrained` opens. The run is finished once final/ exists."""
    if run.best and run.best["step"] != run.total_steps:
        load_best(engine, run)
    if not run.settings.save_nothing:
        shards, model = Shards(engine, run), engine.module.model
        adapter = run.settings.finetuning_type == "lora"

        def write(folder: Path, weights: dict[str, Any]) -> None:
            if adapter:  # PEFT would otherwise ask the Hub whether to save the frozen embeddings too
                model.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
            else:
                save_on_any_rank(model, folder, weights)
            tokenizer.save_pretrained(folder)
            (folder / "README.md").write_text(model_card(run), encoding="utf-8")
            for file in folder.glob("*.safetensors"):  # safetensors makes them readable by their owner alone
                shutil.copymode(folder / "README.md", file)

        with run.saving("final") as draft:
            run.in_folder(write, draft, shards.master_weights() if adapter else shards.working_weights())
        say(f"Saved the {'adapter' if adapter else 'model'} in {run.folder / 'final'}.")
    run.finished = True


def save_on_any_rank(model: Any, folder: Path, weights: dict[str, Any]) -> None:
    """Transformers silently writes nothing on any rank but the first, which leaves other nodes' disks without."""
    model.should_save_on_this_rank = lambda *_: True
    model.save_pretrained(folder, state_dict=weights)


def model_card(run: Run) -> str:
    settings, adapter = run.settings, run.settings.finetuning_type == "lora"
    local = Path(settings.model_name_or_path).exists()
    base = Path(settings.model_name_or_path).resolve().name if local else settings.model_name_or_path
    lines = [
        "---",
        f"library_name: {'peft' if adapter else 'transformers'}",
        *([] if local else [f"base_model: {base}"]),  # the Hub refuses a card whose base is not one of its models
        "tags: [zeroloop]",
        "---",
        "",
        f"{f'A LoRA adapter of rank {settings.lora_rank} for' if adapter else 'A full fine-tune of'} {base}.",
        "",
        f"- Data: {', '.join(Path(name).name for name in settings.dataset)}",
        f"- Steps: {run.total_steps}, of {settings.global_batch_size} rows",
        f"- Learning rate: {settings.learning_rate:g}, {settings.lr_scheduler_type}",
        f"- Precision: {settings.precision}",
    ]
    return "\n".join(lines) + "\n"
