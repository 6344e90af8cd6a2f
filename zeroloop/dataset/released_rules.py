"""A run that release 0.1.0 began keeps its tokens.

That release read none of a row's template arguments or token ids, and no mark on a message but its weight. It accepted
an answer of which the template drops a part, and trained on the copies of held-out rows in a file that was named twice.
readers/released.py has how it read files. `released_rules` turns all that back on, but only where it gives the very
tokens that the run has recorded, and today's rules do not.
"""

from collections.abc import Callable
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

from zeroloop.checkpointing.atomic import read_json
from zeroloop.checkpointing.manifest import checkpoint_steps, read_manifest
from zeroloop.config import Settings, UserError, notice
from zeroloop.config.messages import record_notices
from zeroloop.dataset.sampling import split
from zeroloop.dataset.store import TokenizedDataset


def tokenize_as_the_run_began(
    tokenize: Callable[[bool], TokenizedDataset], settings: Settings, is_eval: bool
) -> TokenizedDataset:
    """`tokenize(released_rules)`, under the rules of the run that these settings continue. A new run gets today's."""
    recorded = recorded_fingerprints(settings, is_eval)
    if not recorded:
        return tokenize(False)

    def is_recorded(dataset: TokenizedDataset) -> bool:
        used_rows = dataset if is_eval else split(dataset, settings)[0]
        return used_rows.fingerprint in recorded

    for released_rules in (False, True):
        try:
            with redirect_stdout(StringIO()), record_notices() as notices:  # only those of the rules that fit are true
                dataset = tokenize(released_rules)
            if not is_recorded(dataset):
                continue
        except UserError:
            continue
        for text in notices:
            notice(text)
        if released_rules:
            notice(
                f"This run keeps the {'held-out' if is_eval else 'training'} tokens with which zeroloop 0.1.0 began "
                "it. A new run would read these rows differently."
            )
        return dataset
    return tokenize(False)  # the data has changed since, or it has an error, which this raises


def recorded_fingerprints(settings: Settings, is_eval: bool) -> set[str]:
    """The fingerprints of the rows of those runs that this start may continue, and that 0.1.0 may have begun."""
    fingerprints = set()
    for folder, checkpoints in earlier_runs(settings):
        record = read_json(folder / "run.json") or {}
        if not record.get("released_rules", True):  # 0.1.0 did not write this key
            continue
        if is_eval:
            fingerprints.add(record.get("held_out"))
        else:  # run.json may be lost, and a checkpoint may have been copied out of its folder
            for saved in (record, *map(read_manifest, checkpoints)):
                fingerprints.add((saved or {}).get("identity", {}).get("dataset"))
    return {fingerprint for fingerprint in fingerprints if fingerprint}


def earlier_runs(settings: Settings) -> list[tuple[Path, list[Path]]]:
    """The folder and the checkpoints of each run that this start may continue or evaluate."""
    runs = []
    for name in (settings.resume_from_checkpoint, settings.loss_of):
        if name and Path(name).expanduser().is_dir():
            path = Path(name).expanduser()
            runs.append((path.parent, [path]))

    if settings.output_dir and not getattr(settings, "start_over", False):
        folder = Path(settings.output_dir).expanduser()
        checkpoints = [folder / f"checkpoint-{step}" for step in checkpoint_steps(folder)]
        is_finished = (folder / "final").is_dir()
        may_be_replaced = is_finished and settings.overwrite_output_dir
        if (checkpoints or is_finished) and not may_be_replaced:
            runs.append((folder, checkpoints))
    return runs
