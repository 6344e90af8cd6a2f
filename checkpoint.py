"""Save, verify, find the newest good checkpoint, load and prune; and write final/.

A checkpoint-N folder holds:

    DeepSpeed's optimizer files  each rank's shard of the trained master weights and of Adam's state
    DeepSpeed's model file       `run.state`, fp16's loss scale, trained buffers, and any frozen part of an adapter
    manifest.json                each file's checksum, where each parameter lies in the shards, which run this is,
                                 and where its log stands
    README.md                    how to open it

`run.state` is a dict for values of your own that must survive a resume. Rank 0's is saved, and restored on all ranks.

A checkpoint holds no frozen base weights, 16-bit working weights, tokenizer, scheduler, data position or random state.
Those follow from the base model, the master weights and the step's number. `zeroloop export` turns it into a folder
that `from_pretrained` opens.

Every rank calls `save`, `load` and `save_final`.
"""

from pathlib import Path
from typing import Any

from deepspeed import DeepSpeedEngine
from torch import Tensor

from zeroloop.checkpointing.manifest import Manifest
from zeroloop.checkpointing.saved import SavedCheckpoint, checkpoints_on_any_node, local_checkpoints
from zeroloop.checkpointing.sealing import seal
from zeroloop.checkpointing.shards import Shards
from zeroloop.checkpointing.verification import verify
from zeroloop.config import UserError, notice, print_rank0
from zeroloop.ds_internals.checkpoint_writes import wrap_checkpoint_writes
from zeroloop.model.loading import HFModel, Tokenizer
from zeroloop.model.publishing import complete_final
from zeroloop.model.saving import save_pretrained
from zeroloop.run.model_card import model_card
from zeroloop.run.training_run import TrainingRun

UNSCHEDULED_KEPT = 2  # checkpoints saved by the clock or at a stop, which save_total_limit does not count


def shards_of(engine: DeepSpeedEngine, run: TrainingRun) -> Shards:
    """This rank's master weights and optimizer state, addressed by the Transformers model's parameter names."""
    return Shards(engine, engine.module.model, engine.module.flat_views, run.dist)


def save(engine: DeepSpeedEngine, run: TrainingRun, step: int) -> None:
    shards = shards_of(engine, run)
    # DeepSpeed writes in place and never calls fsync, so it gets a hidden folder, which is renamed once it is complete.
    with run.saving(f"checkpoint-{step}") as draft:
        with (
            shards.zero.without_working_weights(),  # the 16-bit weights can be made again from the master weights
            wrap_checkpoint_writes(engine, run.folder.retrying),  # on a full disk, a write waits a while for space
        ):
            engine.save_checkpoint(
                str(draft.parent),
                tag=draft.name,
                client_state={"run_state": run.state, "extras": shards.extra_state()},
                save_latest=False,  # a resume takes the newest checkpoint that verifies, not one that a file names
                exclude_frozen_parameters=True,  # a LoRA checkpoint would otherwise hold the whole base model
            )
        # Checksums the files, copies them to nodes that share no disk, and writes manifest.json.
        seal(draft, shards, run.folder, run.manifest_fields(step, shards))
    # Pruning comes last. While steps are being skipped as non-finite, the older checkpoints may be the only good ones.
    if not run.metrics.skipped.consecutive:
        run.folder.on_writers(prune, run)


def load(engine: DeepSpeedEngine, run: TrainingRun) -> Manifest | None:
    """Load the newest good checkpoint into the engine and `run.state`. Returns its manifest, or None.

    Newer checkpoints that are damaged are renamed, and a file that one node has lost is copied from another.
    """
    shards = shards_of(engine, run)
    checkpoint = find_newest_good(shards, run)
    if checkpoint is None:
        return None
    run.state.update(restore(engine, shards, checkpoint))
    if shards.has_layout_of(checkpoint.manifest):
        print_rank0(f"Resuming from {checkpoint.path}.")
    else:
        print_rank0(f"Resuming from {checkpoint.path}, saved in another layout.")
    return checkpoint.manifest


def restore(engine: DeepSpeedEngine, shards: Shards, checkpoint: SavedCheckpoint) -> dict[str, Any]:
    """Put a verified checkpoint into the engine. Returns the `run.state` that was saved with it."""
    if shards.has_layout_of(checkpoint.manifest):
        # DeepSpeed sees only the files that were verified, and the current weight decay and clipping are kept.
        with checkpoint.verified_files() as folder, shards.zero.keeping_hyperparameters():
            # Not strict, since the checkpoint has no working weights.
            engine.load_checkpoint(str(folder.parent), tag=folder.name, load_module_strict=False)
    else:
        # DeepSpeed cannot load into another world size, stage, offload or precision, so each rank copies its pieces.
        shards.load_by_name(checkpoint.index)
    client_state = checkpoint.client_state(shards.dist.device)
    shards.load_extra_state(client_state["extras"])
    shards.zero.refresh_working_weights()
    return client_state["run_state"]


