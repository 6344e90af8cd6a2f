"""A finished run has a usable model in a whole final/. Early stopping and a full disk are other ways to its end."""

import ctypes
import errno
import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from deepspeed.accelerator import get_accelerator
from support.harness import (
    byte_tokenizer,
    conversations,
    final_weights,
    flags,
    fork,
    logged,
    write_ds_config,
    write_rows,
)
from support.reference import encode, mean_loss
from support.runs import Job, assert_identical, at_step, die, patch, stop_at
from transformers import AutoModelForCausalLM

import checkpoint
import train
from zeroloop.checkpointing import write_errors
from zeroloop.metrics.skipped_steps import SkippedSteps
from zeroloop.run import divergence, final, folder
from zeroloop.run.training_run import TrainingRun

slow = pytest.mark.slow
HELD_OUT = conversations(3, seed=5)
CLONE_NEWNS = 0x20000
CLONE_NEWUSER = 0x10000000
CANNOT_MOUNT = 77


@pytest.fixture
def job(tmp_path, models):
    return Job(tmp_path, models(num_hidden_layers=1), max_steps=4)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, models):
    job = Job(tmp_path_factory.mktemp("finished"), models(num_hidden_layers=1), max_steps=4)
    job.run()
    return job


def scripted(losses):
    return patch(
        train, "evaluate", lambda _, engine, rows, run, plan: {"loss": losses[run.step] * (run.dist.rank == 0)}
    )


def assert_diverged(job, error, cause):
    assert cause in error and not (job.out / "final").exists()
    assert job.read("status.json")["state"] == "refused"


# Divergence


def test_a_run_that_ends_in_skipped_steps_names_its_last_good_checkpoint(job):
    def blow_up_at_step_3(original, optimizer, step, run):
        original(optimizer, step, run)
        if step == 3:
            optimizer.param_groups[0]["lr"] = 1e20

    error = job.refused(patch(train, "set_learning_rate", blow_up_at_step_3), max_steps=6, save_steps=1)
    assert_diverged(job, error, "its last 3 of 6 steps were skipped")
    assert "The last good checkpoint is out/checkpoint-2." in error
    assert job.refused(max_steps=6, save_steps=1) == error  # starting it again does not make it finished


def test_a_huge_learning_rate_is_no_finished_run(job):
    error = job.refused(learning_rate=1e20, save_nothing=True)
    assert_diverged(job, error, "its last 3 of 4 steps were skipped")
    assert "No checkpoint is known to be good" in error


@pytest.mark.parametrize("layout", [{}, pytest.param({"ranks": 2, "stage": 3}, marks=slow)])
def test_weights_that_are_not_finite(job, layout):
    assert_diverged(job, job.refused(adam_epsilon=0, max_steps=1, **layout), "weights are not finite")


def test_an_eval_loss_that_is_not_finite_and_the_checkpoint_that_pruning_spares(job):
    losses = scripted({1: 2.0, 2: 1.0, 3: torch.nan, 4: torch.inf})
    error = job.refused(losses, val_size=2, eval_steps=1, save_steps=1, save_total_limit=1)
    assert_diverged(job, error, "eval_loss is not finite. The last good checkpoint is out/checkpoint-2.")
    assert job.checkpoints() == [2, 4]


def test_the_best_step_of_a_run_that_diverged_later_is_usable(job):
    output = job.run(
        scripted({1: 2.0, 2: torch.nan}), max_steps=2, val_size=2, eval_steps=1, load_best_model_at_end=True
    )
    assert "diverged after its best step" in output and "final/ gets the weights of step 1" in output


@pytest.mark.parametrize(
    ("steps", "fp16", "fault"),
    [
        ("......", False, None),
        ("..N..N", False, None),
        (".N.N.N", False, None),
        ("....NN", False, "last 2 of 6"),
        ("....oo", False, "last 2 of 6"),
        (".N", False, "last 1 of 2"),
        (".NNNN..", False, "4 of its 7"),
        ("ooooooo.o.oo", True, None),
        ("ooo", True, "all of its 3"),
        ("..........NN", True, "last 2 of 12"),
        ("..........oooooo", True, "last 6 of 16"),
        (".NNNN..", True, "4 of its 7"),
        ("ooo." * 50, True, "150 of its 200"),
    ],
)
def test_which_skips_are_a_fault(steps, fp16, fault):
    """A step is applied (.), or skipped with a finite loss (o) or with a loss that is not (N)."""
    skipped, non_finite_losses = SkippedSteps(), SkippedSteps()
    for step in steps:
        skipped.add(step == ".")
        non_finite_losses.add(step != "N")
    found = divergence.why_skips_are_a_fault(skipped, non_finite_losses, len(steps), fp16)
    assert fault in found if fault else found is None


