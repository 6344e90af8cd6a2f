"""Extending a run, starting over, what a resume verifies, and the list of runs."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from support.harness import conversations, final_weights, logged, run_train, write_rows
from support.runs import ROWS, Job, assert_identical, contents, patch, resume_arguments, stop_at

import data
from zeroloop import config
from zeroloop.checkpointing.manifest import read_manifest, with_checksum, write_manifest
from zeroloop.dataset.images import DamagedImage
from zeroloop.run import folder, identity, inputs
from zeroloop.run.refusals import Refusal
from zeroloop.run.released_adapters import recorded_value
from zeroloop.run.start_over import move_everything_aside
from zeroloop.tools import cli


@pytest.fixture(scope="module")
def runs(tmp_path_factory, models):
    """One epoch of three steps: stopped after the second, and finished. Each has its own copy of the model."""
    jobs = []
    for hooks in ([stop_at(2)], []):
        place = tmp_path_factory.mktemp("run")
        shutil.copytree(models(num_hidden_layers=1), place / "model")
        write_rows(place / "held.jsonl", conversations(2, seed=1))
        job = Job(place, "model", max_steps=None, num_train_epochs=1, eval_dataset="held.jsonl", deepspeed="zero1.json")
        job.settings["dataset"] = "rows.jsonl"
        job.run(*hooks)
        jobs.append(job)
    return jobs


def copy_of(job, place):
    job = job.copy(place)
    job.settings["dataset"] = "rows.jsonl"
    return job


@pytest.fixture
def stopped(runs, tmp_path):
    return copy_of(runs[0], tmp_path / "stopped")


@pytest.fixture
def finished(runs, tmp_path):
    return copy_of(runs[1], tmp_path / "finished")


def run_the_command_in(error, job):
    python, script, *arguments = shlex.split(error.splitlines()[1])
    assert python == "python" and Path(script).name == "train.py"
    return run_train(job.folder, arguments=arguments).succeeded().output


# Extending


def test_the_refusal_s_command_extends_a_finished_run(finished):
    assert finished.checkpoints() == [3]
    assert "zeroloop export CHECKPOINT" in (finished.out / "checkpoint-3/README.md").read_text()
    before = logged(finished.out)
    error = finished.refused(num_train_epochs=2, eval_dataset=None)
    assert "--eval_dataset none --num_train_epochs 2 --resume_from_checkpoint out/checkpoint-3" in error
    assert "--start_over" in error
    # A cosine is at a quarter of its peak after two of three steps, and at half after three of six.
    assert "learning rate jumps from 5.00e-05 at step 3 to 1.00e-04" in run_the_command_in(error, finished)
    assert logged(finished.out)[:3] == before and len(logged(finished.out)) == 6
    seen = logged(finished.out, "num_input_tokens_seen")
    assert seen[5] == 2 * seen[2]
    assert final_weights(finished.out / "previous-1") and folder.is_finished(finished.out)


def test_going_on_from_before_the_decay_gives_the_longer_run(tmp_path, models):
    settings = {"lr_scheduler_type": "warmup_stable_decay", "lr_scheduler_kwargs": '{"num_decay_steps": 2}'}
    extended, longer = (Job(tmp_path / name, models(num_hidden_layers=1), **settings) for name in ("a", "b"))
    longer.run(max_steps=6)
    extended.run(max_steps=4, save_steps=2)
    assert "jumps" not in extended.run(max_steps=6, resume_from_checkpoint="out/checkpoint-2")
    assert_identical(extended.out, longer.out)


@pytest.mark.slow
def test_at_a_constant_rate_an_extended_run_is_the_longer_one(tmp_path, models):
    settings = {"lr_scheduler_type": "constant", "ranks": 2, "stage": 3, "lora_dropout": 0.1}
    extended, longer = (Job(tmp_path / name, models(num_hidden_layers=1), **settings) for name in ("a", "b"))
    longer.run(max_steps=4)
    extended.run(max_steps=2)
    assert "jumps" not in extended.run(max_steps=4, resume_from_checkpoint="out/checkpoint-2")
    assert_identical(extended.out, longer.out)


# Starting over


def test_start_over_moves_everything_aside_once(stopped, finished):
    (stopped.out / "notes.txt").write_text("mine")
    before = contents(stopped.out)
    assert "out/previous-1" in stopped.run(stop_at(1), start_over=True)
    assert contents(stopped.out / "previous-1") == {name: v for name, v in before.items() if name != Path(".lock")}
    assert stopped.checkpoints() == [1]
    assert '"start_over"' not in (stopped.out / "run.json").read_text()
    assert "start_over" not in yaml.safe_load((stopped.out / "recipe.yaml").read_text())

    (stopped.out / "recipe.yaml").write_text("")
    output = run_train(stopped.folder, arguments=resume_arguments(Path("out"))).succeeded().output
    assert "restored from run.json" in output and "Resuming from out/checkpoint-1" in output
    assert_identical(stopped.out, finished.out)


def test_start_over_leaves_what_the_run_reads(tmp_path, monkeypatch):
    for name in ("out/data/a.jsonl", "out/b.jsonl", "out/final/config.json", "out/previous-1/run.json", "out/x.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    out = Path("out")
    with pytest.raises(config.UserError, match="would move out/final, which is this run's model_name_or_path"):
        move_everything_aside(out, config.Settings(model_name_or_path="out/final"), tmp_path)
    previous = move_everything_aside(out, config.Settings(dataset=("out/data/a.jsonl", "out/*.jsonl")), tmp_path)
    assert previous == out / "previous-2" and sorted(os.listdir(previous)) == ["final", "x.txt"]

    (out / "checkpoint-5").mkdir()
    assert os.listdir(move_everything_aside(out, config.Settings(), root=tmp_path / "out")) == ["checkpoint-5"]
    assert move_everything_aside(out, config.Settings(), root=tmp_path / "out") is None


@pytest.mark.parametrize("variable", ["TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"])
def test_a_restart_does_not_start_over_though_only_another_node_counted_it(tmp_path, models, variable):
    def counted_on_rank_1(count):
        return lambda rank: os.environ.update({variable: str(count * rank)})

    job = Job(tmp_path, models(), max_steps=3, ranks=2, start_over=True)
    job.run(stop_at(1), counted_on_rank_1(0))
    assert "--start_over does not apply again" in job.run(stop_at(2), counted_on_rank_1(1))
    assert logged(job.out, "current_steps") == [1, 2]
    assert not list(job.out.glob("previous-*"))

    job.run(stop_at(1), counted_on_rank_1(0))
    assert logged(job.out / "previous-1", "current_steps") == [1, 2]


# What a resume verifies


def test_redrawn_rows_of_the_base_model_are_refused(stopped):
    settings = config.Settings(model_name_or_path=str(stopped.folder / "model"))
    sampled = identity.model_fingerprint(settings)
    weights = load_file(stopped.folder / "model/model.safetensors")
    weights["model.embed_tokens.weight"][256:258] = torch.randn(2, 32)
    save_file(weights, stopped.folder / "model/model.safetensors")
    assert identity.model_fingerprint(settings) == sampled  # so only the whole checksum can tell
    error = stopped.refused()
    assert "What differs: the model's config or weights. Since its last start, model has changed." in error
    assert "put that back as it was" in error and "--resume_from_checkpoint" not in error
    assert "another model" in stopped.refused(resume_from_checkpoint="out/checkpoint-2", output_dir="other")


def test_the_weights_are_read_once_until_they_change(tmp_path, models, monkeypatch):
    model = shutil.copytree(models(), tmp_path / "model")
    settings = config.Settings(model_name_or_path=str(model), token_cache_dir=str(tmp_path / "cache"))
    first = inputs.model_checksum(settings)
    with monkeypatch.context() as without_reading:
        without_reading.setattr(inputs, "range_digest", None)
        assert inputs.model_checksum(settings) == first

    (entry,) = (tmp_path / "cache/checksums").iterdir()
    entry.write_text(entry.read_text().replace("lm_head", "lm_hand"))
    assert inputs.model_checksum(settings) == first

    file = model / "model.safetensors"
    stat = file.stat()
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert inputs.model_checksum(settings) != first


def test_edited_code_other_held_out_rows_and_a_lost_gpu_are_reported(stopped, tmp_path):
    package = shutil.copytree(inputs.PACKAGE, tmp_path / "zeroloop", ignore=shutil.ignore_patterns("__pycache__"))
    with (package / "model/head.py").open("a") as file:
        file.write("# edited\n")
    write_rows(stopped.folder / "held.jsonl", conversations(2, seed=2))
    error = stopped.refused(early_stopping_steps=3)
    assert "the held-out rows, whose loss decides" in error and "held.jsonl has changed" in error
    record = stopped.read("run.json") | {"hardware": ["NVIDIA H100, 80 GiB"]}
    (stopped.out / "run.json").write_text(json.dumps(record))
    output = stopped.run(lambda _: setattr(inputs, "PACKAGE", package))
    assert "continues with an edited zeroloop/model/head.py, other held-out rows in held.jsonl" in output
    assert "no GPU (it trained on NVIDIA H100, 80 GiB)" in output


@pytest.mark.parametrize(
    "name", ["my_loss.py", "ds_configs/zero2.json", "model/modeling_mine.py", "model/preprocessor_config.json"]
)
def test_an_edit_to_any_file_that_shapes_the_run_is_recorded(tmp_path, monkeypatch, name):
    file = tmp_path / name
    file.parent.mkdir(exist_ok=True)
    file.write_text("{}")
    monkeypatch.setitem(sys.modules, "my_loss", SimpleNamespace(__file__=str(tmp_path / "my_loss.py")))
    settings = config.Settings(model_name_or_path=str(tmp_path / "model"))
    before = inputs.code_checksums(tmp_path, settings)
    file.write_text("{ }")
    ((edited, _),) = inputs.code_checksums(tmp_path, settings).items() - before.items()
    assert file.name in edited


def test_the_weights_checksum_is_that_of_the_revision(models, monkeypatch):
    folders = {"v1": models(), "v2": models(num_hidden_layers=1)}
    monkeypatch.setattr(identity, "weight_files", lambda _, revision: [folders[revision] / "model.safetensors"])
    first, second = (inputs.model_checksum(config.Settings(model_revision=revision)) for revision in folders)
    assert first != second


@pytest.mark.parametrize(
    ("now", "changes", "words"),
    [
        ({"root_files": {"data.py": "edited"}}, ["dataset"], "data.py has changed. To continue it, put that back"),
        ({}, ["dataset"], "or the model's tokenizer has changed. To continue it, put that back"),
        ({}, ["dataset", "cutoff_len"], "To continue it, give its settings again"),
        ({"data_files": {"dataset": {"rows.jsonl": "1", "b.csv": "2"}}}, ["dataset"], "b.csv was added"),
    ],
)
def test_a_refusal_names_what_has_changed_under_the_same_settings(runs, now, changes, words):
    saved = runs[0].read("run.json") | {"data_files": {"dataset": {"rows.jsonl": "1"}}}
    refusal = Refusal(Path("out"), saved, saved | now, False, {name: name for name in changes}, None, "python train.py")
    assert words in refusal.message()


def test_a_run_without_a_checkpoint_is_extended_from_final(runs):
    saved = runs[1].read("run.json")
    refusal = Refusal(Path("out"), saved, saved, True, {"max_steps": "max_steps"}, None, "python train.py")
    assert "give --adapter_name_or_path out/final and another --output_dir" in refusal.message()


def test_a_checkpoint_says_how_its_run_chose_its_adapters(stopped, tmp_path):
    """It has been copied out of its run's folder. Release 0.1.0 wrote no such key, and left the choice to PEFT."""
    copied = shutil.copytree(stopped.out / "checkpoint-2", tmp_path / "checkpoint-2")
    settings = config.Settings(resume_from_checkpoint=str(copied))
    assert recorded_value(settings) is False
    content = read_manifest(copied)
    del content["checksum"], content["peft_lora_targets"]
    write_manifest(copied, with_checksum(content))
    assert recorded_value(settings) is True
    assert recorded_value(config.Settings(output_dir=str(tmp_path))) is True
    assert recorded_value(config.Settings(output_dir=str(tmp_path), start_over=True)) is None