def find_newest_good(shards: Shards, run: TrainingRun) -> SavedCheckpoint | None:
    """Returns None if the run has no checkpoint. Raises if it has some and all are damaged."""
    # `run.source` is the checkpoint that resume_from_checkpoint names, until the run has gone on from it.
    candidates = [SavedCheckpoint(run.source)] if run.source else checkpoints_on_any_node(run.folder)
    faults: dict[SavedCheckpoint, str] = {}
    for candidate in reversed(candidates):
        # Checks every file's checksum, and that the checkpoint is this run's.
        fault = verify(candidate, shards, run.folder, run.why_not_resume_from)
        if fault:
            faults[candidate] = fault
            continue
        for damaged, fault in faults.items():
            notice(f"Passing over {damaged.path}, and keeping it under another name: {fault}.")
            run.folder.on_writers(damaged.set_aside)
        return candidate

    if faults:
        listing = "".join(f"\n  {damaged.path}: {fault}" for damaged, fault in faults.items())
        raise UserError(
            f"No checkpoint verifies, and all are left as they are:{listing}\n"
            "Copy those files from the node that wrote them or from a backup, or begin again with --start_over."
        )
    return None


def prune(run: TrainingRun) -> None:
    """Delete the oldest checkpoints. The best and the newest usable one stay, and any that is damaged or foreign."""
    own = [
        checkpoint
        for checkpoint in local_checkpoints(run.folder.path)
        if checkpoint.manifest and not run.differences_from(checkpoint.manifest)
    ]
    usable_steps = [checkpoint.manifest["step"] for checkpoint in own if checkpoint.manifest.get("usable", True)]
    kept_steps = {run.final_step, *usable_steps[-1:]}
    for saved_by, limit in {"step": run.settings.save_total_limit, "clock": UNSCHEDULED_KEPT}.items():
        if not limit:
            continue
        oldest_first = [checkpoint for checkpoint in own if checkpoint.manifest["saved_by"] == saved_by]
        for checkpoint in oldest_first[:-limit]:
            if checkpoint.manifest["step"] not in kept_steps:
                checkpoint.delete()


def save_final(engine: DeepSpeedEngine, run: TrainingRun, tokenizer: Tokenizer) -> None:
    """Write final/, which plain `from_pretrained` opens, and mark the run as finished. A diverged run gets none."""
    shards = shards_of(engine, run)
    if run.should_save_last_step(shards):  # final/ has no optimizer state, which extending the run needs
        save(engine, run, run.step)
    if run.best and run.best["step"] != run.step:  # under load_best_model_at_end
        load_best(engine, run, run.best["step"], run.best["loss"])
    run.check_usable(shards)  # raises if the weights or eval_loss are not finite, or too many steps were skipped
    if not run.settings.save_nothing:
        is_adapter = run.settings.finetuning_type == "lora"
        # An adapter is small, so it is saved from the fp32 master weights. A whole model is saved as it ran.
        gather = shards.gather_master_weights if is_adapter else shards.gather_working_weights
        with run.saving("final") as draft:
            weights = gather(keep=run.folder.is_writer)  # one rank for each disk gets them, and writes
            run.folder.fill(draft, write_model, engine.module.model, weights, tokenizer, run)
        print_rank0(f"Saved the {'adapter' if is_adapter else 'model'} in {run.folder.path / 'final'}.")
    run.finish()


def write_model(
    folder: Path, model: HFModel, weights: dict[str, Tensor], tokenizer: Tokenizer, run: TrainingRun
) -> None:
    """Write the files of final/. On a full disk, it is called again once there is space."""
    save_pretrained(model, dict(weights), folder)  # a copy, since Transformers empties the dict
    tokenizer.save_pretrained(folder)
    card = model_card(run.settings, run.schedule, run.step, run.final_step)
    (folder / "README.md").write_text(card, encoding="utf-8")
    # Writes the end-of-turn token where other programs look for it, and adds what else they need.
    complete_final(folder, model, tokenizer, run.settings, run.record)


def load_best(engine: DeepSpeedEngine, run: TrainingRun, step: int, eval_loss: float) -> None:
    """For load_best_model_at_end: go back to the checkpoint with the lowest eval_loss."""
    shards = shards_of(engine, run)
    best = SavedCheckpoint(run.folder.path / f"checkpoint-{step}")
    if fault := verify(best, shards, run.folder, run.why_not_resume_from):
        raise UserError(
            f"{best.path} is the best checkpoint, but {fault}. Restore it and start again, "
            "or finish with the last step's weights by --load_best_model_at_end false."
        )
    restore(engine, shards, best)
    print_rank0(f"The lowest eval_loss was {eval_loss:.4f}, so final/ gets the weights of step {step}.")
