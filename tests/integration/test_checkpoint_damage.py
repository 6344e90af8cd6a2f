"""Damaged files, saves that fail, and nodes that share no disk. Every run ends on the unbroken run's weights."""

import json
import os
import resource
import shutil
from pathlib import Path

import pytest
import torch
import xxhash
from support.harness import final_weights, logged, run_train
from support.runs import Job, assert_identical, at_step, contents, die, patch, resume_arguments, stop_at, the_error

import checkpoint
import train
from zeroloop.checkpointing import checksums, output_folder, replication, write_errors
from zeroloop.checkpointing.saved import SavedCheckpoint

slow = pytest.mark.slow
MODEL, SHARD = "mp_rank_00_model_states.pt", "zero_pp_rank_{}_mp_rank_00_optim_states.pt"


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    # In a manifest, a digit: the file is then still JSON.
    content[content.index(b'"step":') + 7 if path.suffix == ".json" else len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "missing": Path.unlink,
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "changed": flip_a_byte,
}


def prepare(place, model, *nodes, **settings):
    """The unbroken run's folder, and the same job stopped after checkpoints 2 and 4."""
    settings = {"lora_dropout": 0.2, "save_steps": 2, "save_total_limit": 2} | settings
    unbroken, job = (Job(place / name, model, **settings) for name in ("unbroken", "stopped"))
    unbroken.run()
    job.run(stop_at(4), *[job.on_nodes(*nodes)] * bool(nodes))
    return unbroken.out, job


@pytest.fixture(scope="module")
def alone(tmp_path_factory, models):
    return prepare(tmp_path_factory.mktemp("alone"), models())


@pytest.fixture(scope="module")
def two_nodes(tmp_path_factory, models):
    return prepare(tmp_path_factory.mktemp("nodes"), models(), "a", "b", ranks=2, stage=2)


def test_checksum_is_the_documented_one(tmp_path):
    content = os.urandom(2**16) * 1025 + b"tail"  # two blocks
    (tmp_path / "file").write_bytes(content)
    blocks = xxhash.xxh3_128_digest(content[: 2**26]) + xxhash.xxh3_128_digest(content[2**26 :])
    assert checksums.checksum(tmp_path / "file") == xxhash.xxh3_128_hexdigest(blocks)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["manifest.json", MODEL, SHARD.format(0)])
def test_damage_falls_back_and_keeps_the_evidence(tmp_path, alone, name, damage):
    unbroken, job = alone[0], alone[1].copy(tmp_path)
    DAMAGE[damage](job.out / "checkpoint-4" / name)
    evidence = contents(job.out / "checkpoint-4")
    output = job.run()
    assert "Passing over out/checkpoint-4" in output and name in output
    assert "Resuming from out/checkpoint-2." in output
    assert_identical(job.out, unbroken)
    assert contents(job.out / "passed-over-checkpoint-4-1") == evidence
    assert job.checkpoints() == [6, 8]


def test_when_none_verifies_it_stops_and_unpickles_nothing(tmp_path, alone):
    job = alone[1].copy(tmp_path)
    flip_a_byte(job.out / "checkpoint-4" / MODEL)
    (job.out / "checkpoint-2" / SHARD.format(0)).unlink()
    before = contents(job.out)
    error = the_error(run_train(tmp_path, 1, patch(torch, "load", die), resume_arguments(job.out)))
    assert f"checkpoint-4: {MODEL}, from rank 0, fails its checksum" in error
    assert f"checkpoint-2: {SHARD.format(0)}, from rank 0, is missing" in error
    assert job.read("status.json")["state"] == "refused"
    assert contents(job.out) | {Path("status.json"): None} == before | {Path("status.json"): None}


def test_stray_files_a_torn_log_and_a_lost_record_do_no_harm(tmp_path, alone):
    unbroken, job = alone[0], alone[1].copy(tmp_path)
    (job.out / "checkpoint-4" / "mp_rank_0_model_states.pt").write_text("DeepSpeed's glob finds this first")
    (job.out / "run.json").write_text("{")
    with (job.out / "trainer_log.jsonl").open("a") as log:
        log.write('{"current_steps": 5, "loss": 1}\n{"current_st')
    assert "Resuming from out/checkpoint-4." in job.run()
    assert_identical(job.out, unbroken)