def test_a_changed_data_file_is_named_with_both_fixes(stopped):
    write_rows(stopped.folder / "rows.jsonl", ROWS + conversations(1, seed=3))
    error = stopped.refused()
    assert "rows.jsonl has changed. To continue it, put that back as it was." in error
    assert "Resuming from out/checkpoint-2" in run_the_command_in(error, stopped)


@pytest.mark.parametrize(
    "damaged",
    [b"", b"\0" * 200, b"\xff\xfe", b"# nothing\n", b"dataset: [", b"[" * 5000, 40, None],
    ids=lambda value: repr(value)[:12],
)
def test_a_damaged_recipe_comes_back_from_the_record(stopped, damaged):
    recipe = stopped.out / "recipe.yaml"
    original = recipe.read_text()
    recipe.unlink()
    if damaged is not None:
        recipe.write_bytes(original.encode()[:damaged] if isinstance(damaged, int) else damaged)
    folder.check_holds_a_run(stopped.out)
    folder.restore_recipe(recipe)
    assert recipe.read_text() == original
    assert (stopped.out / "replaced-recipe.yaml-1").exists() == bool(damaged)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_edited_recipe_stays(stopped, encoding):
    recipe = stopped.out / "recipe.yaml"
    edited = recipe.read_text() + "save_steps: 7\n"
    recipe.write_text(edited, encoding, newline="\r\n")
    folder.restore_recipe(recipe)
    assert folder.saved_recipe(stopped.out) == edited == recipe.read_text(encoding)