def test_fp16_may_skip_most_of_a_short_run_while_it_finds_its_loss_scale(job):
    def allow_fp16(_):
        get_accelerator().is_fp16_supported = lambda: True

    config = write_ds_config(job.folder, 2, fp16={"enabled": True, "initial_scale_power": 24, "hysteresis": 1})
    job.run(allow_fp16, precision="fp16", deepspeed=config, max_steps=10, global_batch_size=1)
    assert 5 < logged(job.out, "skipped_steps")[-1] < 10
    assert all(weight.isfinite().all() for weight in final_weights(job.out).values())


# A damaged final/


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))


DAMAGE = {
    "it is empty": lambda folder: [path.unlink() for path in folder.iterdir()],
    "adapter_model.safetensors is missing": lambda folder: (folder / "adapter_model.safetensors").unlink(),
    "adapter_model.safetensors is damaged": lambda folder: os.truncate(folder / "adapter_model.safetensors", 3000),
    "adapter_config.json is empty": lambda folder: os.truncate(folder / "adapter_config.json", 0),
    "tokenizer.json is damaged": lambda folder: os.truncate(folder / "tokenizer.json", 100),
}


@pytest.mark.parametrize("has_listing", [True, False])
@pytest.mark.parametrize("fault", DAMAGE)
def test_a_damaged_final_is_not_finished(finished, tmp_path, fault, has_listing):
    out = shutil.copytree(finished.out, tmp_path / "out")
    if not has_listing:
        (out / "final.json").unlink()
    (out / "final/README.md").unlink()
    assert folder.is_finished(out)
    DAMAGE[fault](out / "final")
    assert final.final_fault(out) == fault and not folder.is_finished(out)


def test_a_damaged_final_is_written_again_and_kept(finished, tmp_path):
    job = finished.copy(tmp_path)
    zero_the_end(job.out / "final/adapter_model.safetensors")
    output = job.run(at_step(4, die))
    assert "adapter_model.safetensors fails its checksum" in output and "Resuming from out/checkpoint-4" in output
    assert_identical(job.out, finished.out)
    assert (job.out / "replaced-final-1/adapter_model.safetensors").read_bytes().endswith(bytes(64))


# Evaluating on start, and stopping early


def test_an_early_stop_is_exact_across_resumes_and_reports_its_step(job):
    """The loss on start is no candidate, and an equal loss is no improvement."""
    losses = scripted({0: 0.1, 1: 3.0, 2: 3.5, 3: 2.0, 4: 2.0, 5: 2.5})
    job.settings |= {"max_steps": 9, "val_size": 2, "eval_steps": 1, "early_stopping_steps": 2, "eval_on_start": True}
    job.settings["logging_steps"] = 3
    job.run(losses, stop_at(4))
    assert job.start(losses, patch(checkpoint, "model_card", die)).statuses == [-9]
    assert "Stopped early at step 5 of 9" in job.run(losses)
    assert logged(job.out, "eval_loss") == [0.1, 3.0, 3.5, 2.0, 2.0, 2.5] and job.checkpoints() == [4, 5]
    assert logged(job.out, "percentage") == [33.33, 55.56] and logged(job.out, "remaining_time")[-1] == "0:00:00"
    assert "- Steps: 5, of 4 rows; stopped early, of 9 planned\n" in (job.out / "final/README.md").read_text()
    assert "This run is finished" in job.run()
    status = job.read("status.json")
    assert (status["state"], status["step"], status["total_steps"], status["seconds_left"]) == ("finished", 5, 9, 0)


def test_both_on_two_ranks_under_zero3(job, finished):
    """The held-out loss rises from step 2 on. It is the real one on start."""

    def rising(evaluate, engine, rows, run, plan):
        return {"loss": evaluate(engine, rows, run, plan)["loss"] + run.step}

    held_out = write_rows(job.folder / "held_out.jsonl", HELD_OUT)
    settings = {"eval_dataset": held_out, "eval_steps": 1, "eval_on_start": True, "early_stopping_steps": 2}
    job.run(patch(train, "evaluate", rising), ranks=2, stage=3, load_best_model_at_end=True, **settings)
    base = AutoModelForCausalLM.from_pretrained(job.model)
    expected = mean_loss(base, [encode(byte_tokenizer(), messages) for messages in HELD_OUT]).item()
    assert logged(job.out, "current_steps")[0] == 0
    assert logged(job.out, "eval_loss")[0] == pytest.approx(expected, abs=1e-5)
    assert logged(job.out) == pytest.approx(logged(finished.out)[:3], abs=1e-5)
    assert "the weights are those of step 1" in (job.out / "final/README.md").read_text()
    assert job.read("status.json")["step"] == 3


# A full disk


