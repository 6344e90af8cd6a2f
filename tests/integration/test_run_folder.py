"""Starting again where a run already lies."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.harness import ROOT, conversations, final_weights, fork, logged, run_train, write_rows
from support.runs import STEPS, Job, assert_identical, at_step, contents, die, resume_arguments, stop_at
from transformers import AutoModelForCausalLM

import train
from zeroloop import config
from zeroloop.run import folder, identity


@pytest.fixture(scope="module")
def runs(tmp_path_factory, models):
    """One job stopped at step 4, and the same finished. Its four rows a step are given per device."""
    settings = {"global_batch_size": None, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    stopped, finished = (Job(tmp_path_factory.mktemp("run"), models(), save_steps=2, **settings) for _ in range(2))
    stopped.settings["dataset"] = "rows.jsonl"
    stopped.run(stop_at(4))
    finished.run()
    return stopped, finished


@pytest.fixture
def stopped(runs, tmp_path):
    return runs[0].copy(tmp_path / "stopped")


@pytest.fixture
def finished(runs, tmp_path):
    return runs[1].copy(tmp_path / "finished")


def edited_root(place):
    """A hook that points train.py at a copy of the root files, of which one is edited."""
    for name in identity.ROOT_FILES:
        shutil.copy(ROOT / name, place)
    (place / "data.py").write_text("# edited\n" + (ROOT / "data.py").read_text())
    return lambda _: setattr(train, "ROOT", place)


def test_no_checkpoint_starts_afresh(tmp_path, models, runs):
    job = Job(tmp_path, models())
    assert job.start(at_step(3, die), learning_rate=0.1, global_batch_size=2).statuses == [-9]
    assert job.read("status.json")["state"] == "running"
    job.run()  # the lock has died with its process
    assert_identical(job.out, runs[1].out)


def test_the_same_run_continues_and_reports_what_changed(stopped, finished, tmp_path):
    moved = shutil.copytree(stopped.model, tmp_path / "the same model")
    output = stopped.run(edited_root(tmp_path), save_steps=3, model_name_or_path=moved)
    assert "continues with an edited data.py, " in output and "save_steps 3 (was 2)." in output
    assert_identical(stopped.out, finished.out)
    assert (stopped.out / "code/data.py").read_text().startswith("# edited")
    assert (stopped.out / "code-1/data.py").read_text() == (ROOT / "data.py").read_text()
    assert stopped.read("run.json")["packages"]["torch"].startswith(torch.__version__.split("+")[0])


def test_the_same_finished_run_says_so(finished, tmp_path):
    before = contents(finished.out)
    assert "This run is finished" in finished.run(overwrite_output_dir=True, ranks=2)
    assert finished.read("status.json")["state"] == "finished"
    assert {name for name, now in contents(finished.out).items() if before[name] != now} == {Path("status.json")}
    assert "data.py was edited" in finished.refused(edited_root(tmp_path))


def test_a_different_finished_run_is_refused_or_moved_aside(finished):
    before, changes = contents(finished.out), {"seed": 1, "gradient_accumulation_steps": 1}
    error = finished.refused(**changes)
    assert "global_batch_size (was 4, now 2); seed (was 42, now 1)" in error and "overwrite_output_dir" in error
    assert contents(finished.out) == before
    assert "previous-1" in finished.run(overwrite_output_dir=True, **changes)
    assert contents(finished.out / "previous-1") == {name: v for name, v in before.items() if name != Path(".lock")}
    assert finished.read("run.json")["settings"]["global_batch_size"] == 2
    assert logged(finished.out, "current_steps") == list(range(1, STEPS + 1))


def test_a_different_unfinished_run_is_refused(stopped, models):
    before = contents(stopped.out)
    changes = {"dataset": write_rows(stopped.folder / "rows.jsonl", conversations(10, seed=1)), "global_batch_size": 3}
    error = stopped.refused(overwrite_output_dir=True, model_name_or_path=models(rms_norm_eps=1e-3), **changes)
    assert "the model's config or weights; the training rows' tokens; global_batch_size (was 4, now 3)" in error
    assert "absent.jsonl" in stopped.refused(dataset="absent.jsonl")
    assert contents(stopped.out) == before  # its status too


def test_a_wrong_flag_leaves_no_trace_on_the_run(stopped):
    before = contents(stopped.out)
    assert "absent.json" in stopped.refused(deepspeed="absent.json")
    assert contents(stopped.out) == before


def test_another_program_s_checkpoints_are_left_alone(tmp_path, models):
    job = Job(tmp_path, models())
    (job.out / "checkpoint-500").mkdir(parents=True)
    assert "no readable run.json" in job.refused()
    assert job.checkpoints() == [500]


def test_more_ranks_keep_the_global_batch(stopped, finished):
    assert "keeps its global batch of 4 rows; the flags now imply 8" in stopped.run(ranks=2)
    assert logged(stopped.out) == pytest.approx(logged(finished.out), abs=1e-5)


def test_a_new_setting_at_its_default_is_the_same_run(stopped):
    @dataclass
    class Later(config.Settings):
        smoothing: float = config.setting(0.0, "", defines_run=True)

    def later(_):
        train.Settings = Later

    assert "smoothing (was 0.0, now 0.1)" in stopped.refused(later, smoothing=0.1)
    assert "Resuming" in stopped.run(later)


def test_a_moved_run_resumes_with_no_arguments(runs, stopped, finished, monkeypatch):
    moved = stopped.out.rename(stopped.folder / "moved, with $paces")
    record = json.loads((moved / "run.json").read_text())
    assert "precision" not in record["given"] and record["settings"]["precision"] == "fp32"
    assert isinstance(record["settings"]["micro_batch_tokens"], int)
    assert record["working_folder"] == str(runs[0].folder)
    run_train(stopped.folder, arguments=resume_arguments(moved)).succeeded()
    assert_identical(moved, finished.out)
    monkeypatch.chdir(stopped.folder)
    assert folder.latest().resolve() == moved


def test_memory_is_reused_while_about_as_much_is_free(stopped):
    record = stopped.read("run.json")
    for step, share, expected in ((5, 1.01, 1.01), (6, 1.5, 1)):
        (stopped.out / "run.json").write_text(json.dumps(record | {"memory": int(share * record["memory"])}))
        stopped.run(stop_at(step))
        assert stopped.read("run.json")["memory"] == int(expected * record["memory"])


def test_resume_from_checkpoint_goes_on_with_another_rate_and_length(finished):
    changes = {"output_dir": "longer", "max_steps": 12, "learning_rate": 0, "per_device_train_batch_size": 1}
    changes |= {"resume_from_checkpoint": "out/checkpoint-8"}
    finished.run(stop_at(10), **changes)
    weights = final_weights(finished.out)
    shutil.rmtree(finished.out)
    assert "Resuming from longer/checkpoint-10" in finished.run(**changes)  # as a supervisor restarts it
    assert logged(finished.folder / "longer", "current_steps") == [9, 10, 11, 12]
    assert logged(finished.folder / "longer", "epoch")[-1] == 4  # still four rows a step
    torch.testing.assert_close(final_weights(finished.folder / "longer"), weights, atol=0, rtol=0)


def test_resume_from_a_checkpoint_of_the_same_folder(finished):
    before, changes = logged(finished.out), {"resume_from_checkpoint": "out/checkpoint-4", "learning_rate": 0.01}
    finished.run(stop_at(6), save_total_limit=1, **changes)
    assert finished.checkpoints() == [2, 4, 6] and finished.checkpoints(finished.out / "previous-1") == [6, 8]
    assert logged(finished.out / "previous-1") == before
    assert "Resuming from out/checkpoint-6" in finished.run(**changes)
    assert logged(finished.out)[:5] == before[:5] and logged(finished.out)[5] != before[5]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"resume_from_checkpoint": "out"}, "Did you mean out/checkpoint-4?"),
        ({"lora_rank": 4}, "another model: lora_rank (was 16, now 4)"),
        ({"max_steps": 3}, "raise max_steps"),
    ],
)
def test_resume_from_an_unfit_checkpoint(stopped, changes, words):
    before = contents(stopped.out)
    assert words in stopped.refused(**{"resume_from_checkpoint": "out/checkpoint-4"} | changes)
    assert contents(stopped.out) == before


def test_two_runs_cannot_share_a_folder(stopped):
    before = contents(stopped.out)
    with folder.lock(stopped.out):
        assert "Another run is using out" in stopped.refused()
        # In another process, since the holder of a POSIX lock never sees it as taken.
        assert fork(lambda _: print(folder.is_locked(stopped.out))).succeeded().output == "True\n"
    assert not folder.is_locked(stopped.out) and contents(stopped.out) == before


def test_a_supervisor_needs_no_torch():
    code = "import sys, zeroloop.run.folder, zeroloop.run.status; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def fingerprint(model, **settings):
    return identity.model_fingerprint(config.Settings(model_name_or_path=str(model), **settings))


def test_a_model_is_known_by_its_content(tmp_path, models):
    AutoModelForCausalLM.from_pretrained(models()).save_pretrained(tmp_path / "cut", max_shard_size="50KB")
    assert len(list(tmp_path.glob("cut/*.safetensors"))) > 1
    assert fingerprint(tmp_path / "cut") == fingerprint(models())

    other = shutil.copytree(models(), tmp_path / "other")
    weights = load_file(models() / "model.safetensors")
    weights["model.layers.1.self_attn.k_proj.weight"] *= 1.001
    save_file(weights, other / "model.safetensors")
    assert fingerprint(other) != fingerprint(models())
    assert fingerprint(other, random_weights=True) == fingerprint(models(), random_weights=True)

    os.truncate(other / "model.safetensors", 50_000)
    with pytest.raises(config.UserError, match="cut short"):
        fingerprint(other)
    (other / "model.safetensors").unlink()
    with pytest.raises(config.UserError, match="no weights"):
        fingerprint(other)
    with pytest.raises(config.UserError, match="Check model_name_or_path"):
        fingerprint(tmp_path / "absent")