def test_a_later_setting_enters_the_identity_only_with_another_value(models):
    def identify(**values):
        return identity.identify(config.Settings(model_name_or_path=str(models()), **values), "rows")

    assert set(identify()) == {*identity.FIRST_KEYS, "dataset", "deepspeed"}
    other = identify(lr_scheduler_kwargs={"num_cycles": 1})
    for saved, current in ((identify(), other), (other, identify())):
        assert list(identity.differences(saved, current, config.Settings())) == ["lr_scheduler_kwargs"]


def test_the_save_before_a_damaged_image_prunes_no_scheduled_one(tmp_path, models):
    def damaged_at_step_4(steps, dataset, run, *arguments):
        def failing():
            for step in steps(dataset, run, *arguments):
                if step.number == 4:
                    raise DamagedImage("An image is damaged.")
                yield step

        return run.stop_before_damaged_image(failing())

    job = Job(tmp_path, models(num_hidden_layers=1), save_steps=2, save_total_limit=1)
    assert "Step 3 is saved" in job.refused(patch(data, "steps", damaged_at_step_4))
    assert job.checkpoints() == [2, 3]


# zeroloop runs


def test_runs_lists_states_losses_and_what_differs(stopped, finished, tmp_path, monkeypatch, capsys):
    killed = shutil.copytree(stopped.out, tmp_path / "sweep/killed\x1b[2J")
    record = stopped.read("run.json")
    record["asked"]["learning_rate"] = 0.01
    record["identity"]["dataset"] = "0" * 64
    (killed / "run.json").write_text(json.dumps(record))
    (killed / "status.json").write_text("")
    (tmp_path / "sweep/loop").symlink_to(tmp_path)
    monkeypatch.chdir(tmp_path)

    cli.main(["runs", "."])
    losses = [f"{loss:.4f}" for loss in logged(finished.out)]
    eval_loss = f"{logged(finished.out, 'eval_loss')[0]:.4f}"
    tokens = finished.read("run.json")["identity"]["dataset"][:8]
    assert [line.split() for line in capsys.readouterr().out.splitlines()] == [
        ["run", "state", "step", "loss", "eval_loss", "lowest", "learning_rate", "tokens"],
        ["finished/out", "finished", "3/3", losses[2], eval_loss, eval_loss, "0.0002", tokens],
        ["stopped/out", "stopped", "2/3", losses[1], "-", "-", "0.0002", tokens],
        ['"sweep/killed\\u001b[2J"', "interrupted", "2/3", losses[1], "-", "-", "0.01", "00000000"],
    ]
    with pytest.raises(SystemExit, match="2"):
        cli.main(["runs", "absent"])