def no_space(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def fail_once(original, *arguments, **options):
    """Each file's first write is cut short."""
    original(*arguments, **options)
    path = Path(arguments[1])
    if path not in fail_once.failed:
        fail_once.failed.add(path)
        os.truncate(path if path.is_file() else path / "adapter_model.safetensors", 10)
        no_space()


def test_a_run_waits_for_space_and_loses_nothing(job, finished, monkeypatch):
    def open_log_on_a_full_disk(original, path, *arguments, **options):
        file = original(path, *arguments, **options)
        if path.name == "trainer_log.jsonl" and arguments == ("a",) and len(refusals) < 3:
            refusals.append(path)
            with file:
                file.write('{"current_st')
            no_space()
        return file

    refusals = []
    fail_once.failed = set()
    monkeypatch.setattr(write_errors, "FIRST_PAUSE_SECONDS", 0.0)
    hooks = [
        patch(torch, "save", fail_once, ranks=[1]),
        patch(checkpoint, "save_pretrained", lambda save, *given: fail_once(lambda *_: save(*given), None, given[2])),
        patch(Path, "open", open_log_on_a_full_disk),
    ]
    output = job.run(*hooks, ranks=2, stage=3, save_steps=2)
    assert "No space left on device. It is tried again for 600 s." in output
    assert logged(job.out) == pytest.approx(logged(finished.out), abs=1e-5)
    torch.testing.assert_close(final_weights(job.out), final_weights(finished.out), atol=1e-5, rtol=0)
    for step in (2, 4):
        assert all(
            (job.out / f"checkpoint-{step}" / name).stat().st_size == entry["bytes"] > 10
            for name, entry in job.read(f"checkpoint-{step}/manifest.json")["files"].items()
        )


def mount_small_disk(path):
    """In namespaces of this process's own. Returns whether the system allows that."""
    libc = ctypes.CDLL(None)
    user, group = os.getuid(), os.getgid()
    try:
        if libc.unshare(CLONE_NEWUSER | CLONE_NEWNS):
            return False
        for name, text in {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items():
            Path("/proc/self", name).write_text(text)
    except (AttributeError, OSError):
        return False
    return libc.mount(b"tmpfs", bytes(path), b"tmpfs", 0, b"size=8m") == 0


def test_a_disk_that_really_fills_up_costs_no_step(job, finished):
    """It is full from step 1 to the first checkpoint, and again when final/ is due. The output goes there too."""
    disk = job.folder / "disk"
    disk.mkdir()
    waits = []

    def fill_disk(*_):
        with suppress(OSError), (disk / "ballast").open("wb", buffering=0) as ballast:
            while True:
                ballast.write(bytes(4096))

    def free_space(announce, *arguments):
        announce(*arguments)
        waits.append(arguments[1])
        (disk / "ballast").unlink()

    def fill_before_final(check_usable, *arguments):
        check_usable(*arguments)
        fill_disk()

    def send_output_to_the_full_disk(_):
        os.dup2(os.open(disk / "output", os.O_WRONLY | os.O_CREAT), 1)
        fill_disk()

    def work(rank):
        if not mount_small_disk(disk):
            sys.exit(CANNOT_MOUNT)
        write_errors.FIRST_PAUSE_SECONDS = 0.0
        at_step(1, send_output_to_the_full_disk)(rank)
        patch(write_errors, "announce_wait", free_space)(rank)
        patch(TrainingRun, "check_usable", fill_before_final)(rank)
        os.chdir(job.folder)
        settings = {"output_dir": "disk/out", "deepspeed": write_ds_config(job.folder, 1), "save_steps": 3}
        train.main(flags(**job.settings | settings))
        assert waits == [errno.ENOSPC] * 2
        shutil.copytree(disk / "out", job.out)

    outcome = fork(work)
    if outcome.statuses == [CANNOT_MOUNT]:
        pytest.skip("needs user namespaces")
    outcome.succeeded()
    assert_identical(job.out, finished.out)
    assert job.checkpoints() == [3, 4] and folder.is_finished(job.out)


def test_when_no_space_comes_the_message_says_what_is_lost(job, monkeypatch):
    monkeypatch.setattr(write_errors, "FULL_DISK_WAIT_SECONDS", 0.1)
    error = job.refused(patch(torch, "save", no_space), save_steps=2)
    assert "No space left on device. It holds no checkpoint, so any steps so far are lost." in error


def test_a_stop_ends_the_wait(tmp_path):
    stops = iter([False, False])
    with pytest.raises(OSError, match="No space"):
        write_errors.retry_write(no_space, tmp_path, lambda: next(stops, True))


def test_the_last_checkpoint_gives_way_to_final(job):
    little_space = patch(shutil, "disk_usage", lambda usage, path: usage(path)._replace(free=50_000))
    assert "no room for both final/ and a checkpoint" in job.run(little_space, max_steps=1)
    assert job.checkpoints() == [] and json.loads((job.out / "final.json").read_text())["step"] == 1