def test_a_later_format_is_refused(tmp_path, alone):
    job = alone[1].copy(tmp_path)
    manifest = job.read("checkpoint-4/manifest.json") | {"format": 2}
    del manifest["checksum"]
    (job.out / "checkpoint-4/manifest.json").write_text(json.dumps(manifest | {"checksum": checksums.digest(manifest)}))
    assert "Upgrade zeroloop" in job.refused()
    assert job.checkpoints() == [2, 4]


def half_written(original, content, path, **options):
    original(content, path, **options)
    if "optim" in str(path):
        DAMAGE["cut"](Path(path))
        die()


def when(condition):
    return lambda original, *arguments, **options: die() if condition(*arguments) else original(*arguments, **options)


# Where the process is killed, and the checkpoint that the next start must find.
STAGES = {
    "writing": (patch(torch, "save", half_written), 4),
    "syncing": (patch(checksums, "sync_and_checksum", die), 4),
    "the manifest": (patch(Path, "replace", when(lambda _, to: to.name == "manifest.json")), 4),
    "the rename": (patch(output_folder, "commit", die), 4),
    "before pruning": (patch(checkpoint, "prune", die), 6),
    "pruning": (patch(shutil, "rmtree", when(lambda path: list(Path(path).glob("old-*")))), 6),
    "writing final": (patch(checkpoint, "model_card", die), 8),
    "renaming final": (patch(output_folder, "commit", when(lambda _, name: name == "final")), 8),
}


@pytest.mark.parametrize("stage", STAGES)
def test_a_kill_at_each_stage_of_a_save(tmp_path, alone, stage):
    (unbroken, job), (hook, newest) = (alone[0], alone[1].copy(tmp_path)), STAGES[stage]
    assert job.start(hook).statuses == [-9]
    assert not (job.out / "final").exists()
    output = job.run()
    assert f"Resuming from out/checkpoint-{newest}." in output and "Passing over" not in output
    assert_identical(job.out, unbroken)
    assert not (job.out / ".partial").exists()


def test_everything_is_synced_before_the_rename(tmp_path, alone):
    synced = set()

    def fsync(original, descriptor):
        synced.add(os.fstat(descriptor).st_ino)
        original(descriptor)

    def commit(original, place, name):
        draft = place / ".partial" / name
        assert {path.stat().st_ino for path in (draft, *draft.iterdir(), place / "trainer_log.jsonl")} <= synced
        synced.clear()
        original(place, name)
        assert place.stat().st_ino in synced
        synced.clear()
        print("checked", name)

    assert (
        alone[1].copy(tmp_path).run(patch(os, "fsync", fsync), patch(output_folder, "commit", commit)).count("checked")
        == 3
    )


def limit_files_to(size):
    def limit(*_):
        write_errors.OTHER_ERROR_WAIT_SECONDS = 0
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    return limit


@pytest.mark.parametrize(("step", "options"), [(6, {}), (8, {"save_strategy": "no"})], ids=["checkpoint", "final"])
def test_a_full_disk_leaves_the_checkpoints_intact(tmp_path, alone, step, options):
    unbroken, job = alone[0], alone[1].copy(tmp_path)
    before = contents(job.out / "checkpoint-4")
    assert "Cannot write to out" in job.refused(at_step(step, limit_files_to(50_000)), **options)
    assert job.checkpoints() == [2, 4] and contents(job.out / "checkpoint-4") == before
    assert not list(job.out.glob(".partial/*/")) and job.read("status.json")["state"] == "refused"
    job.run()
    assert_identical(job.out, unbroken)


def test_non_finite_steps_stop_the_run_and_prune_nothing(tmp_path, alone):
    unbroken, job = alone[0], alone[1].copy(tmp_path)
    error = job.refused(patch(train, "summed_loss", lambda loss, *both: loss(*both) * torch.nan), max_skipped_steps=3)
    assert "3 steps in a row, up to step 7" in error
    assert job.checkpoints() == [2, 4, 6]
    assert logged(job.out)[4:] == [None] * 3 and logged(job.out, "skipped_steps") == [1, 2, 3]
    job.run(resume_from_checkpoint="out/checkpoint-4")
    assert_identical(job.out, unbroken)


def test_the_clock_keeps_two_outside_the_limit(tmp_path, models):
    job = Job(tmp_path, models(), save_minutes=1e-9, save_steps=3, save_total_limit=1)
    job.run()
    assert job.checkpoints() == [5, 7, 8]


# Nodes without a shared disk


