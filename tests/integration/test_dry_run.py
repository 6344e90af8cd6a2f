"""--dry_run tries the heaviest step, a save and a load, and touches no run."""

import json
import os
import re

import pytest
import torch
from deepspeed import DeepSpeedEngine
from support.harness import byte_tokenizer
from support.reference import encode
from support.runs import BATCH, ROWS, Job, contents, patch, stop_at, the_error

from data import rows_of_step


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(("stage", "ranks"), [(1, 1), (3, 2)])
def test_it_takes_the_step_with_the_longest_row_saves_loads_and_leaves_nothing(tmp_path, models, stage, ranks):
    job = Job(tmp_path, models(), stage=stage, ranks=ranks, report_to="tensorboard", plot_loss=True)

    def announce(original, engine, *arguments, **options):
        print("loading")
        return original(engine, *arguments, **options)

    output = job.run(patch(DeepSpeedEngine, "load_checkpoint", announce), dry_run=True)

    longest = max(range(len(ROWS)), key=lambda row: encode(byte_tokenizer(), ROWS[row])[0].numel())
    (heaviest,) = [step for step in (1, 2, 3) if longest in rows_of_step(step, len(ROWS), BATCH, 42)]
    assert re.findall(r"step (\d)/8", output) == [str(heaviest)] * 2
    assert output.count("loading") == ranks
    assert f"The dry run passed: step {heaviest}, the heaviest" in output and "a save and a load" in output
    assert names_in(tmp_path) == ["rows.jsonl", f"zero{stage}.json"]


def test_a_run_in_the_folder_is_untouched_and_a_supervisor_sees_no_run(tmp_path, models):
    job = Job(tmp_path / "job", models())
    job.run(stop_at(2))
    before, status = contents(job.folder), tmp_path / "status.json"
    job.run(lambda rank: os.environ.update(ZEROLOOP_STATUS=str(status)), dry_run=True, learning_rate=1e-3)
    assert contents(job.folder) == before
    told = json.loads(status.read_text())
    assert (told["state"], told["step"], told["total_steps"]) == ("finished", None, None)


def test_a_failure_is_reported_and_leaves_nothing(tmp_path, models):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    def too_large(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    job = Job(tmp_path, models(), dry_run=True)
    assert "No space left" in job.refused(patch(DeepSpeedEngine, "save_checkpoint", full))
    assert "micro_batch_tokens" in the_error(job.start(patch(DeepSpeedEngine, "step", too_large)), status=3)
    assert names_in(tmp_path) == ["rows.jsonl", "zero1.json"]