def test_a_small_checkpoint_outlives_a_lost_node(tmp_path, two_nodes):
    unbroken, job = two_nodes[0], two_nodes[1].copy(tmp_path)
    assert contents(tmp_path / "a/out/checkpoint-4") == contents(tmp_path / "b/out/checkpoint-4")
    shutil.rmtree(tmp_path / "a")
    assert "Resuming from out/checkpoint-4." in job.run(job.on_nodes("new", "b"))
    for node in ("new", "b"):
        assert_identical(tmp_path / node / "out", unbroken)
        assert json.loads((tmp_path / node / "out/status.json").read_text())["state"] == "finished"


def test_damage_on_one_node_is_mended_and_on_both_passed_over(tmp_path, two_nodes):
    unbroken, job = two_nodes[0], two_nodes[1].copy(tmp_path)
    for place in ("a/out/checkpoint-4", "b/out/checkpoint-4", "b/out/checkpoint-2"):
        flip_a_byte(tmp_path / place / SHARD.format(1))
    output = job.run(job.on_nodes("a", "b"), save_total_limit=None)
    assert "Passing over out/checkpoint-4" in output and "another node sends it" in output
    assert (tmp_path / "b/out/checkpoint-2" / f"{SHARD.format(1)}.damaged-1").exists()
    assert_identical(tmp_path / "b/out", unbroken)


@pytest.mark.parametrize("name", ["checkpoint-6", pytest.param("final", marks=slow)])
def test_a_commit_that_reached_one_node(tmp_path, two_nodes, name):
    unbroken, job = two_nodes[0], two_nodes[1].copy(tmp_path)
    nodes = job.on_nodes("a", "b")
    assert (
        job.start(nodes, patch(output_folder, "commit", when(lambda _, now: now == name), ranks=[0])).statuses[0] == -9
    )
    if name != "final":
        assert job.checkpoints(tmp_path / "b/out") == [2, 4, 6]  # not pruned, as the other node has not committed
    assert ("is finished" if name == "final" else "Resuming from out/checkpoint-6.") in job.run(nodes)
    assert_identical(tmp_path / "a/out", unbroken)


def test_a_full_disk_on_one_node(tmp_path, two_nodes):
    job = two_nodes[1].copy(tmp_path)
    outcome = job.start(job.on_nodes("a", "b"), at_step(6, limit_files_to(50_000), ranks=[1]))
    assert "Cannot write to out" in the_error(outcome, messages=2)
    assert job.checkpoints(tmp_path / "a/out") == job.checkpoints(tmp_path / "b/out") == [2, 4]


@pytest.mark.parametrize("stage", [2, pytest.param(3, marks=slow)])
def test_a_large_checkpoint_stays_on_its_nodes(tmp_path, models, monkeypatch, stage):
    monkeypatch.setattr(replication, "MIRROR_BYTES", 0)
    job = Job(tmp_path, models(), finetuning_type="full", ranks=2, stage=stage)
    nodes = job.on_nodes("a", "b")
    job.run(nodes, stop_at(4))
    here, there = (tmp_path / node / "out/checkpoint-4" for node in "ab")
    assert not (here / SHARD.format(1)).exists() and not (there / SHARD.format(0)).exists()
    assert SavedCheckpoint(here).manifest == SavedCheckpoint(there).manifest

    shutil.copytree(tmp_path / "a/out", job.out)
    assert f"{SHARD.format(1)}, from rank 1, is missing" in job.refused(ranks=1)
    error = the_error(job.start(nodes, stage=1), messages=2)
    assert f"{SHARD.format(1)} from node 1" in error and f"{SHARD.format(0)} from node 0" in error
    shutil.copytree(there, job.out / "checkpoint-4", dirs_exist_ok=True)
    job.run(ranks=1)

    assert "Resuming from out/checkpoint-4." in job.run(nodes)
    assert_identical(tmp_path / "b/out", tmp_path / "a/out")
    torch.testing.assert_close(final_weights(tmp_path / "b/out"), final_weights(job.out), atol=1e-5, rtol=0)


def test_nodes_that_share_a_disk(tmp_path, two_nodes):
    unbroken, job = two_nodes[0], two_nodes[1].copy(tmp_path)
    job.run(job.on_nodes("b", "b"))
    assert_identical(tmp_path / "b/out", unbroken)
    assert job.checkpoints(tmp_path / "b/out") == [6, 8]
